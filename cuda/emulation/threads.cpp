// Runs a block's threads as fibers. A warp runs as far as it can before the next is chosen, and a
// lane as far as it can within its warp, so a missing barrier of either kind gives wrong results.
#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>
#include <string>

#include "fiber.h"
#include "machine.h"

namespace emulated {

std::vector<Region> regions(1);
Thread* current;
Dim block_index, block_size, grid_size;
bool has_let_start_early;

namespace {

// Not a power of two, so that the tops of the stacks spread over the cache.
constexpr size_t STACK_BYTES = 64 * 1024 + 704;
constexpr int MOST_THREADS = 1024, BARRIERS = 5;

alignas(16) unsigned char stacks[MOST_THREADS][STACK_BYTES], shared[SHARED_PER_BLOCK];
Thread threads[MOST_THREADS];
Fiber fibers[MOST_THREADS], scheduler;
const Kernel* running;
const void* running_args;
Status trapped;
std::minstd_rand randomness;
// The number of the running kernel, and of the first that may not have ended.
uint64_t kernel_number, first_unsettled = 1;
std::vector<Region*> touched;
thread_local char message[512];

void thread_entry() {
    running->run(running_args);
    // Otherwise a kernel that follows could finish before one that came earlier.
    if (!current->has_waited_for_earlier_kernels) trap(fail(LAUNCH_FAILED, "a thread never waited for earlier kernels"));
    wait_for(Wait::EXIT);
}

// Runs a warp until its live lanes stand at a barrier, and returns one of them, or null.
Thread* run_warp(Thread* lanes) {
    for (;;) {
        const int order = randomness() % 32;
        Thread* waiting = nullptr;
        for (int i = 0; i < 32; i++) {
            current = &lanes[i ^ order];
            if (current->wait != Wait::EXIT) scheduler.switch_to(fibers[current - threads]);
            if (trapped) return nullptr;
            if (current->wait != Wait::EXIT) waiting = current;
        }
        if (!waiting) return nullptr;
        const Wait what = waiting->wait;
        auto agrees = [&](const Thread& lane) {
            if (what == Wait::BARRIER && lane.wait == Wait::EXIT) return true;
            return lane.wait == what && ((what != Wait::UNIFORM && what != Wait::BARRIER) || lane.in[0] == waiting->in[0]);
        };
        if (!std::all_of(lanes, lanes + 32, agrees)) {
            trapped = fail(LAUNCH_FAILED, "the lanes of a warp diverged at an operation that needs them all");
            return nullptr;
        }
        if (what == Wait::BARRIER) return waiting;
        complete(what, lanes);
    }
}

void run_block() {
    const unsigned size = block_size.x * block_size.y * block_size.z;
    std::memset(shared, 0xFF, regions[0].size);
    for (unsigned i = 0; i < size; i++) {
        threads[i].index = {i % block_size.x, i / block_size.x % block_size.y, i / block_size.x / block_size.y};
        threads[i].wait = Wait::NOTHING;
        threads[i].has_waited_for_earlier_kernels = false;
        threads[i].copies.clear();
        fibers[i].start(stacks[i], STACK_BYTES, thread_entry);
    }
    std::vector<unsigned> ready(size / 32), parked[BARRIERS];
    std::iota(ready.begin(), ready.end(), 0);
    auto release = [&](std::vector<unsigned>& warps) {
        ready.insert(ready.end(), warps.begin(), warps.end());
        warps.clear();
    };
    size_t live = ready.size();
    while (!ready.empty() && !trapped) {
        std::swap(ready[randomness() % ready.size()], ready.back());
        const unsigned warp = ready.back();
        ready.pop_back();
        if (const Thread* lane = run_warp(threads + 32 * warp)) {
            auto& warps = parked[lane->in[0] % BARRIERS];
            warps.push_back(warp);
            if (32 * warps.size() == lane->in[1]) release(warps);
        } else {
            live--;
        }
        if (parked[0].size() == live) release(parked[0]);
    }
    if (live > 0 && !trapped) trapped = fail(LAUNCH_FAILED, "warps wait at a barrier that the rest never reach");
}

}  // namespace

Status fail(Status status, const char* format, ...) {
    va_list values;
    va_start(values, format);
    std::vsnprintf(message, sizeof message, format, values);
    va_end(values);
    return status;
}

const char* last_message() { return message; }

void wait_for(Wait what) {
    current->wait = what;
    fibers[current - threads].switch_to(scheduler);
}

void trap(Status status) {
    trapped = status;
    for (;;) wait_for(Wait::EXIT);
}

int running_card;

void touch(Region& region, bool writes) {
    if (region.card != running_card) trap(fail(ILLEGAL_ADDRESS, "the memory belongs to another card"));
    const bool races = region.written_by >= first_unsettled || (writes && region.read_by >= first_unsettled);
    if (races && !current->has_waited_for_earlier_kernels) {
        trap(fail(LAUNCH_FAILED, "memory that an earlier kernel uses was touched before waiting for earlier kernels"));
    }
    if (!region.is_read && !region.is_written) touched.push_back(&region);
    (writes ? region.is_written : region.is_read) = true;
}

void settle() { first_unsettled = kernel_number + 1; }

void reject_access(uint64_t address, uint64_t size) {
    const unsigned long long offset = address & OFFSET_MASK, region = (address >> OFFSET_BITS) - SHARED_REGION;
    const char* space = region == 0 ? "shared" : "global";
    if (region >= regions.size()) trap(fail(ILLEGAL_ADDRESS, "%#llx is not a device address", (unsigned long long)address));
    if (!find(address, size)) {
        trap(fail(ILLEGAL_ADDRESS, "out of bounds: %d bytes at offset %llu of %llu bytes of %s memory", (int)size, offset,
                  (unsigned long long)regions[region].size, space));
    }
    trap(fail(MISALIGNED_ADDRESS, "misaligned: %d bytes at offset %llu of %s memory", (int)size, offset, space));
}

std::vector<Kernel*>& kernels() {
    static std::vector<Kernel*> all;
    return all;
}

Kernel::Kernel(const char* name, void (*run)(const void*), size_t args_size, unsigned most_threads)
    : name(name), run(run), args_size(args_size), most_threads(most_threads) {
    kernels().push_back(this);
}

Status run_grid(const Kernel& kernel, Dim grid, Dim block, unsigned shared_bytes, const void* args) {
    running = &kernel;
    running_args = args;
    grid_size = grid;
    block_size = block;
    regions[0] = {shared, shared_bytes};
    trapped = OK;
    std::vector<unsigned> order(grid.x * grid.y * grid.z);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), randomness);
    kernel_number++;
    has_let_start_early = false;
    for (auto i = order.begin(); i != order.end() && !trapped; ++i) {
        block_index = {*i % grid.x, *i / grid.x % grid.y, *i / grid.x / grid.y};
        run_block();
    }
    for (Region* region : touched) {
        if (region->is_read) region->read_by = kernel_number;
        if (region->is_written) region->written_by = kernel_number;
        region->is_read = region->is_written = false;
    }
    touched.clear();
    if (!has_let_start_early) first_unsettled = kernel_number;
    if (!trapped) return OK;
    const Dim &b = block_index, &t = current->index;
    return fail(trapped, "%s, block (%u, %u, %u), thread (%u, %u, %u): %s", kernel.name, b.x, b.y, b.z, t.x, t.y, t.z,
                std::string(message).c_str());
}

}  // namespace emulated
