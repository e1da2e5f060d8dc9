// The names of device.cuh, on the host.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "machine.h"

#define DEVICE inline
#define UNROLL
#define NO_UNROLL

#define KERNEL(name, Args, threads, blocks)                                                            \
    static void name(const Args a);                                                                    \
    static emulated::Kernel registered_##name(                                                         \
        #name, [](const void* args) { name(*(const Args*)args); }, sizeof(Args), threads);             \
    static void name(const Args a)

#define threadIdx (emulated::current->index)
#define blockIdx emulated::block_index
#define blockDim emulated::block_size
#define gridDim emulated::grid_size

using std::max;
using std::min;

inline u8* in_bounds(u64 address, u64 size, u64 alignment) {
    u8* bytes = emulated::find(address, size);
    if (!bytes || address % alignment != 0) emulated::reject_access(address, size);
    return bytes;
}

inline u8* checked(u64 address, u64 size, u64 alignment, bool writes = false) {
    u8* bytes = in_bounds(address, size, alignment);
    if (const u64 index = (address >> emulated::OFFSET_BITS) - emulated::SHARED_REGION) emulated::touch(emulated::regions[index], writes);
    return bytes;
}

// Any access through a pointer that is not const counts as a write.
template <class T> struct Ptr {
    u64 address;

    T& operator[](long long index) const {
        return *(T*)checked(address + index * sizeof(T), sizeof(T), alignof(T), !std::is_const_v<T>);
    }
    Ptr operator+(long long count) const { return {address + count * sizeof(T)}; }
    explicit operator bool() const { return address != 0; }
    operator Ptr<const T>() const { return {address}; }
};

template <class T, class U> Ptr<T> as(Ptr<U> pointer) { return {pointer.address}; }
inline Ptr<const u8> pointer_to(u64 address) { return {address}; }
inline Ptr<u8> shared_memory() { return {emulated::SHARED_REGION << emulated::OFFSET_BITS}; }

template <class... Words> Words4 collective(emulated::Wait what, Words... words) {
    const u32 operands[] = {(u32)words..., 0};
    std::memcpy(emulated::current->in, operands, sizeof...(words) * 4);
    emulated::wait_for(what);
    Words4 results;
    std::memcpy(results.at, emulated::current->out, 16);
    return results;
}

inline int uniform(int value) { return collective(emulated::Wait::UNIFORM, value).at[0]; }
inline Ptr<u8> uniform_shared(Ptr<u8> pointer) { return shared_memory() + uniform((int)pointer.address); }

inline void let_next_kernel_start() { emulated::has_let_start_early |= !emulated::current->has_waited_for_earlier_kernels; }
inline void wait_for_earlier_kernels() { emulated::current->has_waited_for_earlier_kernels = true; }

inline void sync_block() { collective(emulated::Wait::BARRIER, 0, 0); }
inline void sync_team(int team, int threads) { collective(emulated::Wait::BARRIER, 1 + team, threads); }
inline void sync_warp() { collective(emulated::Wait::SYNC); }
inline u32 vote(bool yes) { return collective(emulated::Wait::VOTE, yes).at[0]; }
inline u32 shuffle(u32 value, int lane) { return collective(emulated::Wait::SHUFFLE, value, lane).at[0]; }
inline u32 shuffle_xor(u32 value, int mask) { return shuffle(value, (threadIdx.x ^ mask) % 32); }
inline u32 fetch_and_increment(Ptr<u32> counter) { return counter[0]++; }
inline u32 arrive(Ptr<u32> counter, u32 parties) {
    const u32 before = counter[0];
    counter[0] = before >= parties - 1 ? 0 : before + 1;
    return before;
}

template <class To, class From> To same_bits(From from) {
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}
inline u32 bits_of(float value) { return same_bits<u32>(value); }
inline float float_of(u32 bits) { return same_bits<float>(bits); }
inline u64 double_bits(double value) { return same_bits<u64>(value); }
inline int round_to_int(float value) { return value == value ? (int)std::lrint(value) : 0; }
inline int leading_zeros(u32 value) { return value ? __builtin_clz(value) : 32; }
inline int count_ones(u32 value) { return __builtin_popcount(value); }

inline u32 pick_bytes(u32 low, u32 high, u32 selector) {
    u32 picked = 0;
    for (int i = 0; i < 4; i++) {
        u32 byte = ((u64)high << 32 | low) >> 8 * (selector >> 4 * i & 7) & 255;
        picked |= (selector >> 4 * i & 8 ? byte / 128 * 255 : byte) << 8 * i;
    }
    return picked;
}

inline float fast_exp2(float x) { return x < -126.0f ? 0.0f : std::exp2(x); }

inline void sincospi(double half_turns, double* sine, double* cosine) {
    *sine = std::sin(M_PI * std::fmod(half_turns, 2.0));
    *cosine = std::cos(M_PI * std::fmod(half_turns, 2.0));
}

inline float half_to_float(u32 half) { return emulated::widen_half(half); }
inline u32 pack_halves(float low, float high) { return emulated::round_to_half(low) | emulated::round_to_half(high) << 16; }
inline u32 subtract_halves(u32 a, u32 b) {
    return pack_halves(half_to_float(a) - half_to_float(b), half_to_float(a >> 16) - half_to_float(b >> 16));
}
inline u32 multiply_halves(u32 a, u32 b) {
    return pack_halves(half_to_float(a) * half_to_float(b), half_to_float(a >> 16) * half_to_float(b >> 16));
}

// The target is spoilt at once and written only at the wait, which are the two extremes on a card.
inline void start_copy(Ptr<u8> to, const u8* from, int size) {
    u8* target = checked(to.address, size, size);
    std::memset(target, 0xFF, size);
    emulated::current->copies.push_back({target, from, size});
}
inline void copy_if(bool wanted, Ptr<u8> to, Ptr<const u8> from) {
    if (wanted) start_copy(to, checked(from.address, 16, 16), 16);
}
template <int BYTES> void copy_or_zero(Ptr<u8> to, Ptr<const u8> from, bool present) {
    const u8* source = checked(from.address, BYTES, BYTES);
    start_copy(to, present ? source : nullptr, BYTES);
}
inline void commit_copies() { emulated::current->copies.push_back({}); }

template <int PENDING> void wait_for_copies() {
    auto& copies = emulated::current->copies;
    auto end = copies.end();
    for (int groups = 0; end != copies.begin(); --end) {
        if (!end[-1].to && groups++ == PENDING) break;
    }
    for (auto copy = copies.begin(); copy != end; ++copy) {
        if (copy->from) std::memcpy(copy->to, copy->from, copy->size);
        else if (copy->to) std::memset(copy->to, 0, copy->size);
    }
    copies.erase(copies.begin(), end);
}

template <bool TRANSPOSED> Words4 load_matrices(Ptr<const u8> row) {
    emulated::current->row = checked(row.address, 16, 16);
    return collective(TRANSPOSED ? emulated::Wait::TRANSPOSED : emulated::Wait::MATRICES);
}

template <int K, bool SIGNED> Words4 mma_bytes(Words4 a, u32 b0, u32 b1, Words2 start) {
    return collective(emulated::Wait::MMA_BYTES, a.at[0], a.at[1], a.at[2], a.at[3], b0, K == 32 ? b1 : 0, start.at[0],
                      start.at[1], SIGNED);
}

inline void mma_floats(emulated::Wait what, Floats4& sums, Words4 a, u32 b0, u32 b1) {
    const Words4 c = same_bits<Words4>(sums);
    sums = same_bits<Floats4>(collective(what, a.at[0], a.at[1], a.at[2], a.at[3], b0, b1, c.at[0], c.at[1], c.at[2], c.at[3]));
}
inline void mma_halves(Floats4& sums, Words4 a, u32 b0, u32 b1) { mma_floats(emulated::Wait::MMA_HALVES, sums, a, b0, b1); }
inline void mma_tf32(Floats4& sums, Words4 a, u32 b0, u32 b1) { mma_floats(emulated::Wait::MMA_TF32, sums, a, b0, b1); }
