// The running softmax of 16 queries, on the tensor cores.
//
// A *team* of 1, 2 or 4 warps shares the queries. Each member scores its share of a tile's keys, all
// weigh every score, and each sums its share of the values' channels. So the team's size changes no bit.
#pragma once

#include "attention_tile.cuh"

// A lane has two of the queries, g and g + 8.
template <int D, int TEAM> struct Softmax {
    typedef TileLayout<D> L;
    // A member's keys and channels, in eights.
    static constexpr int KEY_GROUPS = TILE / 8 / TEAM, CHANNEL_GROUPS = D / 8 / TEAM;

    Words4 queries[D / 16];
    Floats4 sums[CHANNEL_GROUPS] = {};
    float top[2] = {NO_SCORE, NO_SCORE}, total[2] = {};
    // The positions that each query sees.
    int first[2], last[2];

    static DEVICE int member() { return threadIdx.x / WARP % TEAM; }

    DEVICE void set_query(const AttendArgs& a, int q, const SegmentInfo& segment, int row, int head) {
        const int position = a.tables.rows[row].position;
        first[q] = position - a.window + 1;
        last[q] = last_seen(a, segment, position);
        const float scale = score_scale(a);
        Ptr<const Floats2> pairs = as<const Floats2>(a.queries + ((u64)row * a.heads + head) * a.kv.head_dim) + lane_id() % 4;
        UNROLL for (int eight = 0; eight < D / 8; eight++) {
            Floats2 pair = {};
            if (eight * 8 < a.kv.head_dim) pair = pairs[eight * 4];
            queries[eight / 2].at[eight % 2 * 2 + q] = pack_halves(pair.at[0] * scale, pair.at[1] * scale);
        }
    }

    // The members meet in `exchange`, which no warp may write again before a barrier of the block.
    DEVICE void score(Floats4 (&scores)[TILE / 8], Ptr<const u8> tile, Ptr<Floats4> exchange) const {
        const int lane = lane_id(), team = threadIdx.x / WARP / TEAM;
        const Ptr<const u8> row = tile + ((member() * KEY_GROUPS * 8 + lane % 8) * L::ROW + lane / 8 * 16);
        Floats4 own[KEY_GROUPS] = {};
        UNROLL for (int k = 0; k < D / 32; k++) {
            UNROLL for (int n = 0; n < KEY_GROUPS; n++) {
                const Words4 keys = load_matrices<false>(row + (n * 8 * L::ROW + k * 64));
                mma_halves(own[n], queries[2 * k], keys.at[0], keys.at[1]);
                mma_halves(own[n], queries[2 * k + 1], keys.at[2], keys.at[3]);
            }
        }
        if constexpr (TEAM == 1) {
            UNROLL for (int n = 0; n < TILE / 8; n++) scores[n] = own[n];
        } else {
            const Ptr<Floats4> groups = exchange + (team * TILE / 8 * WARP + lane);
            UNROLL for (int n = 0; n < KEY_GROUPS; n++) groups[(member() * KEY_GROUPS + n) * WARP] = own[n];
            sync_team(team, TEAM * WARP);
            UNROLL for (int n = 0; n < TILE / 8; n++) scores[n] = groups[n * WARP];
        }
    }

    // `start` is the position of the tile's first key.
    DEVICE void add_tile(Ptr<const u8> tile, int start, Ptr<Floats4> exchange) {
        const int lane = lane_id();
        Floats4 scores[TILE / 8];
        score(scores, tile, exchange);
        if (vote(max(first[0], first[1]) > start || min(last[0], last[1]) < start + TILE - 1)) {
            UNROLL for (int i = 0; i < TILE / 2; i++) {
                const int q = i / 2 % 2, position = start + i / 4 * 8 + lane % 4 * 2 + i % 2;
                if (position < first[q] || position > last[q]) scores[i / 4].at[i % 4] = minus_infinity();
            }
        }

        float shrink[2];
        Words4 weights[TILE / 16];
        UNROLL for (int q = 0; q < 2; q++) {
            float best = top[q], sum = 0.0f;
            UNROLL for (int n = 0; n < TILE / 8; n++) best = fmaxf(best, fmaxf(scores[n].at[2 * q], scores[n].at[2 * q + 1]));
            best = reduce_lanes<4>(best, Largest());
            UNROLL for (int n = 0; n < TILE / 8; n++) {
                float one = fast_exp2(scores[n].at[2 * q] - best), two = fast_exp2(scores[n].at[2 * q + 1] - best);
                weights[n / 2].at[n % 2 * 2 + q] = pack_halves(one, two);
                sum += one + two;
            }
            shrink[q] = fast_exp2(top[q] - best);
            total[q] = fmaf(total[q], shrink[q], reduce_lanes<4>(sum, Sum()));
            top[q] = best;
        }
        if (vote(shrink[0] != 1.0f || shrink[1] != 1.0f)) {
            UNROLL for (int i = 0; i < 4 * CHANNEL_GROUPS; i++) sums[i / 4].at[i % 4] *= shrink[i / 2 % 2];
        }

        const Ptr<const u8> row = tile + (L::SIDE + lane % 16 * L::ROW + (member() * CHANNEL_GROUPS + lane / 16) * 16);
        UNROLL for (int k = 0; k < TILE / 16; k++) {
            UNROLL for (int n = 0; n < CHANNEL_GROUPS / 2; n++) {
                const Words4 values = load_matrices<true>(row + (k * 16 * L::ROW + n * 32));
                mma_halves(sums[2 * n], weights[k], values.at[0], values.at[1]);
                mma_halves(sums[2 * n + 1], weights[k], values.at[2], values.at[3]);
            }
        }
    }

    static DEVICE Ptr<Floats2> own_pairs(const AttendArgs& a, u64 partial) {
        return as<Floats2>(a.sums + partial * D) + (member() * CHANNEL_GROUPS * 4 + lane_id() % 4);
    }

    // Carries on from a query's partial result.
    DEVICE void load(const AttendArgs& a, int q, u64 partial) {
        const Floats2 totals = as<Floats2>(a.totals)[partial];
        top[q] = totals.at[0];
        total[q] = totals.at[1];
        UNROLL for (int n = 0; n < CHANNEL_GROUPS; n++) {
            const Floats2 pair = own_pairs(a, partial)[n * 4];
            sums[n].at[2 * q] = pair.at[0];
            sums[n].at[2 * q + 1] = pair.at[1];
        }
    }

    DEVICE void store(const AttendArgs& a, int q, u64 partial) const {
        if (member() == 0 && lane_id() % 4 == 0) as<Floats2>(a.totals)[partial] = {top[q], total[q]};
        UNROLL for (int n = 0; n < CHANNEL_GROUPS; n++) own_pairs(a, partial)[n * 4] = {sums[n].at[2 * q], sums[n].at[2 * q + 1]};
    }
};
