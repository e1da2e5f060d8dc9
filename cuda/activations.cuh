// Activations in the form that the quantized matmul reads: signed bytes with a scale per 32.
//
// They lie as [step of 256 columns][group of 8 rows], each piece holding:
// - 4 lines of 32 lanes by 4 words: a word is a lane's tensor-core operand for 16 columns;
// - the scales, as [pair of blocks][pair of rows][block][row];
// - each block's scale times its sum, as [row][block], for weights that have a minimum.
#pragma once

#include "common.cuh"

constexpr int LINE_BYTES = WARP * 16;
constexpr int ROUNDED_SCALES = 4 * LINE_BYTES;
constexpr int ROUNDED_SUMS = ROUNDED_SCALES + 256;
// The tensor cores drop 13 bits of such a sum, so adding half of that rounds it to nearest.
constexpr u32 SUM_ROUNDING = 0x1000;

DEVICE int step_padded(int columns) { return divide_up(columns, ROUNDED_STEP) * ROUNDED_STEP; }

// A whole warp calls this, each run of 8 lanes with the 32 columns of one block. Kernels must cover
// `step_padded` columns, with zeros past the row's end.
DEVICE void store_rounded(const Rows& out, int row, int column, Floats4 quad) {
    // Magnitudes order as their bits do, with NaN on top, so a NaN reaches the result.
    u32 largest = 0;
    UNROLL for (int i = 0; i < 4; i++) largest = max(largest, bits_of(quad.at[i]) & 0x7FFFFFFF);
    float scale = float_of(reduce_lanes<8>(largest, Largest())) * (1.0f / 127);
    float inverse = scale >= 0x1p-126f ? 1.0f / scale : 0.0f;
    u32 word = 0;
    int sum = 0;
    UNROLL for (int i = 0; i < 4; i++) {
        int code = round_to_int(quad.at[i] * inverse);
        word |= (u32)(code & 255) << 8 * i;
        sum += code;
    }
    sum = reduce_lanes<8>(sum, Sum());
    if (column >= step_padded(out.columns)) return;

    int step = column / ROUNDED_STEP, at = column % ROUNDED_STEP, block = at / 32, g = row % GROUP_ROWS;
    Ptr<u8> piece = out.rounded + ((u64)step * out.groups + row / GROUP_ROWS) * ROUNDED_BYTES;
    as<u32>(piece + at / 64 * LINE_BYTES)[(g * 4 + at / 4 % 4) * 4 + at / 16 % 4] = word;
    if (at % 32 == 0) {
        as<float>(piece + ROUNDED_SCALES)[block / 2 * 16 + g / 2 * 4 + block % 2 * 2 + g % 2] = scale;
        as<u32>(piece + ROUNDED_SUMS)[g * 8 + block] = bits_of(scale * (float)sum) + SUM_ROUNDING;
    }
}

// Writes both forms. The rules of `store_rounded` apply.
DEVICE void store_activations(const Rows& out, int row, int column, Floats4 quad) {
    store_quad(out.values, out.columns, row, column, quad);
    if (out.rounded) store_rounded(out, row, column, quad);
}
