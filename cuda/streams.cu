// A residual of several streams, as crates/backend/src/streams.rs defines it.
#include "activations.cuh"
#include "kv.cuh"

// Adds a branch to a stream, if there is one, and normalises the stream. The grid is (rows, streams).
KERNEL(norm_streams, StreamsArgs, ROW_THREADS, 1) {
    begin_kernel();
    const int row = blockIdx.x, columns = a.out.columns, len = columns / gridDim.y, first = blockIdx.y * len;
    const float weight = a.branch ? 2.0f * sigmoid(a.weights[row * gridDim.y + blockIdx.y]) : 0.0f;
    float squares = 0.0f;
    NO_UNROLL for (int at = 4 * threadIdx.x; at < len; at += 4 * ROW_THREADS) {
        Floats4 quad = load_quad(a.x, columns, row, first + at);
        if (a.branch) {
            const Floats4 branch = load_quad(a.branch, len, row, at);
            UNROLL for (int i = 0; i < 4; i++) quad.at[i] = fmaf(weight, branch.at[i], quad.at[i]);
            store_quad(a.x, columns, row, first + at, quad);
        }
        UNROLL for (int i = 0; i < 4; i++) squares = fmaf(quad.at[i], quad.at[i], squares);
    }
    const float scale = 1.0f / sqrtf(reduce_block(squares, Sum()) / (float)len + a.epsilon);
    // The last stream pads the rounded copy. Whole warps must store, so spare lanes aim past all of it.
    const int nowhere = step_padded(columns), end = first + len == columns ? nowhere : first + len;
    NO_UNROLL for (int run = first; run < end; run += 4 * ROW_THREADS) {
        const int own = run + 4 * threadIdx.x, column = own < end ? own : nowhere;
        Floats4 quad = load_quad(a.x, columns, row, column), gain = load_quad(a.gain, columns, 0, column);
        UNROLL for (int i = 0; i < 4; i++) quad.at[i] = column < columns ? quad.at[i] * scale * gain.at[i] : 0.0f;
        store_activations(a.out, row, column, quad);
    }
}

// The grid is (rows, runs of a stream's columns).
KERNEL(mix_streams, MixStreamsArgs, ROW_THREADS, 1) {
    begin_kernel();
    const int row = blockIdx.x, len = a.out.columns, column = own_column();
    Floats4 sum = {};
    for (int stream = a.first; stream < a.end && column < len; stream++) {
        const Floats4 quad = load_quad(a.x, a.streams * len, row, stream * len + column);
        const Floats4 gates = a.gates ? load_quad(a.gates, a.streams * len, row, stream * len + column) : Floats4{};
        UNROLL for (int i = 0; i < 4; i++) sum.at[i] = fmaf(quad.at[i], a.gates ? sigmoid(gates.at[i]) : 1.0f, sum.at[i]);
    }
    UNROLL for (int i = 0; i < 4; i++) sum.at[i] /= (float)(a.end - a.first);
    store_activations(a.out, row, column, sum);
}

// Adds the gated value to a stream, and puts it in the trail. The grid is (rows, streams).
KERNEL(gate_ngrams, NGramArgs, ROW_THREADS, 1) {
    begin_kernel();
    const int len = a.columns / gridDim.y, first = blockIdx.y * len;
    const RowInfo row = a.tables.rows[blockIdx.x];
    const Ptr<float> x = a.x + ((u64)blockIdx.x * a.columns + first);
    const Ptr<const float> keys = a.keys + ((u64)blockIdx.x * a.columns + first), values = a.values + (u64)blockIdx.x * len;
    float squares[3] = {}, dot = 0.0f;
    NO_UNROLL for (int at = threadIdx.x; at < len; at += ROW_THREADS) {
        const float own[3] = {keys[at], x[at], values[at]};
        UNROLL for (int i = 0; i < 3; i++) squares[i] = fmaf(own[i], own[i], squares[i]);
        dot = fmaf(own[0] * a.gains[0][first + at], own[1] * a.gains[1][first + at], dot);
    }
    UNROLL for (int i = 0; i < 3; i++) squares[i] = reduce_block(squares[i], Sum()) / (float)len;
    const float score = reduce_block(dot, Sum()) / sqrtf(squares[0] + a.epsilons[0]) / sqrtf(squares[1] + a.epsilons[1]) / sqrtf((float)len);
    const float root = sqrtf(fmaxf(fabsf(score), 1e-6f)), gate = sigmoid(score > 0.0f ? root : score < 0.0f ? -root : score);
    const float scale = gate / sqrtf(gate * gate * squares[2] + a.epsilons[2]);
    NO_UNROLL for (int at = threadIdx.x; at < len; at += ROW_THREADS) {
        x[at] = fmaf(gate, values[at], x[at]);
        as<float>(row.page + trail_offset(a.trail, row.slot, first + at))[0] = values[at] * scale * a.gains[2][first + at];
    }
}

// Adds the convolution along the trail. The grid is (rows, runs of columns).
KERNEL(convolve_ngrams, NGramArgs, ROW_THREADS, 1) {
    begin_kernel();
    const int column = own_column();
    if (column >= a.columns) return;
    const RowInfo row = a.tables.rows[blockIdx.x];
    const SegmentInfo segment = a.tables.segments[row.segment];
    Floats4 sum = {}, quad = load_quad(a.x, a.columns, blockIdx.x, column);
    NO_UNROLL for (int tap = 0, position = row.position; tap < a.taps && position >= 0; tap++, position -= a.dilation) {
        const u64 location = locate(a.tables, segment, segment.is_chain ? -1 : row.lineage, position);
        const Floats4 earlier = as<const Floats4>(page_of(location) + trail_offset(a.trail, slot_of(location), column))[0];
        const Floats4 weights = load_quad(a.convolution, a.columns, tap, column);
        UNROLL for (int i = 0; i < 4; i++) sum.at[i] = fmaf(weights.at[i], earlier.at[i], sum.at[i]);
    }
    UNROLL for (int i = 0; i < 4; i++) quad.at[i] += silu(sum.at[i]);
    store_quad(a.x, a.columns, blockIdx.x, column, quad);
}
