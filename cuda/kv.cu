// Everything that writes the KV cache: head norms and RoPE on the way in, and moves at a commit.
#include "kv.cuh"

// The grid is (rows).
KERNEL(rope_angles, AnglesArgs, MOST_HEAD_DIM / 2, 1) {
    begin_kernel();
    const int row = blockIdx.x, pair = threadIdx.x;
    if (pair >= a.pairs) return;
    const double frequency = (double)a.frequencies[pair] + (double)a.frequencies[a.pairs + pair];
    const int dealt = pair % 3, axis = pair / 3 < (dealt == 1 ? a.image_pairs[0] : a.image_pairs[1]) ? dealt : 0;
    const double half_turns = a.rows[row].coordinates[axis] * frequency * 0.318309886183790672;
    double sine, cosine;
    sincospi(half_turns, &sine, &cosine);
    a.out[(u64)row * 2 * a.pairs + pair] = a.gain * (float)cosine;
    a.out[((u64)row * 2 + 1) * a.pairs + pair] = a.gain * (float)sine;
}

// Rounds 32 channels of a head, one from each lane, into a slot of a plane.
DEVICE void store_channels(const KvLayer& kv, Ptr<u8> plane, int slot, int channel, float value) {
    Ptr<u8> row = plane + slot * kv.row_bytes;
    const bool exists = channel < kv.head_dim;
    if (kv.format == KV_F32) {
        if (exists) as<float>(row)[channel] = value;
        return;
    }
    // Written so that a NaN stays one. The limit leaves room for rounding a scale up.
    const float limit = kv.format == KV_F16 ? LARGEST_HALF : 0.99f * LARGEST_HALF;
    value = value > limit ? limit : value < -limit ? -limit : value;
    if (kv.format == KV_F16) {
        if (exists) as<u16>(row)[channel] = (u16)pack_halves(value, 0.0f);
        return;
    }
    const u32 magnitude = bits_of(value) & 0x7FFFFFFF, largest = reduce_lanes(magnitude, Largest());
    float scale = float_of(largest) / 127.0f;
    if (kv.format == KV_Q8_0) {
        if (exists) row[channel] = (u8)((int)roundf(value * (scale > 1e-37f ? 1.0f / scale : 0.0f)) + 128);
    } else {
        // The first of the largest values, with its sign, becomes -8. Neighbours share a byte.
        const u32 holders = vote(magnitude == largest);
        scale = float_of(shuffle(bits_of(value), 31 - leading_zeros(holders & -holders))) / -8.0f;
        const int code = (int)fminf((value + 8.0f * scale) * (fabsf(scale) > 1e-37f ? 1.0f / scale : 0.0f) + 0.5f, 15.0f);
        const int next = shuffle_xor(code, 1);
        if (exists && channel % 2 == 0) row[channel / 2] = (u8)(code | next << 4);
    }
    if (channel % 32 == 0) as<u16>(plane + scales_offset(kv, slot))[channel / 32] = (u16)pack_halves(scale, 0.0f);
}

// Normalises and turns queries and keys in place, and stores keys and values. The grid is
// (rows, heads of all three), and a block is one warp.
KERNEL(rope_and_store, HeadsArgs, WARP, 1) {
    let_next_kernel_start();
    const int row = blockIdx.x, d = a.kv.head_dim;
    int head = blockIdx.y, kind = 0;
    HeadsPart part = a.parts[0];
    UNROLL for (int next = 1; next < 3; next++) {
        if (kind == next - 1 && head >= part.heads) {
            head -= part.heads;
            part = a.parts[next];
            kind = next;
        }
    }
    const bool stores = kind > 0 && a.rows;
    const int pairs = kind == 2 ? 0 : a.pairs;
    RowInfo info = {};
    if (stores) info = a.rows[row];
    wait_for_earlier_kernels();
    Ptr<float> x = part.x + ((u64)row * part.heads + head) * d;
    Ptr<const float> angles = a.angles + (u64)row * 2 * pairs;

    constexpr int EACH = MOST_HEAD_DIM / WARP;
    float own[EACH], partner[EACH], gain[EACH], partner_gain[EACH], cosine[EACH], sine[EACH];
    UNROLL for (int i = 0; i < EACH; i++) {
        const int channel = i * WARP + lane_id();
        const bool turns = channel < 2 * pairs, first = channel < pairs;
        const int other = first ? channel + pairs : channel - pairs, pair = first ? channel : other;
        own[i] = channel < d ? x[channel] : 0.0f;
        gain[i] = channel < d && part.gain ? part.gain[channel] : 1.0f;
        partner[i] = turns ? x[other] : 0.0f;
        partner_gain[i] = turns && part.gain ? part.gain[other] : 1.0f;
        cosine[i] = turns ? angles[pair] : 1.0f;
        sine[i] = turns ? angles[pairs + pair] : 0.0f;
    }
    float squares = 0.0f;
    UNROLL for (int i = 0; i < EACH; i++) squares = fmaf(own[i], own[i], squares);
    squares = reduce_lanes(squares, Sum());
    const float scale = part.gain ? 1.0f / sqrtf(squares / (float)d + part.epsilon) : 1.0f;
    // Each lane has read its partners before any is overwritten.
    sync_warp();

    UNROLL for (int i = 0; i < EACH; i++) {
        if (i * WARP >= d) break;
        const int channel = i * WARP + lane_id();
        float across = partner[i] * scale * partner_gain[i] * sine[i];
        float value = own[i] * scale * gain[i] * cosine[i] + (channel < pairs ? -across : across);
        if (channel < d && (pairs > 0 || part.gain)) x[channel] = value;
        if (stores) store_channels(a.kv, info.page + plane_offset(a.kv, head, kind - 1), info.slot, channel, value);
    }
}

// The grid is (planes). A thread has the same bytes of every slot, so moves stay in order.
KERNEL(move_slots, MoveArgs, ROW_THREADS, 1) {
    begin_kernel();
    const u64 plane = (u64)blockIdx.x * plane_bytes(a.kv);
    for (Ptr<const SlotMove> moves = a.moves; moves[0].from_page; moves = moves + 1) {
        const SlotMove move = moves[0];
        Ptr<u8> from = move.from_page + plane, to = move.to_page + plane;
        const int at = threadIdx.x;
        if (at < a.kv.row_bytes / 4) {
            as<u32>(to + move.to_slot * a.kv.row_bytes)[at] = as<u32>(from + move.from_slot * a.kv.row_bytes)[at];
        }
        if (at < a.kv.scale_bytes) to[scales_offset(a.kv, move.to_slot) + at] = from[scales_offset(a.kv, move.from_slot) + at];
    }
}
