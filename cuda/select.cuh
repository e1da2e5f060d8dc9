// Searching a row of logits with one block, which reads only the chunks whose best can matter.
#pragma once

#include "common.cuh"

// Keys order tokens by logit, with ties to the lower id. NaN and minus infinity have the key 0.
DEVICE u64 key_of(float logit, u32 token) {
    if (!(logit > minus_infinity())) return 0;
    // Adding 0 makes the two zeros equal.
    u32 bits = bits_of(logit + 0.0f);
    return (u64)(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | ~token;
}

DEVICE u32 token_of(u64 key) { return ~(u32)key; }

DEVICE float logit_of(u64 key) {
    u32 ordered = key >> 32;
    return float_of(ordered >> 31 ? ordered & 0x7FFFFFFF : ~ordered);
}

// A block with a thread for each chunk. All of its threads call each method together.
struct LogitRow {
    Logits logits;
    int row;
    ChunkSummary own;

    // Common tokens have low ids, so neighbouring chunks go to different warps.
    static DEVICE int chunk_of(int lane) { return lane * (blockDim.x / WARP) + threadIdx.x / WARP; }

    DEVICE LogitRow(const Logits& logits, int row) : logits(logits), row(row), own() {
        const int chunk = chunk_of(lane_id());
        if (chunk * logits.chunk_len < logits.vocab) own = logits.summaries[(u64)row * MOST_CHUNKS + chunk];
    }

    // Calls `visit(first token, four logits)` on at least every token whose key is `least` or more.
    template <class Visit> DEVICE void visit_quads(u64 least, Visit visit) const {
        for (u32 live = vote(own.best >= least); live != 0;) {
            const int lane = 31 - leading_zeros(live), first = chunk_of(lane) * logits.chunk_len;
            live ^= 1u << lane;
            NO_UNROLL for (int at = 4 * lane_id(); at < logits.chunk_len; at += 4 * WARP) {
                visit(first + at, load_quad(logits.values, logits.vocab, row, first + at, minus_infinity()));
            }
        }
    }

    // The sum of `weigh(logit)` over the tokens whose keys are `least` or more, which is at least 1.
    template <class T, class Weigh> DEVICE T sum(u64 least, Weigh weigh) const {
        T total = 0;
        visit_quads(least, [&](int first, Floats4 quad) {
            UNROLL for (int i = 0; i < 4; i++) if (key_of(quad.at[i], first + i) >= least) total += weigh(quad.at[i]);
        });
        return reduce_block(total, Sum());
    }

    // A key that exactly `k` tokens reach, or 1 if there are no more than `k`.
    DEVICE u64 cut_for(int k) const {
        // Bisects from a key that `k` or more reach.
        auto narrow = [&](u64 low, u64 high, auto count) {
            for (int reached = count(low); reached > k;) {
                const u64 middle = low + (high - low) / 2;
                const int found = count(middle);
                if (found >= k) low = middle, reached = found;
                else high = middle;
            }
            return low;
        };
        const u64 end = reduce_block(own.best, Largest()) + 1;
        // What the bests of `k` chunks reach is cheap to find, and leaves only those chunks to read.
        const u64 start = narrow(1, end, [&](u64 least) { return reduce_block((int)(own.best >= least), Sum()); });
        return narrow(start, end, [&](u64 least) { return sum<int>(least, [](float) { return 1; }); });
    }
};
