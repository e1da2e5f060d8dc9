// The indexer of sparse attention, as crates/backend/src/sparse.rs defines it.
#include "kv.cuh"

// A channel of a row in a trail.
DEVICE float load_channel(const KvLayer& trail, u64 location, int channel) {
    const Ptr<const u8> at = page_of(location) + trail_offset(trail, slot_of(location), channel);
    return trail.format == KV_F32 ? as<const float>(at)[0] : half_to_float(as<const u16>(at)[0]);
}

DEVICE u32 to_half(float value) { return pack_halves(value > LARGEST_HALF ? LARGEST_HALF : value < -LARGEST_HALF ? -LARGEST_HALF : value, 0.0f); }

// The grid is (rows), and a thread has one channel. The pass's own keys come from its rows, rounded as
// the trail would have them, since another block is storing them.
KERNEL(store_groups, GroupsArgs, MOST_HEAD_DIM, 1) {
    begin_kernel();
    const RowInfo row = a.tables.rows[blockIdx.x];
    const SegmentInfo segment = a.tables.segments[row.segment];
    const int channel = min((int)threadIdx.x, a.key_len - 1);
    const bool exists = channel == (int)threadIdx.x, is_f32 = a.trail.format == KV_F32;
    float value = a.keys[(u64)blockIdx.x * a.key_len + channel];
    if ((row.position + 1) % a.group_len == 0) {
        float mean = 0.0f;
        NO_UNROLL for (int position = row.position + 1 - a.group_len; position <= row.position; position++) {
            const int depth = position - segment.committed;
            if (depth < 0) {
                value = load_channel(a.trail, locate(a.tables, segment, -1, position), channel);
            } else {
                const int node = segment.is_chain ? depth : (int)a.tables.lists[row.lineage + depth];
                value = a.keys[(u64)(segment.first_row + node) * a.key_len + channel];
                if (!is_f32) value = half_to_float(to_half(value));
            }
            mean += value / (float)a.group_len;
        }
        const float squares = reduce_block(exists ? mean * mean : 0.0f, Sum());
        value = mean / sqrtf(squares / (float)a.key_len + a.epsilon) * a.gain[channel];
        const Ptr<float> normed = as<float>(shared_memory());
        normed[threadIdx.x] = value;
        sync_block();
        if (channel < 2 * a.pairs) {
            const bool first = channel < a.pairs;
            const Ptr<const float> angle = a.angles + ((u64)blockIdx.x * 2 * a.pairs + channel % a.pairs);
            const float across = normed[first ? channel + a.pairs : channel - a.pairs] * angle[a.pairs];
            value = value * angle[0] + (first ? -across : across);
        }
    }
    if (!exists) return;
    const Ptr<u8> to = row.page + trail_offset(a.trail, row.slot, channel);
    if (is_f32) as<float>(to)[0] = value;
    else as<u16>(to)[0] = (u16)to_half(value);
}

// The row of a block whose grid starts with (rows of this launch).
struct Chooser {
    int number, groups;
    RowInfo row;
    SegmentInfo segment;
    Ptr<float> scores;

    DEVICE Chooser(const ChooseArgs& a) : number(a.first_row + blockIdx.x), scores(a.scores + (u64)blockIdx.x * a.score_stride) {
        row = a.tables.rows[number];
        segment = a.tables.segments[row.segment];
        groups = (row.position + 1) / a.group_len;
    }
    DEVICE u64 key_location(const ChooseArgs& a, int group) const {
        return locate(a.tables, segment, segment.is_chain ? -1 : row.lineage, (group + 1) * a.group_len - 1);
    }
    DEVICE Ptr<const float> query(const ChooseArgs& a, int head) const { return a.queries + ((u64)number * a.heads + head) * a.key_len; }
};

// Scores keys in single precision, a group for each warp. The grid is (rows, blocks that share a row).
KERNEL(score_groups_f32, ChooseArgs, ROW_THREADS, 1) {
    begin_kernel();
    const Chooser own(a);
    if (own.groups <= a.most_groups) return;
    NO_UNROLL for (int group = (blockIdx.y * ROW_THREADS + threadIdx.x) / WARP; group < own.groups; group += gridDim.y * ROW_THREADS / WARP) {
        const u64 location = own.key_location(a, group);
        float score = 0.0f;
        NO_UNROLL for (int head = 0; head < a.heads; head++) {
            float dot = 0.0f;
            for (int at = lane_id(); at < a.key_len; at += WARP) dot = fmaf(own.query(a, head)[at], load_channel(a.trail, location, at), dot);
            score += fmaxf(reduce_lanes(dot, Sum()), 0.0f);
        }
        if (lane_id() == 0) own.scores[group] = score;
    }
}

// The same for halves, on the tensor cores: 16 heads by 8 groups for each warp. A lane takes 8 neighbouring
// channels of each 32, in the queries as in the keys, so that it loads its keys whole.
KERNEL(score_groups, ChooseArgs, ROW_THREADS, 1) {
    begin_kernel();
    constexpr int STEPS = MOST_HEAD_DIM / 32;
    const Chooser own(a);
    const int first = (blockIdx.y * ROW_THREADS + threadIdx.x) / WARP * 8, g = lane_id() / 4, t = lane_id() % 4;
    if (own.groups <= a.most_groups || first >= own.groups) return;
    NO_UNROLL for (int first_head = 0; first_head < a.heads; first_head += 16) {
        Words4 queries[2 * STEPS];
        UNROLL for (int k = 0; k < 2 * STEPS; k++) {
            UNROLL for (int q = 0; q < 2; q++) {
                const int head = first_head + 8 * q + g, channel = k / 2 * 32 + 8 * t + k % 2 * 4;
                Floats4 quad = {};
                if (head < a.heads && channel < a.key_len) quad = as<const Floats4>(own.query(a, head) + channel)[0];
                queries[k].at[q] = pack_halves(quad.at[0], quad.at[1]);
                queries[k].at[2 + q] = pack_halves(quad.at[2], quad.at[3]);
            }
        }
        NO_UNROLL for (int group = first; group < own.groups; group += gridDim.y * ROW_THREADS / WARP * 8) {
            const u64 location = own.key_location(a, min(group + g, own.groups - 1));
            const Ptr<const u8> row = page_of(location) + trail_offset(a.trail, slot_of(location), 0);
            // A key lies in two planes, whose rows have no padding between them.
            const int to_second = plane_bytes(a.trail) - a.trail.row_bytes;
            Words4 keys[STEPS] = {};
            UNROLL for (int k = 0; k < STEPS; k++) {
                const int channel = k * 32 + 8 * t;
                if (channel < a.key_len) keys[k] = as<const Words4>(row + (2 * channel + (channel < a.trail.head_dim ? 0 : to_second)))[0];
            }
            Floats4 dots = {};
            UNROLL for (int k = 0; k < 2 * STEPS; k++) mma_halves(dots, queries[k], keys[k / 2].at[k % 2 * 2], keys[k / 2].at[k % 2 * 2 + 1]);
            UNROLL for (int i = 0; i < 2; i++) {
                float score = fmaxf(dots.at[i], 0.0f) + fmaxf(dots.at[2 + i], 0.0f);
                UNROLL for (int mask = 4; mask < WARP; mask *= 2) score += shuffle_xor(score, mask);
                const int at = group + 2 * t + i;
                if (g == 0 && at < own.groups) own.scores[at] = (first_head > 0 ? own.scores[at] : 0.0f) + score;
            }
        }
    }
}

// The bits of the last score that is chosen, and how many of the groups that have it are.
struct Cut {
    u32 bits;
    int ties;
};

// No score is negative, so they order as their bits do. Each round counts one more byte of them.
DEVICE Cut find_cut(const Chooser& own, int wanted) {
    const Ptr<u32> counts = as<u32>(shared_memory());
    const int lane = lane_id();
    u32 bits = 0;
    NO_UNROLL for (int shift = 24; shift >= 0; shift -= 8) {
        for (int byte = threadIdx.x; byte < 256; byte += blockDim.x) counts[byte] = 0;
        sync_block();
        for (int group = threadIdx.x; group < own.groups; group += blockDim.x) {
            const u32 rest = (bits_of(own.scores[group]) ^ bits) >> shift;
            if (rest < 256) fetch_and_increment(counts + (255 - rest));
        }
        sync_block();
        // Each lane sums eight counts, from the largest byte down.
        u32 eight = 0;
        UNROLL for (int i = 0; i < 8; i++) eight += counts[8 * lane + i];
        u32 through = eight;
        UNROLL for (int step = 1; step < WARP; step *= 2) {
            const u32 before = shuffle(through, max(lane - step, 0));
            through += lane >= step ? before : 0;
        }
        const int holder = count_ones(vote((int)through < wanted));
        int place = 8 * holder;
        for (wanted -= shuffle(through - eight, holder); (int)counts[place] < wanted; place++) wanted -= counts[place];
        bits |= (u32)(255 - place) << shift;
        sync_block();
    }
    return {bits, wanted};
}

// The grid is (rows). Each warp lists what is chosen of one run of the groups.
KERNEL(choose_groups, ChooseArgs, CHOOSE_THREADS, 1) {
    begin_kernel();
    const Chooser own(a);
    const Ptr<float> out = a.out + (u64)own.number * a.most_groups;
    if (own.groups <= a.most_groups) {
        for (int group = threadIdx.x; group < a.most_groups; group += blockDim.x) out[group] = group < own.groups ? (float)group : 0.0f;
        return;
    }
    const Cut cut = find_cut(own, a.most_groups);
    const int lane = lane_id(), warp = threadIdx.x / WARP, run = divide_up(own.groups, blockDim.x) * WARP;
    int above = 0, tied = 0;
    auto scan = [&](bool writes) {
        NO_UNROLL for (int first = warp * run; first < min((warp + 1) * run, own.groups); first += WARP) {
            const bool exists = first + lane < own.groups;
            const u32 bits = exists ? bits_of(own.scores[first + lane]) : 0, lower = (1u << lane) - 1;
            const bool is_above = exists && bits > cut.bits, is_tied = exists && bits == cut.bits;
            const u32 aboves = vote(is_above), ties = vote(is_tied);
            const int tie = tied + count_ones(ties & lower);
            if (writes && (is_above || (is_tied && tie < cut.ties))) out[above + count_ones(aboves & lower) + min(tie, cut.ties)] = (float)(first + lane);
            above += count_ones(aboves);
            tied += count_ones(ties);
        }
    };
    scan(false);
    const Ptr<Words2> totals = as<Words2>(shared_memory());
    if (lane == 0) totals[warp] = {(u32)above, (u32)tied};
    sync_block();
    Words2 earlier = {};
    if (lane < warp) earlier = totals[lane];
    above = reduce_lanes((int)earlier.at[0], Sum());
    tied = reduce_lanes((int)earlier.at[1], Sum());
    scan(true);
}
