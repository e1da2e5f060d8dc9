// What one block of attention takes: some of the tiles, and some of the queries.
#pragma once

#include "attention_softmax.cuh"

// The tiles of one split. They are numbered from 0 by *turns*.
struct Split {
    int number, first_tile, period;

    DEVICE Split(const AttendArgs& a, const SegmentInfo& segment, int number)
        : number(number), first_tile((first_stripe(a, segment) + number) * STRIPE_TILES), period(a.splits * STRIPE_TILES) {}
    DEVICE int tile(int turn) const { return first_tile + turn / STRIPE_TILES * period + turn % STRIPE_TILES; }
    DEVICE int turns_before(int tile) const {
        const int past = max(0, tile - first_tile);
        return past / period * STRIPE_TILES + min(past % period, STRIPE_TILES);
    }
};

// A block's queries, numbered as row * group + head within the group.
template <int TEAM> struct Run {
    int group, kv_head, first, end;

    DEVICE Run(const AttendArgs& a, int first_row, int end_row) : group(a.heads / a.kv.heads), kv_head(blockIdx.y % a.kv.heads) {
        first = first_row * group + blockIdx.x * a.run_queries;
        end = min(first + a.run_queries, end_row * group);
    }
    DEVICE int team_first() const { return first + (int)threadIdx.x / WARP / TEAM * TEAM_QUERIES; }
    DEVICE bool has_queries() const { return uniform(team_first() < end); }

    // Calls `visit(q, row, head)` for a lane's two queries. One past the end repeats the last, if `PADDED`.
    template <bool PADDED, class Visit> DEVICE void each_query(Visit visit) const {
        UNROLL for (int q = 0; q < 2; q++) {
            const int wanted = team_first() + q * 8 + lane_id() / 4, query = min(wanted, end - 1);
            if (PADDED || wanted < end) visit(q, query / group, kv_head * group + query % group);
        }
    }
};
