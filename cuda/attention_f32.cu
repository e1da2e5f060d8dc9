// Attention in single precision throughout, for checking a model against its reference. Each query
// reads the cache for itself, so a long context is slow.
#include "splits.cuh"

// The grid is (rows, heads). Each warp takes every eighth tile, and leaves one partial result.
KERNEL(attend_f32, AttendArgs, F32_SPLITS * WARP, 1) {
    begin_kernel();
    const int lane = lane_id(), warp = threadIdx.x / WARP, head = blockIdx.y, d = a.kv.head_dim;
    const int own_row = a.first_row + blockIdx.x;
    const RowInfo row = a.tables.rows[own_row];
    const SegmentInfo segment = a.tables.segments[row.segment];
    const int last = a.chosen ? last_chosen(a, row.position) : last_seen(a, segment, row.position);
    const u64 plane = plane_offset(a.kv, head / (a.heads / a.kv.heads), KEYS);
    Ptr<const Floats4> query = as<const Floats4>(a.queries + ((u64)own_row * a.heads + head) * d);

    float top = NO_SCORE, total = 0.0f, sums[MOST_HEAD_DIM / WARP] = {};
    const int first_tile = first_seen_tile(a, row.position) / F32_SPLITS * F32_SPLITS + warp;
    NO_UNROLL for (int tile = first_tile; tile * TILE <= last; tile += F32_SPLITS) {
        const int position = tile * TILE + lane;
        const bool seen = position <= last && position > row.position - a.window;
        const int listed = seen && a.chosen ? chosen_position(a, own_row, row.position, position) : position;
        const u64 own = seen ? locate(a.tables, segment, segment.is_chain ? -1 : row.lineage, listed) : 0;
        float score = minus_infinity();
        if (seen) {
            Ptr<const Floats4> key = as<const Floats4>(page_of(own) + (plane + slot_of(own) * a.kv.row_bytes));
            score = 0.0f;
            for (int at = 0; at < d / 4; at++) {
                const Floats4 keys = key[at], queries = query[at];
                UNROLL for (int i = 0; i < 4; i++) score = fmaf(keys.at[i], queries.at[i], score);
            }
            score *= score_scale(a);
        }
        const float best = fmaxf(top, reduce_lanes(score, Largest()));
        const float shrink = fast_exp2(top - best), weight = fast_exp2(score - best);
        total = fmaf(total, shrink, reduce_lanes(weight, Sum()));
        top = best;
        UNROLL for (int i = 0; i < MOST_HEAD_DIM / WARP; i++) sums[i] *= shrink;
        NO_UNROLL for (int key = 0; key < TILE; key++) {
            const u64 location = shuffle(own, key);
            const float factor = float_of(shuffle(bits_of(weight), key));
            if (location == 0) continue;
            Ptr<const u8> value = page_of(location) + (plane + plane_bytes(a.kv) + slot_of(location) * a.kv.row_bytes);
            UNROLL for (int i = 0; i < MOST_HEAD_DIM / WARP; i++) {
                if (i * WARP + lane < d) sums[i] = fmaf(factor, as<const float>(value)[i * WARP + lane], sums[i]);
            }
        }
    }

    const u64 partial = first_partial(a, own_row, head) + warp * a.heads;
    if (lane == 0) as<Floats2>(a.totals)[partial] = {top, total};
    UNROLL for (int i = 0; i < MOST_HEAD_DIM / WARP; i++) {
        if (i * WARP + lane < d) a.sums[partial * a.padded_dim + i * WARP + lane] = sums[i];
    }
}
