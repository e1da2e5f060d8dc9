// How attention divides a row's keys, and joins the parts.
//
// Keys go in *tiles* of 32 positions, and tiles in *stripes*. The stripes are dealt in turn to
// `a.splits` *splits*, so that at any length all splits have the same work, and a key's split follows
// from its position alone. Within a split a running softmax takes the tiles in order. A tile that is
// wholly masked changes no bit, so rows may skip or share it.
#pragma once

#include "kv.cuh"

constexpr int TILE = PAGE_SLOTS;
// The top score before any key is seen. It is finite, so that differences are never NaN.
constexpr float NO_SCORE = -1e30f;

// The first tile that a row at `position`, or a later one, can see.
DEVICE int first_seen_tile(const AttendArgs& a, int position) { return max(0, position - a.window + 1) / TILE; }

// The last position that a row of `segment` at `position` can see.
DEVICE int last_seen(const AttendArgs& a, const SegmentInfo& segment, int position) {
    return a.causal ? position : min(segment.committed + segment.width, position + a.window) - 1;
}

// A pass numbers a sequence's splits from the one that has this stripe.
DEVICE int first_stripe(const AttendArgs& a, const SegmentInfo& segment) {
    return first_seen_tile(a, segment.committed) / STRIPE_TILES;
}

// The index of a head's partial result in the first split. The next split's is `a.heads` on.
DEVICE int first_partial(const AttendArgs& a, int row, int head) { return (row - a.first_row) * a.partials * a.heads + head; }

// Sparse attention lists the keys that a row sees, and divides that list as it would positions. This is the
// last place in the list of a row at `position`.
DEVICE int last_chosen(const AttendArgs& a, int position) {
    return position - max(0, (position + 1) / a.group_len - a.most_groups) * a.group_len;
}

// The position at a place in that list. Whatever `a.chosen` holds, it is one that the row has.
DEVICE int chosen_position(const AttendArgs& a, int row, int position, int place) {
    const int whole = (position + 1) / a.group_len, listed = place / a.group_len;
    const int group = listed < min(whole, a.most_groups) ? (int)a.chosen[(u64)row * a.most_groups + listed] : whole;
    return min(max(0, min(group, whole)) * a.group_len + place % a.group_len, position);
}

// Scores are in powers of two.
DEVICE float score_scale(const AttendArgs& a) { return 1.44269504f / sqrtf((float)a.kv.head_dim); }
