// Attention for a block that serves one row, and so can gather keys from anywhere in the cache.
#pragma once

#include "attention_runs.cuh"

// The tiles that differ between a tree's nodes, or with `CHOSEN` all of a row's list. The grid is (runs, rows
// by KV heads, stripes from the first such tile's). Shared memory holds the teams' scores and a tile.
template <int D, bool CHOSEN> DEVICE void attend_path(const AttendArgs& a) {
    constexpr int TEAM = LARGEST_TEAM;
    let_next_kernel_start();
    const int own_row = a.first_row + blockIdx.y / a.kv.heads;
    const RowInfo node = a.tables.rows[own_row];
    const SegmentInfo segment = a.tables.segments[node.segment];
    const Run<TEAM> run(a, own_row, own_row + 1);
    const int shared_tiles = CHOSEN ? 0 : segment.committed / TILE, last = CHOSEN ? last_chosen(a, node.position) : node.position;
    const Split split(a, segment, (shared_tiles / STRIPE_TILES - first_stripe(a, segment) + (int)blockIdx.z) % a.splits);
    const int first_turn = split.turns_before(shared_tiles), end_turn = split.turns_before(last / TILE + 1);
    if ((!CHOSEN && segment.is_chain) || run.first >= run.end || first_turn >= end_turn) return wait_for_earlier_kernels();

    const Ptr<u8> tile = shared_memory() + EXCHANGE_BYTES;
    auto own_location = [&](int turn) {
        const int place = min(split.tile(turn) * TILE + lane_id(), last);
        if constexpr (!CHOSEN) return locate(a.tables, segment, node.lineage, place);
        else return locate(a.tables, segment, segment.is_chain ? -1 : node.lineage, chosen_position(a, own_row, node.position, place));
    };
    if constexpr (CHOSEN) wait_for_earlier_kernels();
    u64 own = own_location(first_turn);
    if constexpr (!CHOSEN) wait_for_earlier_kernels();
    auto fetch = [&](int turn) {
        const int start = split.tile(turn) * TILE;
        auto source = [&](int key) {
            const u64 location = shuffle(own, key);
            return KeySource{page_of(location) + plane_offset(a.kv, run.kv_head, KEYS), slot_of(location)};
        };
        if (a.kv.format == KV_F16) fetch_halves<D>(a.kv, tile, last + 1 - start, source);
        else widen<D>(a.kv, tile, last + 1 - start, source);
        commit_copies();
    };
    auto partial = [&](int head) { return first_partial(a, own_row, head) + split.number * a.heads; };

    const bool has_queries = run.has_queries();
    const bool resumes = split.turns_before(first_seen_tile(a, segment.committed)) < first_turn;
    Softmax<D, TEAM> softmax;
    fetch(first_turn);
    if (has_queries) {
        run.template each_query<true>([&](int q, int row, int head) {
            softmax.set_query(a, q, segment, row, head);
            if constexpr (CHOSEN) softmax.last[q] = last;
            if (resumes) softmax.load(a, q, partial(head));
        });
    }
    NO_UNROLL for (int turn = first_turn;;) {
        own = own_location(turn + 1);
        wait_for_copies<0>();
        sync_block();
        if (has_queries) softmax.add_tile(tile, split.tile(turn) * TILE, as<Floats4>(shared_memory()));
        if (++turn == end_turn) break;
        sync_block();
        fetch(turn);
    }
    if (has_queries) run.template each_query<false>([&](int q, int, int head) { softmax.store(a, q, partial(head)); });
}
