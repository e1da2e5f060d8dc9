// How attention divides a row's keys, and joins the parts.
//
// Keys go in *tiles* of 32 positions and tiles in *splits*, both fixed by the position alone. Within
// a split a running softmax takes the tiles in order, and the splits' partial results fold from the
// left. A tile or split that is wholly masked changes no bit, so rows may skip or share it.
#pragma once

#include "kv.cuh"

constexpr int TILE = PAGE_SLOTS;
// The top score before any key is seen. It is finite, so that differences are never NaN.
constexpr float NO_SCORE = -1e30f;

// Splits lengthen with the position, which bounds their number. src/attention.rs has this rule too.
DEVICE int split_of(const AttendArgs& a, int tile) {
    int unit = tile / SPLIT_TILES, doublings = max(0, 31 - leading_zeros(unit) - a.octave_bits);
    return (doublings << a.octave_bits) + (unit >> doublings);
}

DEVICE int first_tile_of(const AttendArgs& a, int split) {
    int doublings = max(0, (split >> a.octave_bits) - 1);
    return ((split - (doublings << a.octave_bits)) << doublings) * SPLIT_TILES;
}

// The first tile that a row at `position`, or a later one, can see.
DEVICE int first_seen_tile(const AttendArgs& a, int position) { return max(0, position - a.window + 1) / TILE; }

// The last position that a row of `segment` at `position` can see.
DEVICE int last_seen(const AttendArgs& a, const SegmentInfo& segment, int position) {
    return a.causal ? position : segment.committed + segment.width - 1;
}

// The index of the first partial result of a node's `head`. The next split's is `a.heads` on.
DEVICE int first_partial(const AttendArgs& a, const SegmentInfo& segment, int node, int head) {
    const bool folded = segment.is_folded && a.kv.format != KV_F32;
    const int folded_rows = a.kv.format == KV_F32 ? 0 : segment.folded_rows_before + (folded ? node : 0);
    return ((segment.first_row + node - folded_rows) * a.splits + folded_rows) * a.heads + head;
}

// The address of the page that holds a position, plus the slot. Past the committed positions, a
// `lineage` that is not negative puts a node's ancestors where plain decoding would have them.
DEVICE u64 locate(const AttendArgs& a, const SegmentInfo& segment, int lineage, int position) {
    int entry = position;
    if (lineage >= 0 && position >= segment.committed) {
        entry = segment.committed + (int)a.tables.lists[lineage + position - segment.committed];
    }
    return a.tables.lists[segment.first_page + entry / PAGE_SLOTS] + entry % PAGE_SLOTS;
}

DEVICE u64 shuffle(u64 value, int lane) { return (u64)shuffle((u32)(value >> 32), lane) << 32 | shuffle((u32)value, lane); }
DEVICE int slot_of(u64 location) { return location % PAGE_SLOTS; }
DEVICE Ptr<const u8> page_of(u64 location) { return pointer_to(location - slot_of(location)); }

// Scores are in powers of two.
DEVICE float score_scale(const AttendArgs& a) { return 1.44269504f / sqrtf((float)a.kv.head_dim); }

// Joins the partial result so far with the next, given their top scores.
struct Fold {
    float top, earlier, later;

    DEVICE Fold(float earlier_top, float later_top)
        : top(fmaxf(earlier_top, later_top)), earlier(fast_exp2(earlier_top - top)), later(fast_exp2(later_top - top)) {}
    DEVICE float operator()(float so_far, float next) const { return fmaf(so_far, earlier, next * later); }
};
