// A stand-in for libcuda.so, with the calls that crates/cuda makes. Work runs as it is submitted.
//
// It poses as two 24 GiB Blackwell cards. To see how the engine meets others, set
// BLOCKDRAFT_EMULATED_MEMORY and BLOCKDRAFT_EMULATED_SECOND_MEMORY (bytes), BLOCKDRAFT_EMULATED_DRIVER
// (such as 11080 for CUDA 11.8) or BLOCKDRAFT_EMULATED_CAPABILITY (such as 75).
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <string>

#include "machine.h"

using namespace emulated;

namespace {

constexpr int CARDS = 2;
// That of the context which the calling thread has made current.
thread_local int own_card;

struct Graph : std::vector<std::function<Status()>> {
    int card = own_card;
};
typedef std::chrono::steady_clock::time_point Event;

struct Stream {
    Graph* capture = nullptr;
    int card = own_card;
};

struct LaunchConfig {
    Dim grid, block;
    unsigned shared_bytes;
    Stream* stream;
    // The only attribute is the one that lets a kernel overlap those before it.
    const void* attributes;
    unsigned attribute_count;
};

// One kernel runs at a time, whichever host thread calls.
std::recursive_mutex machine;
#define LOCKED std::lock_guard<std::recursive_mutex> lock(machine)

// A card's context is the address of its count.
uint64_t used_bytes[CARDS];
// The start and end of each range of host memory that has been registered.
std::map<unsigned char*, unsigned char*> pinned;

uint64_t setting(const char* name, uint64_t otherwise) {
    const char* text = std::getenv(name);
    return text ? std::strtoull(text, nullptr, 10) : otherwise;
}

uint64_t total_bytes() { return setting(own_card ? "BLOCKDRAFT_EMULATED_SECOND_MEMORY" : "BLOCKDRAFT_EMULATED_MEMORY", uint64_t(24) << 30); }

int driver_version() { return setting("BLOCKDRAFT_EMULATED_DRIVER", 12080); }

// Before CUDA 12.4, each launch of a built graph takes this much of the card.
uint64_t bytes_of(const Graph& graph) { return driver_version() < 12040 ? graph.size() << 16 : 0; }

// Fresh memory is all NaN, so that reading what nothing wrote shows in the results.
Status allocate(uint64_t* address, uint64_t size) {
    if (size == 0) return fail(INVALID_VALUE, "an allocation of no bytes");
    auto bytes = (unsigned char*)std::malloc(size);
    if (!bytes) return fail(OUT_OF_MEMORY, "out of memory");
    std::memset(bytes, 0xFF, size);
    *address = (SHARED_REGION + regions.size()) << OFFSET_BITS;
    regions.push_back({bytes, size, own_card});
    return OK;
}

Region* region_at(uint64_t address) {
    return find(address, 1) && !(address & OFFSET_MASK) ? &regions[(address >> OFFSET_BITS) - SHARED_REGION] : nullptr;
}

uint64_t address_of(const void* host) {
    for (size_t index = regions.size() - 1; index > 0; index--) {
        if (regions[index].bytes == host) return (SHARED_REGION + index) << OFFSET_BITS;
    }
    return 0;
}

Status release(Region* region) {
    if (!region) return fail(INVALID_VALUE, "freeing what was not allocated");
    std::free(region->bytes);
    *region = {};
    return OK;
}

Status submit(Stream* stream, std::function<Status()> work) {
    LOCKED;
    if (stream->card != own_card) return fail(INVALID_VALUE, "the stream belongs to another card than the current one");
    running_card = own_card;
    if (!stream->capture) return work();
    stream->capture->push_back(work);
    return OK;
}

Status not_capturing(Stream* stream) { return stream->capture ? fail(CAPTURE_UNSUPPORTED, "not allowed in a capture") : OK; }

Status copy(void* to, const void* from, size_t size, Stream* stream) {
    if (!to || !from) return fail(INVALID_VALUE, "a copy of %zu bytes is out of bounds", size);
    std::memcpy(to, from, size);
    return not_capturing(stream);
}

Status check_limits(const Kernel& kernel, const LaunchConfig& launch) {
    const Dim &grid = launch.grid, &block = launch.block;
    const uint64_t threads = uint64_t(block.x) * block.y * block.z;
    if (!grid.x || !grid.y || !grid.z || grid.x > 0x7FFFFFFF || grid.y > 65535 || grid.z > 65535) {
        return fail(INVALID_VALUE, "%s cannot have a grid of (%u, %u, %u)", kernel.name, grid.x, grid.y, grid.z);
    }
    if (!threads || threads > kernel.most_threads || block.x % 32 != 0) {
        return fail(INVALID_VALUE, "%s takes whole warps of at most %u threads, not (%u, %u, %u)", kernel.name,
                    kernel.most_threads, block.x, block.y, block.z);
    }
    if (launch.shared_bytes > (unsigned)kernel.most_shared) {
        return fail(INVALID_VALUE, "%s may have %d bytes of shared memory, not %u", kernel.name, kernel.most_shared, launch.shared_bytes);
    }
    return OK;
}

}  // namespace

#define API extern "C" __attribute__((visibility("default"))) Status

API cuInit(unsigned) { return OK; }
API cuDriverGetVersion(int* version) { return *version = driver_version(), OK; }
API cuGetErrorString(Status, const char** text) { return *text = last_message(), OK; }
API cuDeviceGetCount(int* count) { return *count = CARDS, OK; }
API cuDeviceGet(int* device, int number) { return *device = number, OK; }
API cuDeviceGetName(char* name, int size, int) { return std::snprintf(name, size, "emulated card"), OK; }
API cuDevicePrimaryCtxRetain(uint64_t** context, int device) { return *context = used_bytes + device, OK; }
API cuDevicePrimaryCtxRelease_v2(int) { return OK; }
API cuCtxSetCurrent(uint64_t* context) { return own_card = context - used_bytes, OK; }

API cuDeviceGetAttribute(int* value, int attribute, int) {
    const int capability = setting("BLOCKDRAFT_EMULATED_CAPABILITY", 120);
    switch (attribute) {
    case 16: return *value = 70, OK;
    case 75: return *value = capability / 10, OK;
    case 76: return *value = capability % 10, OK;
    case 97: return *value = SHARED_PER_BLOCK, OK;
    default: return fail(INVALID_VALUE, "attribute %d is not emulated", attribute);
    }
}

API cuMemGetInfo_v2(size_t* free, size_t* total) {
    LOCKED;
    *total = total_bytes();
    *free = *total - used_bytes[own_card];
    return OK;
}

API cuMemAlloc_v2(uint64_t* address, size_t size) {
    LOCKED;
    if (size > total_bytes() - used_bytes[own_card]) return fail(OUT_OF_MEMORY, "out of memory");
    const Status status = allocate(address, size);
    if (!status) used_bytes[own_card] += size;
    return status;
}

API cuMemFree_v2(uint64_t address) {
    LOCKED;
    if (region_at(address)) used_bytes[region_at(address)->card] -= region_at(address)->size;
    return release(region_at(address));
}

API cuMemHostAlloc(void** host, size_t size, unsigned) {
    LOCKED;
    uint64_t address = 0;
    const Status status = allocate(&address, size);
    *host = find(address, size);
    return status;
}

API cuMemHostGetDevicePointer_v2(uint64_t* address, void* host, unsigned) {
    LOCKED;
    return (*address = address_of(host)) ? OK : fail(INVALID_VALUE, "the host memory is not mapped");
}

API cuMemFreeHost(void* host) {
    LOCKED;
    return release(region_at(address_of(host)));
}

API cuMemcpyHtoDAsync_v2(uint64_t to, const void* from, size_t size, Stream* stream) {
    LOCKED;
    return copy(find(to, size), from, size, stream);
}

// CUDA_MEMCPY2D.
struct PitchedCopy {
    struct End {
        size_t x, y;
        int kind;
        const unsigned char* host;
        uint64_t device;
        void* array;
        size_t pitch;
    } from, to;
    size_t width, height;
};

API cuMemcpy2DAsync_v2(const PitchedCopy* c, Stream* stream) {
    LOCKED;
    if (c->from.kind != 1 || c->to.kind != 2) return fail(INVALID_VALUE, "only copies from the host to a card are emulated");
    if (c->width > c->from.pitch || c->width > c->to.pitch) return fail(INVALID_VALUE, "a row is wider than its pitch");
    for (size_t row = 0; row < c->height; row++) {
        const Status status = copy(find(c->to.device + row * c->to.pitch, c->width), c->from.host + row * c->from.pitch, c->width, stream);
        if (status) return status;
    }
    return OK;
}

API cuMemHostRegister_v2(unsigned char* host, size_t size, unsigned) {
    LOCKED;
    const auto after = pinned.lower_bound(host + size);
    if (after != pinned.begin() && std::prev(after)->second > host) return fail(INVALID_VALUE, "the memory is pinned already");
    return pinned[host] = host + size, OK;
}

API cuMemHostUnregister(unsigned char* host) {
    LOCKED;
    return pinned.erase(host) ? OK : fail(INVALID_VALUE, "the memory is not pinned");
}

API cuMemcpyDtoHAsync_v2(void* to, uint64_t from, size_t size, Stream* stream) {
    LOCKED;
    return copy(to, find(from, size), size, stream);
}

API cuStreamCreate(Stream** stream, unsigned) { return *stream = new Stream, OK; }
API cuStreamDestroy_v2(Stream* stream) { return delete stream, OK; }

API cuStreamSynchronize(Stream* stream) {
    LOCKED;
    settle();
    return not_capturing(stream);
}

// A module is its PTX, which serves only to check that it has each kernel that is asked for.
API cuModuleLoadData(std::string** module, const char* ptx) { return *module = new std::string(ptx), OK; }
API cuModuleUnload(std::string* module) { return delete module, OK; }

API cuModuleGetFunction(Kernel** function, std::string* module, const char* name) {
    const bool in_module = module->find(".entry " + std::string(name) + "(") != std::string::npos;
    for (Kernel* kernel : kernels()) {
        if (in_module && !std::strcmp(kernel->name, name)) return *function = kernel, OK;
    }
    return fail(NOT_FOUND, "there is no kernel %s in the %s", name, in_module ? "emulator" : "module");
}

API cuFuncSetAttribute(Kernel* kernel, int attribute, int value) {
    LOCKED;
    if (attribute != 8 || value > SHARED_PER_BLOCK) return fail(INVALID_VALUE, "attribute %d cannot be %d", attribute, value);
    return kernel->most_shared = value, OK;
}

API cuLaunchKernelEx(const LaunchConfig* config, const Kernel* kernel, void** args, void**) {
    LOCKED;
    if (const Status status = check_limits(*kernel, *config)) return status;
    std::vector<uint64_t> copied((kernel->args_size + 7) / 8);
    std::memcpy(copied.data(), args[0], kernel->args_size);
    return submit(config->stream, [=, launch = *config] {
        if (launch.attribute_count == 0) settle();
        return run_grid(*kernel, launch.grid, launch.block, launch.shared_bytes, copied.data());
    });
}

API cuStreamBeginCapture_v2(Stream* stream, int) { return stream->capture ? not_capturing(stream) : (stream->capture = new Graph, OK); }

API cuStreamEndCapture(Stream* stream, Graph** graph) {
    *graph = stream->capture;
    stream->capture = nullptr;
    return *graph ? OK : fail(INVALID_VALUE, "no capture has begun");
}

API cuGraphInstantiateWithFlags(Graph** executable, const Graph* graph, uint64_t) {
    LOCKED;
    if (bytes_of(*graph) > total_bytes() - used_bytes[own_card]) return fail(OUT_OF_MEMORY, "out of memory");
    used_bytes[own_card] += bytes_of(*graph);
    return *executable = new Graph(*graph), OK;
}

API cuGraphDestroy(Graph* graph) { return delete graph, OK; }

API cuGraphExecDestroy(Graph* graph) {
    LOCKED;
    used_bytes[graph->card] -= bytes_of(*graph);
    return delete graph, OK;
}

API cuGraphLaunch(const Graph* graph, Stream* stream) {
    for (const auto& work : *graph) {
        if (const Status status = submit(stream, work)) return status;
    }
    return OK;
}

API cuEventCreate(Event** event, unsigned) { return *event = new Event, OK; }
API cuEventDestroy_v2(Event* event) { return delete event, OK; }

API cuEventRecordWithFlags(Event* event, Stream* stream, unsigned) {
    return submit(stream, [=] { return *event = std::chrono::steady_clock::now(), OK; });
}

API cuEventElapsedTime(float* milliseconds, const Event* start, const Event* end) {
    return *milliseconds = std::chrono::duration<float, std::milli>(*end - *start).count(), OK;
}
