// A kernel with one planted fault of each kind, to show that the emulator catches them. Without a
// fault, its 64 threads reverse 64 words by way of shared memory.
#include "../common.cuh"

// In the order of the test in crates/cuda/src/emulator.rs.
enum Fault { NONE, GLOBAL_OVERRUN, SHARED_OVERRUN, MISALIGNED, DIVERGENT, DEADLOCK, EARLY_READ, NO_BARRIER, NO_WARP_SYNC, LAX_WAIT };

KERNEL(reverse_with_fault, CopyArgs, 64, 1) {
    const int fault = a.bytes, thread = threadIdx.x;
    if (fault != EARLY_READ) begin_kernel();
    Ptr<u32> words = as<u32>(shared_memory());
    const int skew = fault == MISALIGNED ? 2 : fault == GLOBAL_OVERRUN ? 4 : 0;
    copy_or_zero<4>(as<u8>(words + thread), a.from + (4 * thread + skew), true);
    commit_copies();
    if (fault == LAX_WAIT) wait_for_copies<1>();
    else wait_for_copies<0>();

    if (fault != NO_WARP_SYNC) sync_warp();
    words[64 + thread] = words[thread ^ 31];
    if (fault == DIVERGENT && thread % 2) shuffle(0u, 0);
    if (fault == DEADLOCK && thread < WARP) sync_team(0, 64);
    if (fault != NO_BARRIER) sync_block();
    as<u32>(a.to)[thread] = words[64 + (thread ^ 32) + (fault == SHARED_OVERRUN)];
}
