// Folds attention's splits, and rounds the result for the output matrix.
#include "activations.cuh"
#include "splits.cuh"

// The grid is (rows, runs of 256 columns), and a thread takes four columns.
KERNEL(merge_splits, AttendArgs, ROUNDED_STEP / 4, 1) {
    begin_kernel();
    const int column = blockIdx.y * ROUNDED_STEP + 4 * threadIdx.x, d = a.kv.head_dim;
    const RowInfo row = a.tables.rows[blockIdx.x];
    const SegmentInfo segment = a.tables.segments[row.segment];
    int splits = split_of(a, last_seen(a, segment, row.position) / TILE) + 1 - split_of(a, first_seen_tile(a, segment.committed));
    if (segment.is_folded) splits = 1;
    if (a.kv.format == KV_F32) splits = F32_SPLITS;

    Floats4 sum = {};
    if (column < a.out.columns) {
        const u64 partial = first_partial(a, segment, row.node, column / d);
        Floats4 gates = {};
        if (a.gates) gates = load_quad(a.gates, a.out.columns, blockIdx.x, column);
        float top = NO_SCORE, total = 0.0f;
        // A batch of loads shares one wait.
        constexpr int BATCH = 16;
        NO_UNROLL for (int first = 0; first < splits; first += BATCH) {
            Floats2 totals[BATCH];
            Floats4 sums[BATCH];
            UNROLL for (int k = 0; k < BATCH; k++) {
                const u64 at = partial + min(first + k, splits - 1) * a.heads;
                totals[k] = as<Floats2>(a.totals)[at];
                sums[k] = as<Floats4>(a.sums + (at * a.padded_dim + column % d))[0];
            }
            UNROLL for (int k = 0; k < BATCH; k++) {
                const Fold fold(top, first + k < splits ? totals[k].at[0] : minus_infinity());
                top = fold.top;
                total = fold(total, totals[k].at[1]);
                UNROLL for (int i = 0; i < 4; i++) sum.at[i] = fold(sum.at[i], sums[k].at[i]);
            }
        }
        UNROLL for (int i = 0; i < 4; i++) sum.at[i] = sum.at[i] / total * (a.gates ? sigmoid(gates.at[i]) : 1.0f);
    }
    store_activations(a.out, blockIdx.x, column, sum);
}
