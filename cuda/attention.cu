// Paged attention on the tensor cores, for a cache of halves or of quantized blocks.
//
// A block takes one split of one KV head, and a *run* of queries, a query being a row with one of the
// heads that share the KV head. So a page is read once for a whole tree. From the first tile that
// holds tree nodes on, paths differ: a second launch continues each node's sums over its own ancestors.
// attention_merge.cu then joins the splits.
#include "attention_paths.cuh"

// Waits for all but the newest `pending` groups of this thread's copies.
template <int MOST = MOST_STAGES - 1> DEVICE void wait_for_older_copies(int pending) {
    if constexpr (MOST > 0) {
        if (pending < MOST) return wait_for_older_copies<MOST - 1>(pending);
    }
    wait_for_copies<MOST>();
}

// The tiles that all of a sequence's rows have in common, each of which is a page.
// The grid is (runs, sequences by KV heads, splits).
//
// Shared memory holds the next pages' addresses, the teams' scores, a tile of halves, and then the
// other stages: more such tiles, or quantized planes that wait to be widened into the first.
template <int D, int TEAM> DEVICE void attend(const AttendArgs& a) {
    typedef TileLayout<D> L;
    let_next_kernel_start();
    const SegmentInfo segment = a.tables.segments[a.first_segment + blockIdx.y / a.kv.heads];
    const Run<TEAM> run(a, max(segment.first_row, a.first_row), min(segment.first_row + segment.width, a.end_row));
    if (run.first >= run.end) return wait_for_earlier_kernels();
    const int row_to_position = segment.committed - segment.first_row;
    const int end_position = segment.is_chain ? last_seen(a, segment, (run.end - 1) / run.group + row_to_position) + 1
                                              : segment.committed / TILE * TILE;
    const Split split(a, segment, blockIdx.z);
    const int first_turn = split.turns_before(first_seen_tile(a, segment.is_chain ? run.first / run.group + row_to_position : segment.committed));
    const int end_turn = split.turns_before(divide_up(end_position, TILE));
    if (first_turn >= end_turn) return wait_for_earlier_kernels();

    const bool quantized = a.kv.format != KV_F16;
    const Ptr<u64> addresses = as<u64>(shared_memory());
    const Ptr<Floats4> exchange = as<Floats4>(addresses + LISTED_PAGES);
    const Ptr<u8> tiles = as<u8>(exchange) + (TEAM > 1 ? EXCHANGE_BYTES : 0), ring = tiles + (quantized ? L::BYTES : 0);
    const int stage_bytes = quantized ? 2 * plane_bytes(a.kv) : L::BYTES, ring_bytes = a.stages * stage_bytes;
    auto after = [&](int stage) { return stage + stage_bytes == ring_bytes ? 0 : stage + stage_bytes; };
    auto keys_in = [&](int turn) { return end_position - split.tile(turn) * TILE; };

    // Addresses are listed in bulk, since on an H100 a plain load waits behind the copies in flight.
    auto list_pages = [&](int turn) {
        const int own = turn + threadIdx.x;
        if (threadIdx.x < LISTED_PAGES && own < end_turn) {
            addresses[threadIdx.x] = a.tables.lists[segment.first_page + split.tile(own)] + plane_offset(a.kv, run.kv_head, KEYS);
        }
        sync_block();
    };
    int free_stage = 0;
    auto fetch = [&](int turn) {
        if (turn < end_turn) {
            const int listed = (u32)(turn - first_turn) % LISTED_PAGES;
            if (listed == 0 && turn > first_turn) list_pages(turn);
            const Ptr<const u8> planes = pointer_to(addresses[listed]);
            if (quantized) fetch_planes(a.kv, ring + free_stage, planes);
            else fetch_halves<D>(a.kv, ring + free_stage, keys_in(turn), [&](int key) { return KeySource{planes, key}; });
        }
        commit_copies();
        free_stage = after(free_stage);
    };

    // A quantized stage is free as soon as it is widened.
    const int ahead = quantized ? a.stages : a.stages - 1;
    const bool has_queries = run.has_queries();
    Softmax<D, TEAM> softmax;
    list_pages(first_turn);
    wait_for_earlier_kernels();
    fetch(first_turn);
    if (has_queries) run.template each_query<true>([&](int q, int row, int head) { softmax.set_query(a, q, segment, row, head); });
    NO_UNROLL for (int turn = first_turn + 1; turn < first_turn + ahead; turn++) fetch(turn);

    NO_UNROLL for (int turn = first_turn, stage = 0; turn < end_turn; turn++, stage = after(stage)) {
        wait_for_older_copies(ahead - 1);
        sync_block();
        if (quantized) {
            widen<D>(a.kv, tiles, keys_in(turn), [&](int key) { return KeySource{ring + stage, key}; });
            sync_block();
        }
        fetch(turn + ahead);
        if (has_queries) softmax.add_tile(tiles + (quantized ? 0 : stage), split.tile(turn) * TILE, exchange);
    }
    if (!has_queries) return;
    run.template each_query<false>([&](int q, int row, int head) { softmax.store(a, q, first_partial(a, row, head) + split.number * a.heads); });
}

#define KERNELS_FOR_HEADS_OF(D)                                                       \
    KERNEL(attend_##D##_by_1, AttendArgs, ATTEND_THREADS, 1) { attend<D, 1>(a); }     \
    KERNEL(attend_##D##_by_2, AttendArgs, ATTEND_THREADS, 1) { attend<D, 2>(a); }     \
    KERNEL(attend_##D##_by_4, AttendArgs, ATTEND_THREADS, 1) { attend<D, 4>(a); }     \
    KERNEL(attend_##D##_tails, AttendArgs, ATTEND_THREADS, 1) { attend_path<D, false>(a); }

KERNELS_FOR_HEADS_OF(64)
KERNELS_FOR_HEADS_OF(128)
KERNELS_FOR_HEADS_OF(256)
