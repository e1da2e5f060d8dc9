// Paged attention on the tensor cores, for a cache of halves or of quantized blocks.
//
// A block takes one KV head and up to 16 *queries* a warp, a query being a row with one of the heads
// that share the KV head. So a page is read once for a whole tree. From the first tile that holds
// tree nodes on, paths differ: a second launch continues each node's sums over its own ancestors.
// attention_merge.cu then folds the splits.
#include "splits.cuh"

constexpr int WARP_QUERIES = 16;

// A tile's keys and then its values, as halves in shared memory. The padding spreads rows over the
// banks. Channels past the head's size, and positions past the end, are zeros.
template <int D> struct TileLayout {
    static constexpr int ROW = 2 * D + 16, SIDE = TILE * ROW, BYTES = 2 * SIDE;
    // A quantized tile waits behind the first tile, in pieces of 16 channels and then their scales.
    static constexpr int PIECES = 2 * TILE * D / 16, RAW_SCALES = BYTES + 16 * PIECES;
};

// Starts to copy a tile of halves. Each lane brings its slot's location, or 0.
template <int D> DEVICE void fetch_halves(const AttendArgs& a, Ptr<u8> tile, u64 plane, u64 own) {
    constexpr int PER_ROW = D / 8;
    NO_UNROLL for (int piece = threadIdx.x; piece < TILE * PER_ROW; piece += blockDim.x) {
        const int key = piece / PER_ROW, at = piece % PER_ROW * 16;
        const u64 location = shuffle(own, key);
        const bool present = location != 0 && at < a.kv.row_bytes;
        Ptr<const u8> from = page_of(location) + (plane + slot_of(location) * a.kv.row_bytes + at);
        if (!present) from = as<const u8>(a.queries);
        UNROLL for (int side = 0; side < 2; side++) {
            Ptr<u8> to = tile + (side * TileLayout<D>::SIDE + key * TileLayout<D>::ROW + at);
            copy_or_zero<16>(to, from + (present ? side * plane_bytes(a.kv) : 0), present);
        }
    }
}

// Starts to copy a quantized tile. Each piece takes along the word that holds its scale.
template <int D> DEVICE void fetch_quantized(const AttendArgs& a, u64 plane, u64 own) {
    typedef TileLayout<D> L;
    constexpr int PER_ROW = D / 16;
    NO_UNROLL for (int piece = threadIdx.x; piece < L::PIECES; piece += blockDim.x) {
        const int row = piece / PER_ROW, channel = piece % PER_ROW * 16;
        const u64 location = shuffle(own, row % TILE);
        const bool present = location != 0 && channel < a.kv.head_dim;
        Ptr<const u8> side = page_of(location) + (plane + row / TILE * plane_bytes(a.kv));
        Ptr<const u8> codes = side + (slot_of(location) * a.kv.row_bytes + (a.kv.format == KV_Q4_0 ? channel / 2 : channel));
        Ptr<const u8> scale = side + ((scales_offset(a.kv, slot_of(location)) + channel / 32 * 2) & ~3);
        if (!present) codes = scale = as<const u8>(a.queries);
        if (a.kv.format == KV_Q4_0) copy_or_zero<8>(shared_memory() + (L::BYTES + 16 * piece), codes, present);
        else copy_or_zero<16>(shared_memory() + (L::BYTES + 16 * piece), codes, present);
        copy_or_zero<4>(shared_memory() + (L::RAW_SCALES + 4 * piece), scale, present);
    }
}

// Widens the pieces that this thread copied into the first tile.
template <int D> DEVICE void widen_quantized(const AttendArgs& a, u64 own) {
    typedef TileLayout<D> L;
    constexpr int PER_ROW = D / 16;
    NO_UNROLL for (int piece = threadIdx.x; piece < L::PIECES; piece += blockDim.x) {
        const int row = piece / PER_ROW, channel = piece % PER_ROW * 16;
        const int half = (scales_offset(a.kv, shuffle((u32)slot_of(own), row % TILE)) / 2 + channel / 32) % 2;
        const u32 scale = pick_bytes(as<u32>(shared_memory() + L::RAW_SCALES)[piece], 0, half ? 0x3232 : 0x1010);
        const Words4 codes = as<Words4>(shared_memory() + L::BYTES)[piece];
        UNROLL for (int part = 0; part < 2; part++) {
            Words4 halves;
            UNROLL for (int i = 0; i < 4; i++) {
                // A byte under 0x64 is the half 1024 + byte. Codes are 128, or 8, too large.
                const u32 word = codes.at[part];
                const u32 bytes = pick_bytes(codes.at[2 * part + i / 2], 0x64646464, i % 2 ? 0x4342 : 0x4140);
                const u32 nibbles = (pick_bytes(word, word >> 4, 0x0400 + 0x0101 * i) & 0x000F000F) | 0x64006400;
                const bool is_q4 = a.kv.format == KV_Q4_0;
                halves.at[i] = multiply_halves(subtract_halves(is_q4 ? nibbles : bytes, is_q4 ? 0x64086408 : 0x64806480), scale);
            }
            as<Words4>(shared_memory() + (row * L::ROW + 2 * channel))[part] = halves;
        }
    }
}

// A lane's tensor-core operands for its two queries. Those past 128 channels wait in shared memory,
// behind the two tiles, to leave registers for the sums.
template <int D> struct Queries {
    static constexpr int HELD = D < 128 ? D / 16 : 8;
    Words4 held[HELD];

    static DEVICE Ptr<Words4> parked(int sixteen) {
        return as<Words4>(shared_memory() + 2 * TileLayout<D>::BYTES) + ((sixteen - HELD) * blockDim.x + threadIdx.x);
    }
    DEVICE Words4 get(int sixteen) const { return sixteen < HELD ? held[sixteen % HELD] : parked(sixteen)[0]; }

    DEVICE void load(const AttendArgs& a, const Ptr<const Floats2> (&heads)[2]) {
        const float scale = score_scale(a);
        UNROLL for (int sixteen = 0; sixteen < D / 16; sixteen++) {
            Words4 words;
            UNROLL for (int i = 0; i < 4; i++) {
                Floats2 pair = {};
                if (sixteen * 16 < a.kv.head_dim) pair = heads[i % 2][sixteen * 8 + i / 2 * 4 + lane_id() % 4];
                words.at[i] = pack_halves(pair.at[0] * scale, pair.at[1] * scale);
            }
            if (sixteen < HELD) held[sixteen % HELD] = words;
            else parked(sixteen)[0] = words;
        }
    }
};

// A warp's running softmax. A lane has two channels in every eight, of queries g and g + 8.
template <int D> struct Running {
    Floats4 sums[D / 8];
    float top[2], total[2];

    DEVICE void clear() {
        UNROLL for (int i = 0; i < D / 8; i++) sums[i] = {};
        top[0] = top[1] = NO_SCORE;
        total[0] = total[1] = 0.0f;
    }

    // `first` and `last` are the positions that each of the lane's queries sees.
    DEVICE void add_tile(const Queries<D>& queries, Ptr<const u8> tile, int start, const int (&first)[2], const int (&last)[2]) {
        typedef TileLayout<D> L;
        const int lane = lane_id();
        Floats4 scores[TILE / 8] = {};
        UNROLL for (int k = 0; k < D / 32; k++) {
            const Words4 one = queries.get(2 * k), two = queries.get(2 * k + 1);
            UNROLL for (int n = 0; n < TILE / 8; n++) {
                Words4 keys = load_matrices<false>(tile + ((n * 8 + lane % 8) * L::ROW + k * 64 + lane / 8 * 16));
                mma_halves(scores[n], one, keys.at[0], keys.at[1]);
                mma_halves(scores[n], two, keys.at[2], keys.at[3]);
            }
        }

        float shrink[2];
        Words4 weights[TILE / 16];
        UNROLL for (int q = 0; q < 2; q++) {
            const int least = first[q] - start - lane % 4 * 2, most = last[q] - start - lane % 4 * 2;
            float best = top[q], sum = 0.0f;
            UNROLL for (int i = 0; i < TILE / 4; i++) {
                const int key = i / 2 * 8 + i % 2;
                float& score = scores[i / 2].at[2 * q + i % 2];
                if (key < least || key > most) score = minus_infinity();
                best = fmaxf(best, score);
            }
            best = reduce_lanes<4>(best, Largest());
            UNROLL for (int n = 0; n < TILE / 8; n++) {
                float one = fast_exp2(scores[n].at[2 * q] - best), two = fast_exp2(scores[n].at[2 * q + 1] - best);
                weights[n / 2].at[n % 2 * 2 + q] = pack_halves(one, two);
                sum += one + two;
            }
            shrink[q] = fast_exp2(top[q] - best);
            total[q] = fmaf(total[q], shrink[q], reduce_lanes<4>(sum, Sum()));
            top[q] = best;
        }
        if (vote(shrink[0] != 1.0f || shrink[1] != 1.0f)) {
            UNROLL for (int i = 0; i < D / 2; i++) sums[i / 4].at[i % 4] *= shrink[i / 2 % 2];
        }

        UNROLL for (int k = 0; k < TILE / 16; k++) {
            UNROLL for (int n = 0; n < D / 16; n++) {
                Words4 values = load_matrices<true>(tile + (L::SIDE + (k * 16 + lane % 16) * L::ROW + n * 32 + lane / 16 * 16));
                mma_halves(sums[2 * n], weights[k], values.at[0], values.at[1]);
                mma_halves(sums[2 * n + 1], weights[k], values.at[2], values.at[3]);
            }
        }
    }

    DEVICE void load(const AttendArgs& a, int q, u64 partial) {
        Floats2 totals = as<Floats2>(a.totals)[partial];
        top[q] = totals.at[0];
        total[q] = totals.at[1];
        Ptr<Floats2> pairs = as<Floats2>(a.sums + partial * D) + lane_id() % 4;
        UNROLL for (int n = 0; n < D / 8; n++) {
            Floats2 pair = pairs[n * 4];
            sums[n].at[2 * q] = pair.at[0];
            sums[n].at[2 * q + 1] = pair.at[1];
        }
    }

    // Writes a query's partial result, or folds it into the one that is there. The whole warp calls.
    DEVICE void store(const AttendArgs& a, int q, bool exists, u64 partial, bool folds) const {
        Floats2 before = {NO_SCORE, 0.0f};
        if (exists && folds) before = as<Floats2>(a.totals)[partial];
        const Fold fold(before.at[0], top[q]);
        sync_warp();
        if (!exists) return;
        if (lane_id() % 4 == 0) as<Floats2>(a.totals)[partial] = {fold.top, fold(before.at[1], total[q])};
        Ptr<Floats2> pairs = as<Floats2>(a.sums + partial * D) + lane_id() % 4;
        // A batch of loads shares one wait.
        constexpr int BATCH = 4;
        UNROLL for (int first = 0; first < D / 8; first += BATCH) {
            Floats2 old[BATCH] = {};
            UNROLL for (int i = 0; i < BATCH; i++) if (folds) old[i] = pairs[(first + i) * 4];
            UNROLL for (int i = 0; i < BATCH; i++) {
                const Floats4& own = sums[first + i];
                pairs[(first + i) * 4] = {fold(old[i].at[0], own.at[2 * q]), fold(old[i].at[1], own.at[2 * q + 1])};
            }
        }
    }
};

// A block's queries, numbered as node * group + head within the group, and its tiles.
struct Work {
    SegmentInfo segment;
    int lineage, first_query, end_query, first_split, first_tile, end_tile, end_position;
    bool resumes;

    DEVICE Work(const AttendArgs& a, int group) {
        const int index = blockIdx.y / a.kv.heads, block_queries = blockDim.x / WARP * WARP_QUERIES;
        RowInfo row = {};
        if (a.tails) row = a.tables.rows[index];
        segment = a.tables.segments[a.tails ? row.segment : index];
        lineage = a.tails ? row.lineage : -1;
        first_query = row.node * group + blockIdx.x * block_queries;
        end_query = min(first_query + block_queries, (a.tails ? row.node + 1 : segment.width) * group);

        const int committed = segment.committed, shared_tiles = committed / TILE;
        first_tile = first_seen_tile(a, committed + (segment.is_folded ? first_query / group : 0));
        first_split = split_of(a, first_tile);
        resumes = a.tails && max(first_tile, first_tile_of(a, split_of(a, shared_tiles))) < shared_tiles;
        if (a.tails) {
            first_tile = shared_tiles;
            end_position = segment.is_chain ? 0 : row.position + 1;
        } else {
            end_position = segment.is_chain ? last_seen(a, segment, committed + (end_query - 1) / group) + 1 : shared_tiles * TILE;
        }
        end_tile = divide_up(end_position, TILE);
        // The longest splits start first.
        const int split = first_split + gridDim.z - 1 - blockIdx.z;
        if (!a.tails && !segment.is_folded) {
            first_tile = max(first_tile, first_tile_of(a, split));
            end_tile = split > split_of(a, end_tile) ? 0 : min(end_tile, first_tile_of(a, split + 1));
        } else if (blockIdx.z > 0) {
            end_tile = 0;
        }
    }
};

// The grid is (runs of queries, sequences or rows by KV heads, splits).
template <int D> DEVICE void attend(const AttendArgs& a) {
    typedef TileLayout<D> L;
    begin_kernel();
    const int lane = lane_id(), group = a.heads / a.kv.heads, kv_head = blockIdx.y % a.kv.heads;
    const Work work(a, group);
    if (work.first_query >= work.end_query || work.first_tile >= work.end_tile) return;

    const bool quantized = a.kv.format != KV_F16;
    const u64 plane = plane_offset(a.kv, kv_head, KEYS);
    auto own_location = [&](int tile) -> u64 {
        const int position = tile * TILE + lane;
        return position < work.end_position ? locate(a, work.segment, work.lineage, position) : 0;
    };
    auto fetch = [&](int tile, u64 location) {
        if (quantized) fetch_quantized<D>(a, plane, location);
        else fetch_halves<D>(a, shared_memory() + tile % 2 * L::BYTES, plane, location);
        commit_copies();
    };
    u64 location = own_location(work.first_tile), next_location = own_location(work.first_tile + 1);

    // A lane past the last query repeats it, and stores nothing.
    const int warp_query = work.first_query + uniform(threadIdx.x / WARP) * WARP_QUERIES;
    const bool has_queries = warp_query < work.end_query, folded = work.segment.is_folded;
    int split = split_of(a, work.first_tile), first[2] = {}, last[2] = {}, partials[2] = {};
    Queries<D> queries = {};
    fetch(work.first_tile, location);
    if (has_queries) {
        Ptr<const Floats2> heads[2];
        UNROLL for (int q = 0; q < 2; q++) {
            const int wanted = warp_query + q * 8 + lane / 4, query = min(wanted, work.end_query - 1);
            const int row = work.segment.first_row + query / group, head = kv_head * group + query % group;
            const int position = a.tables.rows[row].position;
            first[q] = position - a.window + 1;
            last[q] = min(last_seen(a, work.segment, position), position + a.window - 1);
            heads[q] = as<const Floats2>(a.queries + ((u64)row * a.heads + head) * a.kv.head_dim);
            partials[q] = first_partial(a, work.segment, query / group, head) + (folded ? 0 : split - work.first_split) * a.heads;
            if (wanted > query) partials[q] = -1;
        }
        queries.load(a, heads);
    }
    Running<D> running;
    running.clear();
    UNROLL for (int q = 0; q < 2; q++) if (has_queries && work.resumes && partials[q] >= 0) running.load(a, q, partials[q]);

    NO_UNROLL for (int tile = work.first_tile; tile < work.end_tile; split++) {
        const bool folds = folded && tile > work.first_tile;
        NO_UNROLL for (const int end = min(first_tile_of(a, split + 1), work.end_tile); tile < end; tile++) {
            wait_for_copies<0>();
            sync_block();
            if (quantized) {
                widen_quantized<D>(a, location);
                sync_block();
            }
            // The page table is read a tile early, and ahead of the copies that it would wait behind.
            location = next_location;
            next_location = own_location(tile + 2);
            if (tile + 1 < work.end_tile) fetch(tile + 1, location);
            if (has_queries) {
                running.add_tile(queries, shared_memory() + (quantized ? 0 : tile % 2 * L::BYTES), tile * TILE, first, last);
            }
        }
        if (!has_queries) continue;
        UNROLL for (int q = 0; q < 2; q++) {
            running.store(a, q, partials[q] >= 0, partials[q], folds);
            if (partials[q] >= 0 && !folded) partials[q] += a.heads;
        }
        running.clear();
    }
}

KERNEL(attend_64, AttendArgs, 256, 1) { attend<64>(a); }
KERNEL(attend_128, AttendArgs, 256, 1) { attend<128>(a); }
KERNEL(attend_256, AttendArgs, 256, 1) { attend<256>(a); }
