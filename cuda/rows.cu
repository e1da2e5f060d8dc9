// Operations on rows of activations. The grid is (rows, runs of columns), and a thread takes four
// columns. Those whose result feeds a matmul round it too, which saves a launch.
#include "deferred_norm.cuh"

// Copies a multiple of 16 bytes. As a kernel, a copy from the host keeps a graph on one engine.
KERNEL(copy_bytes, CopyArgs, ROW_THREADS, 1) {
    begin_kernel();
    u64 at = (u64)blockIdx.x * ROW_THREADS + threadIdx.x;
    if (at < a.bytes / 16) as<Words4>(a.to)[at] = as<const Words4>(a.from)[at];
}

// Reads a multiple of 16 KiB as fast as the card can, which is the yardstick for the other kernels.
KERNEL(read_bytes, CopyArgs, ROW_THREADS, 1) {
    begin_kernel();
    u32 mixed = 0;
    UNROLL for (int i = 0; i < 4; i++) {
        Words4 words = as<const Words4>(a.from)[((u64)blockIdx.x * 4 + i) * ROW_THREADS + threadIdx.x];
        mixed ^= words.at[0] ^ words.at[1] ^ words.at[2] ^ words.at[3];
    }
    // A rare write, so that the loads are not optimised away.
    if (mixed == 0x9E3779B9) a.to[0] = 1;
}

// Puts rows in a matmul's order: rounded, or as floats in lines of 16 columns.
KERNEL(stage_rows, StageArgs, ROW_THREADS, 1) {
    begin_kernel();
    const int row = blockIdx.x, column = own_column(), step = column / FLOAT_STEP;
    Floats4 quad = load_quad(a.x.values, a.x.columns, row, column);
    if (!a.as_floats) {
        store_rounded(a.x, row, column, quad);
    } else if (step * FLOAT_STEP < a.x.columns) {
        Ptr<u8> piece = a.x.rounded + ((u64)step * a.x.groups + row / GROUP_ROWS) * FLOAT_BYTES;
        as<Floats4>(piece)[column % FLOAT_STEP / 16 * WARP + row % GROUP_ROWS * 4 + column / 4 % 4] = quad;
    }
}

KERNEL(copy_rows, CopyRowsArgs, ROW_THREADS, 1) {
    begin_kernel();
    const int row = blockIdx.x, column = own_column();
    Floats4 quad = load_quad(a.x, a.columns, a.picks ? a.picks[row] : row, column);
    if (a.columns == a.out.columns) return store_activations(a.out, row, column, quad);
    Ptr<float> to = a.out.values + ((u64)row * a.out.columns + a.first_column + column);
    UNROLL for (int i = 0; i < 4; i++) if (column + i < a.columns) to[i] = quad.at[i];
}

KERNEL(add_rows, AddRowsArgs, ROW_THREADS, 1) {
    begin_kernel();
    const int row = blockIdx.x, columns = a.sum.columns, column = own_column();
    Floats4 quad = load_quad(a.sum.values, columns, row, column), x = load_quad(a.x, columns, row, column);
    UNROLL for (int i = 0; i < 4; i++) quad.at[i] += x.at[i];
    store_quad(a.sum.values, columns, row, column, quad);
    if (a.next.gain) start_norm(a.next, row, column, quad, load_quad(a.next.gain, columns, 0, column));
}

// Every block of a row sums all of it, which is quicker than one block doing the whole row.
KERNEL(rms_norm, NormArgs, ROW_THREADS, 1) {
    let_next_kernel_start();
    const int row = blockIdx.x, columns = a.out.columns, column = own_column();
    const Floats4 gain = load_quad(a.gain, columns, 0, column);
    const Floats4 next_gain = a.next.gain ? load_quad(a.next.gain, columns, 0, column) : Floats4{};
    wait_for_earlier_kernels();
    Floats4 quad = load_quad(a.x, columns, row, column), before = {};
    if (a.adds) before = load_quad(a.out.values, columns, row, column);
    float squares = 0.0f;
    // Batches of loads with no branch between them share one wait.
    constexpr int BATCH = 8, STRIDE = 4 * ROW_THREADS;
    if (columns % 4 == 0) {
        Ptr<const float> x = a.x + (u64)row * columns;
        NO_UNROLL for (int first = 4 * threadIdx.x; first < columns; first += BATCH * STRIDE) {
            Floats4 batch[BATCH] = {};
            UNROLL for (int k = 0; k < BATCH; k++) {
                if (first + k * STRIDE < columns) batch[k] = as<const Floats4>(x + (first + k * STRIDE))[0];
            }
            UNROLL for (int i = 0; i < 4 * BATCH; i++) squares = fmaf(batch[i / 4].at[i % 4], batch[i / 4].at[i % 4], squares);
        }
    } else {
        NO_UNROLL for (int at = threadIdx.x; at < columns; at += ROW_THREADS) {
            float value = a.x[(u64)row * columns + at];
            squares = fmaf(value, value, squares);
        }
    }
    float scale = 1.0f / sqrtf(reduce_block(squares, Sum()) / (float)columns + a.epsilon);
    UNROLL for (int i = 0; i < 4; i++) quad.at[i] = before.at[i] + quad.at[i] * scale * gain.at[i];
    store_activations(a.out, row, column, quad);
    if (a.next.gain) start_norm(a.next, row, column, quad, next_gain);
}

// The mean comes off before squaring, since a large one would swamp the variance.
KERNEL(layer_norm, LayerNormArgs, ROW_THREADS, 1) {
    begin_kernel();
    const int row = blockIdx.x, columns = a.out.columns, column = own_column();
    Ptr<const float> x = a.x + (u64)row * columns;
    float sum = 0.0f, squares = 0.0f;
    NO_UNROLL for (int at = threadIdx.x; at < columns; at += ROW_THREADS) sum += x[at];
    const float mean = reduce_block(sum, Sum()) / (float)columns;
    NO_UNROLL for (int at = threadIdx.x; at < columns; at += ROW_THREADS) {
        float centred = x[at] - mean;
        squares = fmaf(centred, centred, squares);
    }
    const float scale = 1.0f / sqrtf(reduce_block(squares, Sum()) / (float)columns + a.epsilon);
    Floats4 quad = load_quad(a.x, columns, row, column);
    Floats4 gain = load_quad(a.gain, columns, 0, column), bias = load_quad(a.bias, columns, 0, column);
    UNROLL for (int i = 0; i < 4; i++) quad.at[i] = (quad.at[i] - mean) * scale * gain.at[i] + bias.at[i];
    store_activations(a.out, row, column, quad);
}

KERNEL(add_bias, BiasArgs, ROW_THREADS, 1) {
    begin_kernel();
    const int row = blockIdx.x, columns = a.x.columns, column = own_column();
    Floats4 quad = load_quad(a.x.values, columns, row, column), bias = load_quad(a.bias, columns, 0, column);
    UNROLL for (int i = 0; i < 4; i++) {
        const float x = quad.at[i] += bias.at[i];
        if (a.activation == THEN_SILU) quad.at[i] = silu(x);
        if (a.activation == THEN_GELU) quad.at[i] *= 0.5f * (1.0f + erff(x * 0.70710678f));
        if (a.activation == THEN_GELU_TANH) quad.at[i] *= 0.5f * (1.0f + tanhf(0.79788456f * (x + 0.044715f * x * x * x)));
    }
    store_activations(a.x, row, column, quad);
}

// For a gate and an up matrix of different formats, which cannot share a matmul.
KERNEL(gate_rows, GateArgs, ROW_THREADS, 1) {
    begin_kernel();
    const int row = blockIdx.x, column = own_column();
    Floats4 gate = load_quad(a.gate, a.out.columns, row, column), quad = load_quad(a.up, a.out.columns, row, column);
    UNROLL for (int i = 0; i < 4; i++) quad.at[i] *= silu(gate.at[i]);
    store_activations(a.out, row, column, quad);
}

KERNEL(convolve, ConvolveArgs, ROW_THREADS, 1) {
    begin_kernel();
    const int row = blockIdx.x, columns = a.out.columns, column = own_column(), group_len = columns / a.groups;
    Floats4 sum = {};
    if (a.side == 1) sum = load_quad(a.out.values, columns, row, column);
    NO_UNROLL for (int tap = 0; tap < min(a.taps, a.rows[row].node + 1); tap++) {
        const int kernel = a.side * a.taps + tap;
        Floats4 base = load_quad(a.base, columns, kernel, column), x = load_quad(a.x, columns, row - tap, column);
        Ptr<const float> offsets = a.offsets + ((u64)row * 2 * a.taps + kernel) * a.groups;
        UNROLL for (int i = 0; i < 4; i++) {
            if (column + i < columns) sum.at[i] += (base.at[i] + offsets[(column + i) / group_len]) * x.at[i];
        }
    }
    store_activations(a.out, row, column, sum);
}

KERNEL(scale_logits, ScaleArgs, ROW_THREADS, 1) {
    begin_kernel();
    Floats4 quad = load_quad(a.x.values, a.x.columns, blockIdx.x, own_column());
    UNROLL for (int i = 0; i < 4; i++) {
        quad.at[i] *= a.scale;
        if (a.cap != 0.0f) quad.at[i] = a.cap * tanhf(quad.at[i] / a.cap);
    }
    store_quad(a.x.values, a.x.columns, blockIdx.x, own_column(), quad);
}
