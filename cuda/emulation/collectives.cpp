// What a warp's 32 lanes do together, written from the PTX manual's tables of fragments.
#include <cmath>
#include <cstring>

#include "machine.h"

namespace emulated {
namespace {

float float_of(uint32_t bits) {
    float value;
    std::memcpy(&value, &bits, 4);
    return value;
}

uint32_t bits_of(float value) {
    uint32_t bits;
    std::memcpy(&bits, &value, 4);
    return bits;
}

// Gathers the operands of an mma whose words hold `PER_WORD` elements, and calls `finish(lane's
// thread, result index, dot product)` for each result.
template <class T, int PER_WORD, class ReadA, class ReadB, class Finish>
void multiply(Thread* lanes, ReadA read_a, ReadB read_b, Finish finish) {
    constexpr int K = 8 * PER_WORD;
    T a[16][K], b[8][K];
    for (int lane = 0; lane < 32; lane++) {
        for (int half = 0; half < 2; half++) {
            for (int i = 0; i < PER_WORD; i++) {
                const int k = half * K / 2 + lane % 4 * PER_WORD + i, shift = i * 32 / PER_WORD;
                a[lane / 4][k] = read_a(lanes[lane].in[2 * half] >> shift);
                a[lane / 4 + 8][k] = read_a(lanes[lane].in[2 * half + 1] >> shift);
                b[lane / 4][k] = read_b(lanes[lane].in[4 + half] >> shift);
            }
        }
    }
    for (int lane = 0; lane < 32; lane++) {
        for (int i = 0; i < 4; i++) {
            decltype(T() * T()) dot = 0;
            for (int k = 0; k < K; k++) dot += a[lane / 4 + i / 2 * 8][k] * b[lane % 4 * 2 + i % 2][k];
            lanes[lane].out[i] = finish(lanes[lane], i, dot);
        }
    }
}

uint32_t add_float(const Thread& thread, int i, float dot) { return bits_of(float_of(thread.in[6 + i]) + dot); }

uint32_t half_at(const Thread& lane, int column) { return lane.row[2 * column] | lane.row[2 * column + 1] << 8; }

}  // namespace

float widen_half(uint32_t half) {
    const uint32_t magnitude = (half & 0x7FFF) << 13;
    const float value = (half & 0x7C00) == 0x7C00 ? float_of(magnitude | 0x7F800000) : float_of(magnitude) * 0x1p112f;
    return half & 0x8000 ? -value : value;
}

uint32_t round_to_half(float value) {
    const uint32_t sign = bits_of(value) >> 16 & 0x8000, bits = bits_of(value) & 0x7FFFFFFF;
    if (value != value) return 0x7FFF;
    if (float_of(bits) >= 65520.0f) return sign | 0x7C00;
    if (float_of(bits) < 0x1p-14f) return sign | (uint32_t)std::lrint(float_of(bits) * 0x1p24f);
    return sign | (bits - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
}

void complete(Wait what, Thread* lanes) {
    switch (what) {
    case Wait::MMA_BYTES: {
        const bool is_signed = lanes[0].in[8];
        return multiply<int16_t, 4>(
            lanes, [=](uint32_t word) { return is_signed ? int16_t(int8_t(word)) : int16_t(uint8_t(word)); },
            [](uint32_t word) { return int8_t(word); },
            [](const Thread& thread, int i, int dot) { return thread.in[6 + i / 2] + dot; });
    }
    case Wait::MMA_HALVES:
        return multiply<float, 2>(lanes, widen_half, widen_half, add_float);
    case Wait::MMA_TF32: {
        auto truncate = [](uint32_t word) { return float_of(word & 0xFFFFE000); };
        return multiply<float, 1>(lanes, truncate, truncate, add_float);
    }
    default:
        break;
    }

    uint32_t votes = 0;
    for (int lane = 0; what == Wait::VOTE && lane < 32; lane++) votes |= lanes[lane].in[0] << lane;
    for (int lane = 0; lane < 32; lane++) {
        uint32_t* out = lanes[lane].out;
        const int g = lane / 4, t = lane % 4;
        if (what == Wait::VOTE) out[0] = votes;
        if (what == Wait::UNIFORM) out[0] = lanes[0].in[0];
        if (what == Wait::SHUFFLE) out[0] = lanes[lanes[lane].in[1] % 32].in[0];
        for (int m = 0; what == Wait::MATRICES && m < 4; m++) {
            out[m] = half_at(lanes[8 * m + g], 2 * t) | half_at(lanes[8 * m + g], 2 * t + 1) << 16;
        }
        for (int m = 0; what == Wait::TRANSPOSED && m < 4; m++) {
            out[m] = half_at(lanes[8 * m + 2 * t], g) | half_at(lanes[8 * m + 2 * t + 1], g) << 16;
        }
    }
}

}  // namespace emulated
