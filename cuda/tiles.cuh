// Brings a tile of the cache into shared memory, as halves.
//
// Nearly every tile is a whole page, which is copied with no arithmetic for each key. A block's time
// is mostly the latency of its instructions, so that matters as much as the bytes do.
#pragma once

#include "splits.cuh"

// Every block has at least so many threads.
constexpr int COPIERS = 4 * WARP;

// A tile's keys and then its values. The padding spreads rows over the banks. Channels past the
// head's size, and positions past the end, are zeros.
template <int D> struct TileLayout {
    static constexpr int ROW = 2 * D + 16, SIDE = TILE * ROW, BYTES = 2 * SIDE;
};

// A quantized tile waits behind the first tile, laid out as a page of heads of `D` channels is.
template <int D, int BITS> struct RawLayout {
    static constexpr int ROW = D * BITS / 8, ROW_SCALES = D / 16, SCALES = TILE * ROW, SIDE = SCALES + TILE * ROW_SCALES;
    static DEVICE Ptr<u8> start() { return shared_memory() + TileLayout<D>::BYTES; }
};

// The block's last threads copy, since the last warps may have no queries. Others get less than 0.
DEVICE int copier() { return (int)threadIdx.x - ((int)blockDim.x - COPIERS); }

template <int D> DEVICE void fetch_page_of_halves(Ptr<u8> tile, Ptr<const u8> planes) {
    constexpr int PER_ROW = D / 8, ROWS = COPIERS / PER_ROW;
    if (copier() < 0) return;
    const u32 own = copier();
    Ptr<u8> to = tile + (own / PER_ROW * TileLayout<D>::ROW + own % PER_ROW * 16);
    Ptr<const u8> from = planes + 16 * own;
    UNROLL for (int i = 0; i < 2 * TILE / ROWS; i++) copy_if(true, to + i * ROWS * TileLayout<D>::ROW, from + 16 * COPIERS * i);
}

template <int D, int BITS> DEVICE void fetch_quantized_page(Ptr<const u8> planes) {
    typedef RawLayout<D, BITS> R;
    if (copier() < 0) return;
    const int own = 16 * copier();
    UNROLL for (int at = 0; at < 2 * R::SIDE; at += 16 * COPIERS) {
        copy_if(at + 16 * COPIERS <= 2 * R::SIDE || at + own < 2 * R::SIDE, R::start() + own + at, planes + own + at);
    }
}

// In both gathers, each lane brings its slot's location, or 0.
template <int D> DEVICE void gather_halves(const AttendArgs& a, Ptr<u8> tile, u64 plane, u64 own) {
    constexpr int PER_ROW = D / 8;
    NO_UNROLL for (int piece = threadIdx.x; piece < TILE * PER_ROW; piece += blockDim.x) {
        const int key = piece / PER_ROW, at = piece % PER_ROW * 16;
        const u64 location = shuffle(own, key);
        const bool present = location != 0 && at < a.kv.row_bytes;
        Ptr<const u8> from = page_of(location) + (plane + slot_of(location) * a.kv.row_bytes + at);
        if (!present) from = as<const u8>(a.queries);
        UNROLL for (int side = 0; side < 2; side++) {
            Ptr<u8> to = tile + (side * TileLayout<D>::SIDE + key * TileLayout<D>::ROW + at);
            copy_or_zero<16>(to, from + (present ? side * plane_bytes(a.kv) : 0), present);
        }
    }
}

template <int D, int BITS> DEVICE void gather_quantized(const AttendArgs& a, u64 plane, u64 own) {
    typedef RawLayout<D, BITS> R;
    constexpr int PER_ROW = D / 16;
    NO_UNROLL for (int piece = threadIdx.x; piece < TILE * PER_ROW; piece += blockDim.x) {
        const int key = piece / PER_ROW, channel = piece % PER_ROW * 16;
        const u64 location = shuffle(own, key);
        const bool present = location != 0 && channel < a.kv.head_dim;
        Ptr<const u8> keys = page_of(location) + plane;
        Ptr<const u8> codes = keys + (slot_of(location) * a.kv.row_bytes + channel * BITS / 8);
        UNROLL for (int side = 0; side < 2; side++) {
            Ptr<u8> to = R::start() + (side * R::SIDE + key * R::ROW + channel * BITS / 8);
            copy_or_zero<2 * BITS>(to, present ? codes + side * plane_bytes(a.kv) : as<const u8>(a.queries), present);
        }
        // A row's scales may be too few for a copy, so each of two neighbours loads one side's.
        const int side = channel / 16 % 2;
        u16 scale = 0;
        if (location != 0 && channel / 32 * 32 < a.kv.head_dim) {
            scale = as<const u16>(keys + (side * plane_bytes(a.kv) + scales_offset(a.kv, slot_of(location))))[channel / 32];
        }
        as<u16>(R::start() + (side * R::SIDE + R::SCALES + key * R::ROW_SCALES))[channel / 32] = scale;
    }
}

// Starts to copy a tile, halves into `tile` and other formats to where they wait.
template <int D> DEVICE void fetch_tile(const AttendArgs& a, Ptr<u8> tile, u64 plane, u64 own, bool is_page) {
    if (is_page && a.kv.head_dim == D) {
        Ptr<const u8> planes = page_of(own) + plane;
        if (a.kv.format == KV_F16) fetch_page_of_halves<D>(tile, planes);
        else if (a.kv.format == KV_Q8_0) fetch_quantized_page<D, 8>(planes);
        else fetch_quantized_page<D, 4>(planes);
    } else if (a.kv.format == KV_F16) {
        gather_halves<D>(a, tile, plane, own);
    } else if (a.kv.format == KV_Q8_0) {
        gather_quantized<D, 8>(a, plane, own);
    } else {
        gather_quantized<D, 4>(a, plane, own);
    }
    commit_copies();
}

// Eight codes, as halves. A byte under 0x64 is the half 1024 + byte; codes are 128, or 8, too large.
template <int BITS> DEVICE Words4 widen_codes(Words2 codes, u32 scale) {
    Words4 halves;
    UNROLL for (int i = 0; i < 4; i++) {
        const u32 word = codes.at[BITS == 8 ? i / 2 : 0];
        const u32 pair = BITS == 8 ? pick_bytes(word, 0x64646464, i % 2 ? 0x4342 : 0x4140)
                                   : (pick_bytes(word, word >> 4, 0x0400 + 0x0101 * i) & 0x000F000F) | 0x64006400;
        halves.at[i] = multiply_halves(subtract_halves(pair, BITS == 8 ? 0x64806480 : 0x64086408), pick_bytes(scale, 0, 0x1010));
    }
    return halves;
}

// Widens the waiting tile into the first. A thread keeps to eight channels.
template <int D, int BITS> DEVICE void widen_tile() {
    typedef TileLayout<D> L;
    typedef RawLayout<D, BITS> R;
    constexpr u32 PER_ROW = D / 8, HALF = TILE / 2;
    const u32 eight = threadIdx.x % PER_ROW;
    NO_UNROLL for (u32 first = threadIdx.x / PER_ROW; first < HALF; first += blockDim.x / PER_ROW) {
        // A batch of loads shares one wait.
        Words2 codes[4] = {};
        u32 scales[4];
        UNROLL for (int i = 0; i < 4; i++) {
            const u32 key = first + i % 2 * HALF;
            Ptr<u8> side = R::start() + i / 2 * R::SIDE;
            if (BITS == 8) codes[i] = as<Words2>(side + key * R::ROW)[eight];
            else codes[i].at[0] = as<u32>(side + key * R::ROW)[eight];
            scales[i] = as<u16>(side + (R::SCALES + key * R::ROW_SCALES))[eight / 4];
        }
        UNROLL for (int i = 0; i < 4; i++) {
            as<Words4>(shared_memory() + (first + i * HALF) * L::ROW)[eight] = widen_codes<BITS>(codes[i], scales[i]);
        }
    }
}
