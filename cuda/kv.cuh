// Where keys and values lie in a page.
#pragma once

#include "common.cuh"

constexpr int KEYS = 0, VALUES = 1;
constexpr int MOST_HEAD_DIM = 256;
constexpr float LARGEST_HALF = 65504.0f;

DEVICE int plane_bytes(const KvLayer& kv) { return PAGE_SLOTS * (kv.row_bytes + kv.scale_bytes); }

DEVICE u64 plane_offset(const KvLayer& kv, int head, int side) {
    return (u64)(kv.first_plane + 2 * head + side) * plane_bytes(kv);
}

// Where a slot's scales lie in its plane.
DEVICE int scales_offset(const KvLayer& kv, int slot) { return PAGE_SLOTS * kv.row_bytes + slot * kv.scale_bytes; }

// Where a column of a trail's row lies in its page. The row runs on from plane to plane.
DEVICE u64 trail_offset(const KvLayer& trail, int slot, int column) {
    const int within = slot * trail.row_bytes + column % trail.head_dim * (trail.format == KV_F32 ? 4 : 2);
    return (u64)(trail.first_plane + column / trail.head_dim) * plane_bytes(trail) + within;
}

// The address of the page that holds a position, plus the slot. Past the committed positions, a
// `lineage` that is not negative puts a node's ancestors where plain decoding would have them.
DEVICE u64 locate(const Tables& tables, const SegmentInfo& segment, int lineage, int position) {
    int entry = position;
    if (lineage >= 0 && position >= segment.committed) {
        entry = segment.committed + (int)tables.lists[lineage + position - segment.committed];
    }
    return tables.lists[segment.first_page + entry / PAGE_SLOTS] + entry % PAGE_SLOTS;
}

DEVICE u64 shuffle(u64 value, int lane) { return (u64)shuffle((u32)(value >> 32), lane) << 32 | shuffle((u32)value, lane); }
DEVICE int slot_of(u64 location) { return location % PAGE_SLOTS; }
DEVICE Ptr<const u8> page_of(u64 location) { return pointer_to(location - slot_of(location)); }
