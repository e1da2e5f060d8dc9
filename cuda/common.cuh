// Small pieces that several families of kernels share.
#pragma once

#include "device.cuh"

#include "args.h"

constexpr int WARP = 32;

DEVICE float minus_infinity() { return float_of(0xFF800000); }
DEVICE int lane_id() { return threadIdx.x % WARP; }
// The first of a thread's four, in a grid of (rows, runs of columns).
DEVICE int own_column() { return 4 * (blockIdx.y * ROW_THREADS + threadIdx.x); }
DEVICE int divide_up(int a, int b) { return (a + b - 1) / b; }
DEVICE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

// Step for step the `exp` of crates/parallel, so that an expert has the same bits on the host.
DEVICE float hosts_exp(float x) {
    constexpr float HIGH = 355.0f / 512, LOW = (float)(0.693147180559945309 - HIGH);
    x = fminf(88.0f, fmaxf(-88.0f, x));
    const int power = round_to_int(x * 1.44269504088896341f);
    const float rest = fmaf((float)power, -LOW, fmaf((float)power, -HIGH, x));
    const float terms[6] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
    float series = 1.0f / 720;
    UNROLL for (int i = 0; i < 6; i++) series = fmaf(series, rest, terms[i]);
    return series * float_of((u32)(power + 127) << 23);
}

DEVICE float silu(float x) { return x / (1.0f + hosts_exp(-x)); }

// The opening of a kernel that has nothing to read before its wait.
DEVICE void begin_kernel() {
    let_next_kernel_start();
    wait_for_earlier_kernels();
}

DEVICE int shuffle_xor(int value, int mask) { return (int)shuffle_xor((u32)value, mask); }
DEVICE float shuffle_xor(float value, int mask) { return float_of(shuffle_xor(bits_of(value), mask)); }
DEVICE u64 shuffle_xor(u64 value, int mask) {
    return (u64)shuffle_xor((u32)(value >> 32), mask) << 32 | shuffle_xor((u32)value, mask);
}

struct Sum {
    template <class T> DEVICE T operator()(T a, T b) const { return a + b; }
};
struct Largest {
    template <class T> DEVICE T operator()(T a, T b) const { return a > b ? a : b; }
};

// Combines each run of `LANES` lanes. Every lane gets the same bits.
template <int LANES = WARP, class T, class Op> DEVICE T reduce_lanes(T value, Op op) {
    UNROLL for (int mask = 1; mask < LANES; mask *= 2) value = op(value, shuffle_xor(value, mask));
    return value;
}

// Combines values for which 0 changes nothing, in the first 256 bytes of shared memory.
template <class T, class Op> DEVICE T reduce_block(T value, Op op) {
    Ptr<T> warps = as<T>(shared_memory());
    value = reduce_lanes(value, op);
    if (lane_id() == 0) warps[threadIdx.x / WARP] = value;
    sync_block();
    value = lane_id() < (int)blockDim.x / WARP ? warps[lane_id()] : T(0);
    sync_block();
    return reduce_lanes(value, op);
}

// Four values from `column`, a multiple of 4, of a row. Those past its end are `filler`.
DEVICE Floats4 load_quad(Ptr<const float> values, int columns, int row, int column, float filler = 0.0f) {
    Ptr<const float> from = values + ((u64)row * columns + column);
    if (columns % 4 == 0 && column < columns) return as<const Floats4>(from)[0];
    Floats4 quad;
    UNROLL for (int i = 0; i < 4; i++) quad.at[i] = column + i < columns ? from[i] : filler;
    return quad;
}

DEVICE void store_quad(Ptr<float> values, int columns, int row, int column, Floats4 quad) {
    Ptr<float> to = values + ((u64)row * columns + column);
    if (columns % 4 == 0 && column < columns) {
        as<Floats4>(to)[0] = quad;
        return;
    }
    UNROLL for (int i = 0; i < 4; i++) if (column + i < columns) to[i] = quad.at[i];
}
