// Where keys and values lie in a page.
#pragma once

#include "common.cuh"

constexpr int KEYS = 0, VALUES = 1;
constexpr int MOST_HEAD_DIM = 256;

DEVICE int plane_bytes(const KvLayer& kv) { return PAGE_SLOTS * (kv.row_bytes + kv.scale_bytes); }

DEVICE u64 plane_offset(const KvLayer& kv, int head, int side) {
    return (u64)(kv.first_plane + 2 * head + side) * plane_bytes(kv);
}

// Where a slot's scales lie in its plane.
DEVICE int scales_offset(const KvLayer& kv, int slot) { return PAGE_SLOTS * kv.row_bytes + slot * kv.scale_bytes; }
