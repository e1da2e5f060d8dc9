// An RMS norm that needs no launch of its own. A row's scale commutes with a matmul, so the kernel that
// makes the row only multiplies it by the gains, and notes the squares of each 32 columns. The kernel
// that reads it adds those up, and scales its own results.
//
// The squares lie as [group of 8 rows][32 columns][row].
#pragma once

#include "activations.cuh"

// The rules of `store_rounded` apply. `gain` is the norm's for these four columns.
DEVICE void start_norm(const NormStart& norm, int row, int column, Floats4 quad, Floats4 gain) {
    float squares = 0.0f;
    UNROLL for (int i = 0; i < 4; i++) {
        squares = fmaf(quad.at[i], quad.at[i], squares);
        quad.at[i] *= gain.at[i];
    }
    squares = reduce_lanes<8>(squares, Sum());
    if (column < norm.out.columns && column % 32 == 0) {
        norm.squares[((u64)(row / GROUP_ROWS) * (norm.out.columns / 32) + column / 32) * GROUP_ROWS + row % GROUP_ROWS] = squares;
    }
    store_activations(norm.out, row, column, quad);
}

// A whole warp calls this. Even lanes get the scales of a group's first four rows, and odd ones the rest.
DEVICE Floats4 end_norm(const NormEnd& norm, int group) {
    const int quads = norm.columns / 32 * 2;
    const Ptr<const Floats4> squares = as<const Floats4>(norm.squares) + (u64)group * quads;
    Floats4 sums = {};
    // A batch of loads shares one wait, and covers 5,120 columns.
    constexpr int BATCH = 10;
    NO_UNROLL for (int first = lane_id(); first < quads; first += BATCH * WARP) {
        Floats4 batch[BATCH] = {};
        UNROLL for (int k = 0; k < BATCH; k++) if (first + k * WARP < quads) batch[k] = squares[first + k * WARP];
        UNROLL for (int i = 0; i < 4 * BATCH; i++) sums.at[i % 4] += batch[i / 4].at[i % 4];
    }
    UNROLL for (int i = 0; i < 4; i++) {
        UNROLL for (int mask = 2; mask < WARP; mask *= 2) sums.at[i] += shuffle_xor(sums.at[i], mask);
        sums.at[i] = 1.0f / sqrtf(sums.at[i] / (float)norm.columns + norm.epsilon);
    }
    return sums;
}
