// The weight formats, as crates/cuda/src/pack.rs lays them out.
//
// A matrix is [tile of 16 outputs][step] *records*, each as large as the blocks it was made from.
// A record starts with lines of 32 lanes by 16 bytes, from which lane 4g + t gets its tensor-core
// operands for outputs g and g + 8. A quantized record ends with each output's scales.
#pragma once

#include "activations.cuh"

// A lane's codes for one step, from planes of 8, 4, 2 and 1 bits. A code comes out in the top bits
// of its byte, so that a centred one has its sign where the tensor cores want it.
template <int BITS, bool CENTRED> struct Codes {
    Words4 lines[BITS];

    // Masking a low nibble in place saves its shift, if there is no sign or lower plane to place.
    static constexpr bool LOW_IN_PLACE = BITS == 4 && !CENTRED;

    // What a byte's 1 is worth in output g + 8 * `lower`.
    static DEVICE constexpr float unit(int lower) { return LOW_IN_PLACE && lower ? 1.0f : 1.0f / (256 >> BITS); }

    DEVICE Codes(Ptr<const u8> record) {
        UNROLL for (int i = 0; i < BITS; i++) lines[i] = as<const Words4>(record)[i * WARP + lane_id()];
    }

    // Operand `i` is output g + 8 (i % 2), columns 16 (i / 2) + 4t onward.
    DEVICE u32 operand(int i) const {
        if (LOW_IN_PLACE && i % 2) return lines[i / 8].at[i / 2 % 4] & 0x0F0F0F0F;
        u32 word = 0;
        int above = 0;
        UNROLL for (int width = 8; width > 0; width /= 2) {
            if (!(BITS & width)) continue;
            // A plane's bytes hold their fields from the top down.
            int fields = 8 / width, shift = i % fields * width - above;
            u32 plane = lines[above + i / fields / 4].at[i / fields % 4];
            u32 mask = ((0xFF00 >> width & 0xFF) >> above) * 0x01010101u;
            word |= (shift >= 0 ? plane << shift : plane >> -shift) & mask;
            above += width;
        }
        return word;
    }
};

// Byte `i` of a word, times 2^-133: these bits are that float, so no conversion is needed.
DEVICE float tiny_byte(u32 word, int i) { return float_of(pick_bytes(word, 0, 0x4044 + 256 * i)); }
// A half times LIFT, times such a byte, is a normal float that is LIFTED_UNIT times too small.
constexpr float LIFT = 0x1p100f, LIFTED_UNIT = 0x1p33f;

// Each kind of scales is built for one output, from the end of a record. A weight is
// `at(its group) * UNIT * code`, plus its group's minimum if there are `mins`, which come in pairs.

// Eight halves.
struct HalfScales {
    static constexpr int BYTES = 16, GROUP = 32;
    static constexpr bool HAS_MINS = false;
    static constexpr float UNIT = 1.0f;
    Words4 halves;

    DEVICE HalfScales(Ptr<const u8> scales, int output) : halves(as<const Words4>(scales)[output]) {}
    DEVICE float at(int group) const { return half_to_float(halves.at[group / 2] >> 16 * (group % 2)); }
};

// Those, and after all outputs' scales eight halves of minimums for each.
struct HalfScalesAndMins : HalfScales {
    static constexpr int BYTES = 32;
    static constexpr bool HAS_MINS = true;
    Ptr<const u32> pairs;

    DEVICE HalfScalesAndMins(Ptr<const u8> scales, int output)
        : HalfScales(scales, output), pairs(as<const u32>(scales + (TILE_OUTPUTS + output) * 16)) {}
    DEVICE Floats2 mins(int pair) const { return {half_to_float(pairs[pair]), half_to_float(pairs[pair] >> 16)}; }
};

// Two halves, which scale 6-bit scales and minimums; eight bytes, each a scale below the top two
// bits of a minimum; and the minimums' low nibbles.
struct SixBitScalesAndMins {
    static constexpr int BYTES = 16, GROUP = 32;
    static constexpr bool HAS_MINS = true;
    static constexpr float UNIT = LIFTED_UNIT;
    Words4 words;

    DEVICE SixBitScalesAndMins(Ptr<const u8> scales, int output) : words(as<const Words4>(scales)[output]) {}
    DEVICE float at(int group) const {
        return half_to_float(words.at[0]) * LIFT * tiny_byte(words.at[1 + group / 4] & 0x3F3F3F3F, group % 4);
    }
    DEVICE Floats2 mins(int pair) const {
        u32 high = pick_bytes(words.at[1], words.at[2], 0x10 + 0x22 * pair), low = words.at[3] >> 8 * pair;
        float scale = -half_to_float(words.at[0] >> 16);
        return {scale * (float)((high >> 2 & 0x30) | (low & 15)), scale * (float)((high >> 10 & 0x30) | (low >> 4 & 15))};
    }
};

// Sixteen signed bytes, plus 128, and after all outputs' bytes a half for each that scales them.
struct ByteScales {
    static constexpr int BYTES = 18, GROUP = 16;
    static constexpr bool HAS_MINS = false;
    static constexpr float UNIT = LIFTED_UNIT;
    Words4 bytes;
    float scale;

    DEVICE ByteScales(Ptr<const u8> scales, int output)
        : bytes(as<const Words4>(scales)[output]),
          scale(half_to_float(as<const u16>(scales + TILE_OUTPUTS * 16)[output])) {}
    DEVICE float at(int group) const {
        return fmaf(scale * LIFT, tiny_byte(bytes.at[group / 4], group % 4), scale * (-128 / LIFTED_UNIT));
    }
};

template <int CODE_BITS, class Kind> struct Quantized {
    static constexpr bool IS_FLOAT = false, CENTRED = !Kind::HAS_MINS;
    static constexpr int BITS = CODE_BITS, STEP = ROUNDED_STEP, INPUT_BYTES = ROUNDED_BYTES;
    static constexpr int SCALES = BITS * LINE_BYTES, RECORD = SCALES + TILE_OUTPUTS * Kind::BYTES;
    typedef Codes<BITS, CENTRED> LaneCodes;
    typedef Kind Scales;

    // What the product of `Scales::at` and an operand's byte is worth in output g + 8 * `lower`.
    static DEVICE constexpr float unit(int lower) { return Kind::UNIT * LaneCodes::unit(lower); }
};

// For each 16 columns, a lane has four values of output g and then four of output g + 8.
template <int BYTES, bool IS_BFLOAT> struct Unquantized {
    static constexpr bool IS_FLOAT = true, FITS_TF32 = BYTES == 2;
    static constexpr int BITS = 8 * BYTES, STEP = FLOAT_STEP, INPUT_BYTES = FLOAT_BYTES;
    static constexpr int RECORD = TILE_OUTPUTS * STEP * BYTES;

    static DEVICE Floats4 values(Ptr<const u8> record, int sixteen, int lower) {
        if (BYTES == 4) return as<const Floats4>(record)[(2 * sixteen + lower) * WARP + lane_id()];
        Words4 words = as<const Words4>(record)[sixteen * WARP + lane_id()];
        Floats4 quad;
        UNROLL for (int i = 0; i < 4; i++) {
            u32 bits = words.at[2 * lower + i / 2] >> 16 * (i % 2);
            quad.at[i] = IS_BFLOAT ? float_of(bits << 16) : half_to_float(bits);
        }
        return quad;
    }
};

// `cargo xtask ptx` builds a module for each line.
#define EACH_FORMAT(X)                         \
    X(F32, Unquantized<4, false>)              \
    X(F16, Unquantized<2, false>)              \
    X(BF16, Unquantized<2, true>)              \
    X(Q8_0, Quantized<8, HalfScales>)          \
    X(Q4_0, Quantized<4, HalfScales>)          \
    X(Q4_1, Quantized<4, HalfScalesAndMins>)   \
    X(Q5_0, Quantized<5, HalfScales>)          \
    X(Q5_1, Quantized<5, HalfScalesAndMins>)   \
    X(Q4_K, Quantized<4, SixBitScalesAndMins>) \
    X(Q5_K, Quantized<5, SixBitScalesAndMins>) \
    X(Q6_K, Quantized<6, ByteScales>)

#define DEFINE_FORMAT(name, ...) typedef __VA_ARGS__ name;
EACH_FORMAT(DEFINE_FORMAT)
