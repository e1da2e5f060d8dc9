// The emulated card: its memory, its threads and the kernels that it knows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace emulated {

// The tightest limits among the supported cards.
constexpr int SHARED_PER_BLOCK = 99 * 1024, SHARED_WITHOUT_ASKING = 48 * 1024;

// The driver's error codes.
enum Status {
    OK = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_FOUND = 500,
    ILLEGAL_ADDRESS = 700,
    MISALIGNED_ADDRESS = 716,
    LAUNCH_FAILED = 719,
    CAPTURE_UNSUPPORTED = 900,
};

// Keeps a message for the driver to report, and returns `status`.
[[gnu::format(printf, 2, 3)]] Status fail(Status status, const char* format, ...);
const char* last_message();
// Abandons the running kernel. Unlike a card, the emulator stays usable afterwards.
[[noreturn]] void trap(Status status);

// An address is a region's number above an offset, so that any access can be checked at once, a
// freed region is never reused, and no host pointer passes for a device pointer.
constexpr int OFFSET_BITS = 40;
constexpr uint64_t OFFSET_MASK = (uint64_t(1) << OFFSET_BITS) - 1, SHARED_REGION = 1 << 16;

struct Region {
    unsigned char* bytes;
    uint64_t size;
    int card;
    // The last kernels before the running one that read it and that wrote it, numbered from 1.
    uint64_t read_by, written_by;
    // What the running kernel has done with it.
    bool is_read, is_written;
};
// The first is the running block's shared memory.
extern std::vector<Region> regions;

// The host's view of some bytes of a region, or null.
inline unsigned char* find(uint64_t address, uint64_t size) {
    uint64_t index = (address >> OFFSET_BITS) - SHARED_REGION, offset = address & OFFSET_MASK;
    return index < regions.size() && offset + size <= regions[index].size ? regions[index].bytes + offset : nullptr;
}

struct Dim {
    unsigned x, y, z;
};

enum class Wait { NOTHING, EXIT, BARRIER, SYNC, UNIFORM, VOTE, SHUFFLE, MATRICES, TRANSPOSED, MMA_BYTES, MMA_HALVES, MMA_TF32 };

// An asynchronous copy. One with no source writes zeros, and one with no target closes a group.
struct Copy {
    unsigned char* to;
    const unsigned char* from;
    int size;
};

struct Thread {
    Dim index;
    Wait wait;
    bool has_waited_for_earlier_kernels;
    // The operands and results of what it waits for.
    uint32_t in[10], out[4];
    const unsigned char* row;
    std::vector<Copy> copies;
};

extern Thread* current;
extern int running_card;
extern Dim block_index, block_size, grid_size;
// Whether the running kernel let the next one start before it had waited itself.
extern bool has_let_start_early;

// Notes an access to global memory. Before the thread's wait, it must not race with a kernel that
// may still be running.
void touch(Region& region, bool writes);
// Every kernel so far has ended.
void settle();

// Lets the other threads run until what the current one waits for has happened.
void wait_for(Wait what);
// Computes an operation that all 32 lanes have reached.
void complete(Wait what, Thread* lanes);
[[noreturn]] void reject_access(uint64_t address, uint64_t size);

float widen_half(uint32_t half);
uint32_t round_to_half(float value);

struct Kernel {
    const char* name;
    void (*run)(const void* args);
    size_t args_size;
    unsigned most_threads;
    int most_shared = SHARED_WITHOUT_ASKING;

    Kernel(const char* name, void (*run)(const void*), size_t args_size, unsigned most_threads);
};
std::vector<Kernel*>& kernels();

// Runs the blocks one at a time, with blocks, warps and lanes in a seeded random order.
Status run_grid(const Kernel& kernel, Dim grid, Dim block, unsigned shared_bytes, const void* args);

}  // namespace emulated
