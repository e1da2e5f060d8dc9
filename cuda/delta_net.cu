// Gated DeltaNet, as crates/backend/src/recurrent.rs defines it, with that file's state and notes.
//
// A tree is verified by walking to each leaf in registers, from a saved state on the way to it, and a
// commit walks the accepted path again with the same code. Only a kept chain or a commit writes the state.
#include "activations.cuh"

constexpr int MOST_DIM = 128, COLUMN_LANES = 8, STAGED_STEPS = 16, NODE_BITS = STEP_SAVES - 1;

DEVICE int key_channels(const DeltaShape& s) { return s.key_heads * s.key_dim; }

// Convolves and scales one head of a row, and notes it. The grid is (rows, heads of all three kinds),
// and a block is one warp, with four channels for each lane.
KERNEL(take_notes, DeltaArgs, WARP, 1) {
    let_next_kernel_start();
    const DeltaShape& s = a.shape;
    const RowInfo row = a.tables.rows[blockIdx.x];
    const DeltaRun run = a.runs[row.segment];
    const int head = blockIdx.y, value_head = head - 2 * s.key_heads, at = 4 * lane_id();
    const int channel = at + (value_head < 0 ? head * s.key_dim : 2 * key_channels(s) + value_head * s.value_dim);
    const bool exists = at < (value_head < 0 ? s.key_dim : s.value_dim);
    Ptr<float> note = run.notes + ((u64)a.layer * run.layer_notes + (u64)row.node * s.note_len);
    Ptr<const float> history = run.state + ((u64)(a.layer + 1) * s.state_len - s.taps * s.channels);

    Ptr<const float> from[MOST_TAPS] = {};
    Floats4 x[MOST_TAPS] = {}, weights[MOST_TAPS] = {}, sum = {};
    UNROLL for (int back = 0; back < MOST_TAPS; back++) {
        const int depth = row.position - run.committed - back;
        if (!exists || back >= s.taps || back > row.position) continue;
        if (depth >= 0) {
            const int node = run.is_chain ? depth : (int)a.tables.lists[row.lineage + depth];
            from[back] = a.channels + ((u64)(run.first_row + node) * s.channels + channel);
        } else {
            from[back] = history + ((row.position - back) % s.taps * s.channels + channel);
        }
        weights[back] = as<const Floats4>(a.convolution + ((s.taps - 1 - back) * s.channels + channel))[0];
    }
    const bool has_rates = value_head >= 0 && lane_id() == 0;
    const float decay = has_rates ? a.decay[value_head] : 0.0f, bias = has_rates ? a.decay[s.value_heads + value_head] : 0.0f;
    wait_for_earlier_kernels();
    UNROLL for (int back = 0; back < MOST_TAPS; back++) if (from[back]) x[back] = as<const Floats4>(from[back])[0];
    if (has_rates) {
        const int index = blockIdx.x * s.value_heads + value_head;
        const float rate = a.decays[index] + bias, beta = a.betas[index];
        note[2 * s.channels + value_head] = expf(decay * (rate > 20.0f ? rate : log1pf(expf(rate))));
        note[2 * s.channels + s.value_heads + value_head] = sigmoid(beta);
    }
    float squares = 0.0f;
    UNROLL for (int i = 0; i < 4; i++) {
        UNROLL for (int back = 0; back < MOST_TAPS; back++) sum.at[i] = fmaf(weights[back].at[i], x[back].at[i], sum.at[i]);
        sum.at[i] = silu(sum.at[i]);
        squares = fmaf(sum.at[i], sum.at[i], squares);
    }
    squares = (reduce_lanes(squares, Sum()) + 1e-6f) * (head < s.key_heads ? (float)s.key_dim : 1.0f);
    UNROLL for (int i = 0; i < 4; i++) sum.at[i] *= value_head < 0 ? 1.0f / sqrtf(squares) : 1.0f;
    if (!exists) return;
    as<Floats4>(note + channel)[0] = x[0];
    as<Floats4>(note + (s.channels + channel))[0] = sum;
}

// Four columns of the walk's output, and their gates.
struct Gated {
    Floats4 values, gates;
};

DEVICE Gated load_gated(const DeltaArgs& a, int row, int column) {
    return {load_quad(a.out.values, a.out.columns, row, column), load_quad(a.gates, a.out.columns, row, column)};
}

// Normalises and gates heads in place. A whole warp calls this, each run of lanes with one head.
DEVICE void store_gated(const DeltaArgs& a, int row, int column, Gated x, Floats4 gain) {
    const int d = a.shape.value_dim;
    float squares = 0.0f;
    UNROLL for (int i = 0; i < 4; i++) squares = fmaf(x.values.at[i], x.values.at[i], squares);
    NO_UNROLL for (int mask = 1; mask < d / 4; mask *= 2) squares += shuffle_xor(squares, mask);
    const float scale = 1.0f / sqrtf(squares / (float)d + a.epsilon);
    UNROLL for (int i = 0; i < 4; i++) {
        const float gate = x.gates.at[i], opened = (a.shape.has_sigmoid_gate ? 1.0f : gate) / (1.0f + expf(-gate));
        x.values.at[i] = column < a.out.columns ? x.values.at[i] * scale * gain.at[i] * opened : 0.0f;
    }
    store_activations(a.out, row, column, x.values);
}

// The last of a head's blocks to end its walk gates the head, which has 128 columns: a row for each warp.
DEVICE void gate_if_last(const DeltaArgs& a, int head) {
    const SegmentInfo segment = a.tables.segments[blockIdx.y];
    const Floats4 gain = load_quad(a.gain, MOST_DIM, 0, 4 * lane_id());
    const Ptr<u32> before = as<u32>(shared_memory());
    constexpr int BLOCKS = MOST_DIM / DELTA_COLUMNS, WARPS = DELTA_COLUMNS * COLUMN_LANES / WARP;
    sync_block();
    if (threadIdx.x == 0) before[0] = arrive(a.arrivals + (blockIdx.y * a.shape.value_heads + head), BLOCKS);
    sync_block();
    if (before[0] != BLOCKS - 1) return;
    const int column = head * MOST_DIM + 4 * lane_id(), end = segment.first_row + segment.width;
    // A batch of loads shares one wait.
    constexpr int BATCH = 4;
    NO_UNROLL for (int first = segment.first_row + threadIdx.x / WARP; first < end; first += BATCH * WARPS) {
        Gated batch[BATCH] = {};
        UNROLL for (int k = 0; k < BATCH; k++) if (first + k * WARPS < end) batch[k] = load_gated(a, first + k * WARPS, column);
        UNROLL for (int k = 0; k < BATCH; k++) if (first + k * WARPS < end) store_gated(a, first + k * WARPS, column, batch[k], gain);
    }
}

// What a block needs of one node.
struct Staged {
    Floats4 query[MOST_DIM / 4], key[MOST_DIM / 4];
    float values[DELTA_COLUMNS], decay, beta;
    int step, unused;
};
static_assert(STAGED_STEPS * sizeof(Staged) == DELTA_SHARED_BYTES, "args.h has the size");

// The grid is (runs of columns of each value head, sequences, layers from `a.layer`). On the card a
// head's state is [column][key channel], and 8 lanes share a column, 16 channels each.
KERNEL(walk_states, DeltaArgs, DELTA_COLUMNS * COLUMN_LANES, 1) {
    let_next_kernel_start();
    const DeltaShape& s = a.shape;
    const DeltaRun run = a.runs[blockIdx.y];
    const int layer = a.layer + blockIdx.z, runs = s.value_dim / DELTA_COLUMNS, head = blockIdx.x / runs;
    const int first_column = head * s.value_dim + blockIdx.x % runs * DELTA_COLUMNS;
    const int own = threadIdx.x / COLUMN_LANES, part = threadIdx.x % COLUMN_LANES, lane = lane_id();
    const int key_head = s.takes_turns ? head % s.key_heads : head / (s.value_heads / s.key_heads);
    Ptr<float> state = run.state + (u64)layer * s.state_len;
    Ptr<const float> notes = run.notes + (u64)layer * run.layer_notes;
    Ptr<Floats4> column = as<Floats4>(state + (first_column + own) * s.key_dim);
    Ptr<Staged> staged = as<Staged>(shared_memory());

    constexpr int QUADS = MOST_DIM / 4 / COLUMN_LANES, WARPS = DELTA_COLUMNS * COLUMN_LANES / WARP;
    // The nodes that this warp stages next.
    int steps[STAGED_STEPS / WARPS];
    auto read_steps = [&](int first) {
        UNROLL for (int j = 0; j < STAGED_STEPS / WARPS; j++) {
            steps[j] = a.steps[run.first_step + min(first + j * WARPS + (int)threadIdx.x / WARP, run.steps - 1)];
        }
    };
    read_steps(0);
    wait_for_earlier_kernels();

    Floats4 saved[QUADS] = {}, now[QUADS] = {};
    UNROLL for (int j = 0; j < QUADS; j++) {
        if (run.committed > 0 && 4 * (j * COLUMN_LANES + part) < s.key_dim) saved[j] = column[j * COLUMN_LANES + part];
    }
    NO_UNROLL for (int first = 0; first < run.steps; first += STAGED_STEPS) {
        const int count = min(STAGED_STEPS, run.steps - first);
        sync_block();
        UNROLL for (int j = 0; j < STAGED_STEPS / WARPS; j++) {
            const int i = j * WARPS + threadIdx.x / WARP;
            if (i >= count) continue;
            Ptr<const float> note = notes + ((u64)(steps[j] & NODE_BITS) * s.note_len + s.channels);
            Ptr<u8> to = as<u8>(staged + i);
            const bool exists = 4 * lane < s.key_dim;
            Ptr<const float> query = note + (key_head * s.key_dim + (exists ? 4 * lane : 0));
            copy_or_zero<16>(to + 16 * lane, as<const u8>(query), exists);
            copy_or_zero<16>(to + (4 * MOST_DIM + 16 * lane), as<const u8>(query + key_channels(s)), exists);
            const int scalar = lane < DELTA_COLUMNS ? 2 * key_channels(s) + first_column + lane
                                                    : s.channels + (lane - DELTA_COLUMNS) * s.value_heads + head;
            if (lane < DELTA_COLUMNS + 2) copy_or_zero<4>(to + (8 * MOST_DIM + 4 * lane), as<const u8>(note + scalar), true);
            if (lane == 0) staged[i].step = steps[j];
        }
        commit_copies();
        read_steps(first + STAGED_STEPS);
        wait_for_copies<0>();
        sync_block();

        NO_UNROLL for (int i = 0; i < count; i++) {
            const Staged& node = staged[i];
            if (node.step & STEP_RESTARTS) {
                UNROLL for (int j = 0; j < QUADS; j++) now[j] = saved[j];
            }
            Floats4 keys[QUADS], recalled = {}, y = {};
            UNROLL for (int j = 0; j < QUADS; j++) {
                keys[j] = node.key[j * COLUMN_LANES + part];
                UNROLL for (int k = 0; k < 4; k++) recalled.at[k] = fmaf(keys[j].at[k], now[j].at[k], recalled.at[k]);
            }
            auto total = [](Floats4 x) { return reduce_lanes<COLUMN_LANES>((x.at[0] + x.at[1]) + (x.at[2] + x.at[3]), Sum()); };
            const float decay = node.decay, delta = node.beta * fmaf(-decay, total(recalled), node.values[own]);
            UNROLL for (int j = 0; j < QUADS; j++) {
                const Floats4 query = node.query[j * COLUMN_LANES + part];
                UNROLL for (int k = 0; k < 4; k++) {
                    now[j].at[k] = fmaf(keys[j].at[k], delta, decay * now[j].at[k]);
                    y.at[k] = fmaf(query.at[k], now[j].at[k], y.at[k]);
                }
            }
            if (node.step & STEP_SAVES) {
                UNROLL for (int j = 0; j < QUADS; j++) saved[j] = now[j];
            }
            const float output = total(y);
            const int row = run.first_row + (node.step & NODE_BITS);
            if (a.out.values && part == 0) a.out.values[(u64)row * a.out.columns + first_column + own] = output;
        }
    }
    if (a.arrivals) gate_if_last(a, head);
    if (!run.keeps) return;

    UNROLL for (int j = 0; j < QUADS; j++) {
        if (4 * (j * COLUMN_LANES + part) < s.key_dim) column[j * COLUMN_LANES + part] = now[j];
    }
    Ptr<float> history = state + (s.state_len - s.taps * s.channels);
    const int quads = s.channels / 4, first = max(0, run.steps - s.taps);
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < (run.steps - first) * quads; i += gridDim.x * blockDim.x) {
        const int depth = first + i / quads, node = a.steps[run.first_step + depth] & NODE_BITS;
        as<Floats4>(history + (run.committed + depth) % s.taps * s.channels)[i % quads] =
            as<const Floats4>(notes + (u64)node * s.note_len)[i % quads];
    }
}

// For passes whose walk leaves the gates out. The grid is (rows, runs of 256 columns).
KERNEL(gate_heads, DeltaArgs, ROUNDED_STEP / 4, 1) {
    let_next_kernel_start();
    const int row = blockIdx.x, column = blockIdx.y * ROUNDED_STEP + 4 * threadIdx.x;
    const Floats4 gain = load_quad(a.gain, a.shape.value_dim, 0, column % a.shape.value_dim);
    wait_for_earlier_kernels();
    store_gated(a, row, column, load_gated(a, row, column), gain);
}
