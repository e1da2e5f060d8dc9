// Everything that a kernel may ask of the card: all inline PTX is here, and no toolkit header is
// included. emulation/device.h gives the same names a meaning on the host.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

struct alignas(8) Words2 { u32 at[2]; };
struct alignas(16) Words4 { u32 at[4]; };
struct alignas(8) Floats2 { float at[2]; };
struct alignas(16) Floats4 { float at[4]; };

#ifdef EMULATED
#include "emulation/device.h"
#else

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

// A kernel takes one struct of args.h, as `a`. It must fit `blocks` blocks of `threads` on an SM.
#define KERNEL(name, Args, threads, blocks) \
    extern "C" __global__ void __launch_bounds__(threads, blocks) name(const Args a)

// A pointer to global or shared memory. The emulator checks every access through one.
template <class T> using Ptr = T*;
template <class T, class U> DEVICE Ptr<T> as(Ptr<U> pointer) { return (T*)pointer; }
DEVICE Ptr<const u8> pointer_to(u64 address) { return (const u8*)address; }

DEVICE Ptr<u8> shared_memory() {
    extern __shared__ Words4 dynamic_shared[];
    return (u8*)dynamic_shared;
}

// Values that the whole warp has in common. The compiler then knows that branches on them do not
// diverge, and keeps them instead of working them out again in a loop.
DEVICE int uniform(int value) { return __shfl_sync(~0u, value, 0); }
DEVICE Ptr<u8> uniform_shared(Ptr<u8> pointer) {
    return (u8*)__cvta_shared_to_generic((u32)uniform((int)__cvta_generic_to_shared(pointer)));
}

// From Hopper on, a kernel starts while those before it still run; the loader removes the marks for
// such a card. Until a thread has waited it may read only weights and the pass's tables.
DEVICE void let_next_kernel_start() { asm volatile("//sm_90 griddepcontrol.launch_dependents;"); }
DEVICE void wait_for_earlier_kernels() { asm volatile("//sm_90 griddepcontrol.wait;" ::: "memory"); }

DEVICE void sync_block() { __syncthreads(); }
DEVICE void sync_warp() { __syncwarp(); }

// A barrier for one of up to four teams of warps. Each has its own instruction, since a barrier
// number in a register would reserve all 16 and keep other blocks off the SM.
DEVICE void sync_team(int team, int threads) {
    asm volatile("{ .reg .pred p;\n"
                 "setp.eq.s32 p, %0, 0; @p bar.sync 1, %1;\n"
                 "setp.eq.s32 p, %0, 1; @p bar.sync 2, %1;\n"
                 "setp.eq.s32 p, %0, 2; @p bar.sync 3, %1;\n"
                 "setp.eq.s32 p, %0, 3; @p bar.sync 4, %1; }" :: "r"(team), "r"(threads) : "memory");
}

DEVICE u32 vote(bool yes) { return __ballot_sync(~0u, yes); }
DEVICE u32 shuffle_xor(u32 value, int mask) { return __shfl_xor_sync(~0u, value, mask); }
DEVICE u32 shuffle(u32 value, int lane) { return __shfl_sync(~0u, value, lane); }
DEVICE u32 fetch_and_increment(Ptr<u32> counter) { return atomicAdd(counter, 1); }

// Counts one of `parties` in, and returns how many came before. The last leaves the counter at 0, and
// sees what the others wrote before they came.
DEVICE u32 arrive(Ptr<u32> counter, u32 parties) {
    u32 before;
    asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(parties - 1) : "memory");
    return before;
}

DEVICE u32 bits_of(float value) { return __float_as_uint(value); }
DEVICE float float_of(u32 bits) { return __uint_as_float(bits); }
DEVICE u64 double_bits(double value) { return __double_as_longlong(value); }
DEVICE int round_to_int(float value) { return __float2int_rn(value); }
DEVICE int leading_zeros(u32 value) { return __clz(value); }
DEVICE int count_ones(u32 value) { return __popc(value); }

// Each of the low four nibbles of `selector` picks a byte of `low` and `high` with three bits. If
// its top bit is set, it gives eight copies of that byte's top bit instead.
DEVICE u32 pick_bytes(u32 low, u32 high, u32 selector) {
    u32 picked;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(selector));
    return picked;
}

DEVICE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// The half in the low 16 bits.
DEVICE float half_to_float(u32 half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((u16)half));
    return value;
}

DEVICE u32 pack_halves(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE u32 subtract_halves(u32 a, u32 b) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

DEVICE u32 multiply_halves(u32 a, u32 b) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

DEVICE u32 shared_address(Ptr<const u8> pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// Starts to copy 16 bytes to shared memory, if `wanted`. There is no evict-first hint for weights,
// because ptxas 13.0 turns some copies that have one into illegal instructions on Hopper.
DEVICE void copy_if(bool wanted, Ptr<u8> to, Ptr<const u8> from) {
    asm volatile("{ .reg .pred p; setp.ne.s32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }"
                 :: "r"(shared_address(to)), "l"(from), "r"((int)wanted) : "memory");
}

// Starts to copy 4, 8 or 16 bytes to shared memory, or zeros if `from` is not `present`.
template <int BYTES> DEVICE void copy_or_zero(Ptr<u8> to, Ptr<const u8> from, bool present) {
    if constexpr (BYTES == 16) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                     :: "r"(shared_address(to)), "l"(from), "r"(present ? 16 : 0) : "memory");
    } else {
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                     :: "r"(shared_address(to)), "l"(from), "n"(BYTES), "r"(present ? BYTES : 0) : "memory");
    }
}

// Closes a group of this thread's copies.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the newest `PENDING` groups of this thread's copies.
template <int PENDING> DEVICE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
}

// Loads four 8 x 8 matrices of halves. Lane l points at row l % 8 of matrix l / 8, and receives
// columns 2 (l % 4) and the next of row l / 4 of each, or of each one's transpose.
template <bool TRANSPOSED> DEVICE Words4 load_matrices(Ptr<const u8> row) {
    Words4 m;
    if constexpr (TRANSPOSED) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(m.at[0]), "=r"(m.at[1]), "=r"(m.at[2]), "=r"(m.at[3])
                     : "r"(shared_address(row)) : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(m.at[0]), "=r"(m.at[1]), "=r"(m.at[2]), "=r"(m.at[3])
                     : "r"(shared_address(row)) : "memory");
    }
    return m;
}

// The tensor cores compute [16 x K] a times [K x 8] b. With g = lane / 4 and t = lane % 4:
// - a's words are rows g, g + 8, g, g + 8, and b's are column g;
// - a word is the t-th along K, in the first half of K for a[0], a[1] and b0, else in the second;
// - the results are columns 2t and 2t + 1 of row g, and then of row g + 8.

#define MMA_BYTES(shape, type, a_list, b_list)                                                   \
    asm("mma.sync.aligned." shape ".row.col.s32." type ".s8.s32 {%0,%1,%2,%3}, " a_list ", " b_list \
        ", {%10,%10,%11,%11};"                                                                   \
        : "=r"(d.at[0]), "=r"(d.at[1]), "=r"(d.at[2]), "=r"(d.at[3])                             \
        : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1),            \
          "r"(start.at[0]), "r"(start.at[1]))

// Bytes, of which b's are signed, added to a start for each of the two rows. K is 32, or 16 with
// only the first half's words.
template <int K, bool SIGNED> DEVICE Words4 mma_bytes(Words4 a, u32 b0, u32 b1, Words2 start) {
    Words4 d;
    if constexpr (K == 32 && SIGNED) MMA_BYTES("m16n8k32", "s8", "{%4,%5,%6,%7}", "{%8,%9}");
    if constexpr (K == 32 && !SIGNED) MMA_BYTES("m16n8k32", "u8", "{%4,%5,%6,%7}", "{%8,%9}");
    if constexpr (K == 16 && SIGNED) MMA_BYTES("m16n8k16", "s8", "{%4,%5}", "{%8}");
    if constexpr (K == 16 && !SIGNED) MMA_BYTES("m16n8k16", "u8", "{%4,%5}", "{%8}");
    return d;
}

#define MMA_FLOATS(shape, type)                                                                  \
    asm("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 {%0,%1,%2,%3}, "           \
        "{%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                                                 \
        : "+f"(sums.at[0]), "+f"(sums.at[1]), "+f"(sums.at[2]), "+f"(sums.at[3])                 \
        : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1))

// Pairs of halves; K is 16.
DEVICE void mma_halves(Floats4& sums, Words4 a, u32 b0, u32 b1) { MMA_FLOATS("m16n8k16", "f16"); }

// Floats, of which the low 13 bits are ignored; K is 8.
DEVICE void mma_tf32(Floats4& sums, Words4 a, u32 b0, u32 b1) { MMA_FLOATS("m16n8k8", "tf32"); }

#endif
