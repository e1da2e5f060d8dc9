// Joins attention's splits, and rounds the result for the output matrix.
#include "activations.cuh"
#include "splits.cuh"

// Four channels of a weighted sum of values.
struct Partial {
    Floats4 sum;
    float top, total, unused[2];
};
static_assert(MERGE_PARTS * ROUNDED_STEP / 4 * sizeof(Partial) == MERGE_SHARED_BYTES, "args.h has the size");

DEVICE Partial nothing_seen() { return {{}, NO_SCORE, 0.0f, {}}; }

// Adds `N` partial results to `joined`, in order.
template <int N> DEVICE void join(Partial& joined, const Partial (&more)[N]) {
    float top = joined.top;
    UNROLL for (int k = 0; k < N; k++) top = fmaxf(top, more[k].top);
    const float shrink = fast_exp2(joined.top - top);
    joined.top = top;
    joined.total *= shrink;
    UNROLL for (int i = 0; i < 4; i++) joined.sum.at[i] *= shrink;
    UNROLL for (int k = 0; k < N; k++) {
        const float weight = fast_exp2(more[k].top - top);
        joined.total = fmaf(more[k].total, weight, joined.total);
        UNROLL for (int i = 0; i < 4; i++) joined.sum.at[i] = fmaf(more[k].sum.at[i], weight, joined.sum.at[i]);
    }
}

// The grid is (rows, runs of 256 columns), and a block is (fours of columns, parts). The splits are
// dealt to the parts from the first that the row sees, so their order follows from its position alone.
KERNEL(merge_splits, AttendArgs, MERGE_PARTS * ROUNDED_STEP / 4, 1) {
    let_next_kernel_start();
    const int row = a.first_row + blockIdx.x, column = blockIdx.y * ROUNDED_STEP + 4 * threadIdx.x, d = a.kv.head_dim;
    const RowInfo node = a.tables.rows[row];
    const SegmentInfo segment = a.tables.segments[node.segment];
    const int own_stripe = first_seen_tile(a, node.position) / STRIPE_TILES;
    int first_split = (own_stripe - first_stripe(a, segment)) % a.splits;
    const int last = a.chosen ? last_chosen(a, node.position) : last_seen(a, segment, node.position);
    int splits = min(a.splits, last / TILE / STRIPE_TILES + 1 - own_stripe);
    if (a.kv.format == KV_F32) first_split = 0, splits = a.splits;
    if (column >= a.out.columns) splits = 0;

    wait_for_earlier_kernels();
    Floats4 gates = {};
    if (a.gates && threadIdx.y == 0) gates = load_quad(a.gates, a.out.columns, row, column);
    Partial joined = nothing_seen();
    // A batch of loads shares one wait.
    constexpr int BATCH = 9;
    NO_UNROLL for (int first = threadIdx.y; first < splits; first += BATCH * MERGE_PARTS) {
        Partial batch[BATCH];
        UNROLL for (int k = 0; k < BATCH; k++) {
            const int turn = first + k * MERGE_PARTS, split = first_split + turn;
            const u64 at = first_partial(a, row, column / d) + (split < a.splits ? split : split - a.splits) * a.heads;
            batch[k] = nothing_seen();
            if (turn >= splits) continue;
            const Floats2 totals = as<Floats2>(a.totals)[at];
            batch[k] = {as<Floats4>(a.sums + (at * a.padded_dim + column % d))[0], totals.at[0], totals.at[1], {}};
        }
        join(joined, batch);
    }
    const Ptr<Partial> parts = as<Partial>(shared_memory()) + threadIdx.x;
    parts[threadIdx.y * blockDim.x] = joined;
    sync_block();
    if (threadIdx.y > 0) return;
    Partial others[MERGE_PARTS - 1];
    UNROLL for (int part = 1; part < MERGE_PARTS; part++) others[part - 1] = parts[part * blockDim.x];
    join(joined, others);

    Floats4 quad = {};
    UNROLL for (int i = 0; i < 4; i++) {
        if (splits > 0) quad.at[i] = joined.sum.at[i] / joined.total * (a.gates ? sigmoid(gates.at[i]) : 1.0f);
    }
    store_activations(a.out, row, column, quad);
}
