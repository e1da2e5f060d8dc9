// A drafter's candidates, and the scores of the edges between them.
#include "select.cuh"

// The grid is (rows). Shared memory has room for a reduction, a counter and `k` keys.
KERNEL(top_candidates, TopArgs, MOST_CHUNKS, 1) {
    begin_kernel();
    const LogitRow row(a.logits, blockIdx.x);
    Ptr<u32> count = as<u32>(shared_memory() + 256);
    Ptr<u64> keys = as<u64>(shared_memory() + 264);
    if (threadIdx.x == 0) count[0] = 0;
    const u64 cut = row.cut_for(a.k);
    row.visit_quads(cut, [&](int first, Floats4 quad) {
        UNROLL for (int i = 0; i < 4; i++) {
            const u64 key = key_of(quad.at[i], first + i);
            if (key >= cut) keys[fetch_and_increment(count)] = key;
        }
    });
    sync_block();

    const int found = count[0];
    for (int i = threadIdx.x; i < a.k; i += blockDim.x) {
        int rank = i < found ? 0 : i;
        for (int other = 0; i < found && other < found; other++) rank += keys[other] > keys[i];
        a.tokens[blockIdx.x * a.k + rank] = i < found ? token_of(keys[i]) : 0;
        a.scores[blockIdx.x * a.k + rank] = i < found ? logit_of(keys[i]) : minus_infinity();
    }
}

// The grid is (rows, candidates of the row before). A warp scores one edge at a time, and the block
// writes its row of edges at once, since they cross the bus. Shared memory has room for `k` scores.
KERNEL(score_edges, EdgesArgs, 512, 1) {
    begin_kernel();
    const int row = blockIdx.x, previous = blockIdx.y;
    const int before = row % a.depth == 0 ? gridDim.x * a.k + row / a.depth : (row - 1) * a.k + previous;
    Ptr<const float> predecessor = a.predecessors + (u64)before * a.rank, hidden = a.projected + (u64)row * a.rank;
    Ptr<float> scores = as<float>(shared_memory());
    for (int candidate = threadIdx.x / WARP; candidate < a.k; candidate += blockDim.x / WARP) {
        Ptr<const float> successor = a.successors + ((u64)row * a.k + candidate) * a.rank;
        float dot = 0.0f;
        for (int i = lane_id(); i < a.rank; i += WARP) dot = fmaf(predecessor[i], successor[i] * hidden[i], dot);
        dot = reduce_lanes(dot, Sum());
        if (lane_id() == 0) scores[candidate] = a.logits[row * a.k + candidate] + dot;
    }
    sync_block();
    Ptr<u32> out = a.out + (u64)row * a.k * (a.k + 1);
    for (int i = threadIdx.x; i < a.k; i += blockDim.x) {
        if (previous == 0) out[i] = a.logits[row * a.k + i] == minus_infinity() ? ALL_BANNED : a.tokens[row * a.k + i];
        out[(previous + 1) * a.k + i] = bits_of(scores[i]);
    }
}

// Widens the run's logits to the vocabulary. The grid is (rows, runs of 4 * ROW_THREADS tokens).
KERNEL(spread_logits, ShortlistArgs, ROW_THREADS, 1) {
    begin_kernel();
    const int token = 4 * (blockIdx.y * ROW_THREADS + threadIdx.x);
    store_quad(a.out, a.vocab, blockIdx.x, token, load_quad(a.run, a.first, blockIdx.x, token, minus_infinity()));
}

// The grid is (listed tokens), and the block's warps share out the rows.
KERNEL(score_listed, ShortlistArgs, ROW_THREADS, 1) {
    begin_kernel();
    const u32 token = a.tokens[blockIdx.x];
    // The list is padded with tokens of the run.
    if (token < (u32)a.first) return;
    NO_UNROLL for (int row = threadIdx.x / WARP; row < a.rows; row += ROW_THREADS / WARP) {
        float dot = 0.0f;
        NO_UNROLL for (int at = 4 * lane_id(); at < a.inputs; at += 4 * WARP) {
            const Floats4 w = load_quad(a.weights, a.inputs, blockIdx.x, at), x = load_quad(a.x, a.inputs, row, at);
            UNROLL for (int i = 0; i < 4; i++) dot = fmaf(w.at[i], x.at[i], dot);
        }
        dot = reduce_lanes(dot, Sum());
        if (lane_id() == 0) a.out[(u64)row * a.vocab + token] = dot;
    }
}
