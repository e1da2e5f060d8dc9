// A mixture of experts, around its matmuls: rows are routed, dealt into batches of one expert each, and
// mixed again. A pass is the same launches whatever the routes are.
//
// A row's place in its batch depends on its neighbours and on timing, but a matmul's bits do not.
#include "deferred_norm.cuh"
#include "select.cuh"

// A warp chooses one row's experts, each lane one, and counts them in.
DEVICE void choose(const RouteArgs& a, int row, Ptr<u32> counts) {
    const Routing& r = a.routing;
    const Ptr<const float> scores = r.scores + (u64)row * r.score_columns;
    u64 last = 0;
    int expert = 0;
    NO_UNROLL for (int rank = 0; rank < r.chosen; rank++) {
        u64 best = 0;
        NO_UNROLL for (int at = lane_id(); at < r.experts; at += WARP) {
            // Even a NaN must have a key that names its expert.
            const u64 key = key_of(fmaxf(scores[at], -3.4e38f), at);
            if ((rank == 0 || key < last) && key > best) best = key;
        }
        last = reduce_lanes(best, Largest());
        if (lane_id() == rank) expert = token_of(last);
    }
    const bool has_choice = lane_id() < r.chosen;
    const float score = scores[expert], top = float_of(shuffle(bits_of(score), 0));
    const float weight = has_choice ? expf(score - top) : 0.0f;
    float total = a.renormalises ? weight : 0.0f;
    NO_UNROLL for (int at = lane_id(); !a.renormalises && at < r.experts; at += WARP) total += expf(scores[at] - top);
    total = reduce_lanes(total, Sum());
    if (has_choice) r.choices[row * r.chosen + lane_id()] = {expert, (int)fetch_and_increment(counts + expert), weight / total, 0};
}

// A warp cuts each expert's rows into batches, and turns its count into its first place.
DEVICE void cut_batches(const RouteArgs& a, Ptr<u32> counts) {
    int used = 0;
    NO_UNROLL for (int first = 0; first < a.routing.experts; first += WARP) {
        const int expert = first + lane_id(), rows = expert < a.routing.experts ? (int)counts[expert] : 0;
        const int batches = divide_up(rows, a.batch_rows);
        int through = batches;
        UNROLL for (int back = 1; back < WARP; back *= 2) {
            const int earlier = shuffle((u32)through, max(lane_id() - back, 0));
            if (lane_id() >= back) through += earlier;
        }
        const int own = used + through - batches;
        NO_UNROLL for (int i = 0; i < batches; i++) a.batches[own + i] = {expert, min(a.batch_rows, rows - i * a.batch_rows)};
        if (batches > 0) counts[expert] = own * a.batch_rows;
        used += shuffle((u32)through, WARP - 1);
    }
    NO_UNROLL for (int batch = used + lane_id(); batch < a.batch_count; batch += WARP) a.batches[batch] = {0, 0};
}

// One block, whose shared memory has a word for each expert.
KERNEL(route_rows, RouteArgs, ROUTE_THREADS, 1) {
    begin_kernel();
    const Routing& r = a.routing;
    const Ptr<u32> counts = as<u32>(shared_memory());
    NO_UNROLL for (int expert = threadIdx.x; expert < r.experts; expert += blockDim.x) counts[expert] = 0;
    sync_block();
    NO_UNROLL for (int row = threadIdx.x / WARP; row < r.rows; row += blockDim.x / WARP) choose(a, row, counts);
    sync_block();
    if (threadIdx.x < WARP) cut_batches(a, counts);
    sync_block();
    NO_UNROLL for (int i = threadIdx.x; i < r.rows * r.chosen; i += blockDim.x) r.choices[i].place += counts[r.choices[i].expert];
}

// Copies rows to their places, or with no choices in their order. The grid is (choices, runs of columns).
KERNEL(deal_rows, DealArgs, ROW_THREADS, 1) {
    begin_kernel();
    const int row = blockIdx.x / a.routing.chosen, column = own_column();
    const int place = a.routing.choices ? a.routing.choices[blockIdx.x].place : row;
    Floats4 quad = load_quad(a.x, a.out.columns, row, column);
    if (a.norm.squares) {
        const Floats4 scales = end_norm(a.norm, row / GROUP_ROWS);
        float scale = 0.0f;
        UNROLL for (int i = 0; i < 4; i++) if (i == row % 4) scale = scales.at[i];
        scale = float_of(shuffle(bits_of(scale), row / 4 % 2));
        UNROLL for (int i = 0; i < 4; i++) quad.at[i] *= scale;
    }
    store_activations(a.out, place, column, quad);
}

// Adds up each row's results, best first. The grid is (rows, runs of columns).
KERNEL(mix_rows, MixArgs, ROW_THREADS, 1) {
    let_next_kernel_start();
    const Routing& r = a.routing;
    const int row = blockIdx.x, columns = a.sum.columns, column = own_column();
    const Floats4 gain = a.next.gain ? load_quad(a.next.gain, columns, 0, column) : Floats4{};
    wait_for_earlier_kernels();
    Floats4 quad = a.adds ? load_quad(a.sum.values, columns, row, column) : Floats4{}, mixed = {};
    // A batch of loads shares one wait.
    constexpr int BATCH = 8;
    NO_UNROLL for (int first = 0; first < r.chosen; first += BATCH) {
        Choice choices[BATCH] = {};
        Floats4 results[BATCH] = {};
        UNROLL for (int k = 0; k < BATCH; k++) if (first + k < r.chosen) choices[k] = r.choices[row * r.chosen + first + k];
        UNROLL for (int k = 0; k < BATCH; k++) {
            if (first + k >= r.chosen) continue;
            const bool is_lent = a.homes && a.homes[choices[k].expert] == ON_HOST;
            results[k] = load_quad(is_lent ? a.lent : a.results, columns, is_lent ? row * r.chosen + first + k : choices[k].place, column);
        }
        UNROLL for (int i = 0; i < 4 * BATCH; i++) mixed.at[i % 4] = fmaf(choices[i / 4].weight, results[i / 4].at[i % 4], mixed.at[i % 4]);
    }
    if (a.shared) {
        const Floats4 shared = load_quad(a.shared, columns, row, column);
        const float gate = sigmoid(r.scores[(u64)row * r.score_columns + r.experts]);
        UNROLL for (int i = 0; i < 4; i++) mixed.at[i] = fmaf(gate, shared.at[i], mixed.at[i]);
    }
    UNROLL for (int i = 0; i < 4; i++) quad.at[i] += mixed.at[i];
    store_quad(a.sum.values, columns, row, column, quad);
    if (a.next.gain) start_norm(a.next, row, column, quad, gain);
}

// Turns weights that came in the host's layout into records, in place. The grid is (records, matrices).
KERNEL(relay_records, RelayArgs, RELAY_THREADS, 1) {
    begin_kernel();
    const Ptr<u32> record = as<u32>(a.weights + a.homes[blockIdx.y]) + (u64)blockIdx.x * a.record_words;
    const Ptr<u32> panel = as<u32>(shared_memory());
    const int sent = (blockIdx.x + 1) % a.steps == 0 ? a.last_words : a.record_words;
    NO_UNROLL for (int i = threadIdx.x; i < a.record_words; i += RELAY_THREADS) panel[i] = i < sent ? record[i] : 0;
    sync_block();
    NO_UNROLL for (int i = threadIdx.x; i < a.record_words; i += RELAY_THREADS) {
        u32 word = a.words[i].flips;
        NO_UNROLL for (u32 at = a.words[i].first_term, end = a.words[i + 1].first_term; at < end; at++) {
            const RelayTerm term = a.terms[at];
            const u32 bits = panel[term.word];
            word ^= (bits << term.turn | bits >> (-term.turn & 31)) & term.mask;
        }
        record[i] = word;
    }
}
