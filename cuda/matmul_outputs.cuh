// Which outputs a block of a matmul has, and what becomes of its sums.
#pragma once

#include "deferred_norm.cuh"

// A gated block has quartets of members: two tiles of the gate, and the same two of the up matrix.
DEVICE bool is_up(int member) { return member / 2 % 2 == 1; }

// The matrix of a block, or in a gated block of its `member`, and the block's first tile there.
struct Place {
    MatmulPart part;
    int first_tile;

    DEVICE Place(const MatmulArgs& a, int member) : part(a.parts[0]) {
        // Made afresh after the main loop, and `uniform` stops the compiler from keeping the first.
        const int block = uniform(blockIdx.y);
        UNROLL for (int i = 1; i < MOST_PARTS; i++) {
            if (a.mode == MATMUL_GATE ? i == (int)is_up(member) : block >= a.parts[i].first_block) part = a.parts[i];
        }
        first_tile = (block - part.first_block) * (a.mode == MATMUL_GATE ? blockDim.y / 2 : blockDim.y);
    }
};

// A block's sums in shared memory, as [team][row][output].
template <int ROWS> struct Partials {
    // The padding spreads rows over the banks.
    const int stride = blockDim.y * TILE_OUTPUTS + 4;

    DEVICE Ptr<float> at(int team, int row, int output) const {
        return as<float>(shared_memory()) + ((team * ROWS + row) * stride + output);
    }

    // Four outputs, with their splits added in order.
    DEVICE Floats4 total(const MatmulArgs& a, int row, int output) const {
        Floats4 quad = as<Floats4>(at(0, row, output))[0];
        NO_UNROLL for (int team = 1; team < (int)blockDim.z; team++) {
            const Floats4 more = as<Floats4>(at(team, row, output))[0];
            UNROLL for (int i = 0; i < 4; i++) quad.at[i] += more.at[i];
        }
        const float scale = a.norm.squares ? as<float>(shared_memory() + a.row_scales_at)[row] : 1.0f;
        UNROLL for (int i = 0; i < 4; i++) quad.at[i] *= scale;
        return quad;
    }
};

DEVICE int warp_id() { return threadIdx.z * blockDim.y + threadIdx.y; }
DEVICE int warp_count() { return blockDim.z * blockDim.y; }

// In this and the next, a warp takes 32 columns of four rows. A lane past the last row repeats it.
template <int ROWS> DEVICE void store_gated(const MatmulArgs& a, int rows, int first_output) {
    const Partials<ROWS> partials = {};
    const int lane = threadIdx.x, quartets = blockDim.y / 4;
    NO_UNROLL for (int task = warp_id(); task < quartets * divide_up(rows, 4); task += warp_count()) {
        const int row = min(task / quartets * 4 + lane / 8, rows - 1), first = task % quartets * 32, own = lane % 8 * 4;
        Floats4 gate = partials.total(a, row, 2 * first + own), quad = partials.total(a, row, 2 * first + 32 + own);
        UNROLL for (int i = 0; i < 4; i++) quad.at[i] *= silu(gate.at[i]);
        store_activations(a.next.out, blockIdx.x * ROWS + row, first_output + first + own, quad);
    }
}

// With an odd number of tiles, two blocks share 32 columns. The one that comes second rounds them.
template <int ROWS> DEVICE void store_and_start_norm(const MatmulArgs& a, int rows, int first_output) {
    const Partials<ROWS> partials = {};
    const int lane = threadIdx.x, outputs = blockDim.y * TILE_OUTPUTS, runs = divide_up(outputs, 32);
    const int columns = a.next.out.columns, first_row = blockIdx.x * ROWS;
    NO_UNROLL for (int task = warp_id(); task < runs * divide_up(rows, 4); task += warp_count()) {
        const int four = task / runs * 4, row = min(four + lane / 8, rows - 1);
        const int first = (first_output / 32 + task % runs) * 32, column = first + lane % 8 * 4;
        if (first >= step_padded(columns)) continue;
        const Floats4 gain = load_quad(a.next.gain, columns, 0, column);
        const bool is_own = column >= first_output && column < first_output + outputs;
        Floats4 quad = {};
        if (is_own && column < columns) {
            quad = partials.total(a, row, column - first_output);
            store_quad(a.parts[0].out, columns, first_row + row, column, quad);
        }
        if (first < first_output || first + 32 > first_output + outputs) {
            const Ptr<u32> counter = a.arrivals + ((u64)(first_row + four) / 4 * (step_padded(columns) / 32) + first / 32);
            sync_warp();
            if (shuffle(lane == 0 ? arrive(counter, 2) : 0, 0) == 0) continue;
            sync_warp();
            if (!is_own) quad = load_quad(a.parts[0].out, columns, first_row + row, column);
        }
        start_norm(a.next, first_row + row, column, quad, gain);
    }
}

// Writes the block's outputs. The wide kernel's sums have their matrix's scale already.
template <int GROUPS> DEVICE void finish(const MatmulArgs& a, const Floats4 (&sums)[GROUPS]) {
    constexpr int ROWS = GROUPS * GROUP_ROWS;
    const Place place(a, threadIdx.y);
    const Partials<ROWS> partials = {};
    const int lane = threadIdx.x, team = threadIdx.z, first_output = place.first_tile * TILE_OUTPUTS;
    int rows = min(ROWS, a.rows - (int)blockIdx.x * ROWS);
    float scale = GROUPS == WIDE_GROUPS ? 1.0f : place.part.scale;
    if (a.batches) {
        const ExpertBatch batch = a.batches[blockIdx.x];
        rows = batch.rows;
        scale *= (a.mode == MATMUL_GATE && is_up(threadIdx.y) ? a.expert_scales[1] : a.expert_scales[0])[batch.expert];
    }
    sync_block();
    UNROLL for (int k = 0; k < GROUPS; k++) {
        UNROLL for (int i = 0; i < 4; i++) {
            const int row = k * GROUP_ROWS + lane % 4 * 2 + i % 2, output = threadIdx.y * TILE_OUTPUTS + i / 2 * 8 + lane / 4;
            partials.at(team, row, output)[0] = sums[k].at[i] * scale;
        }
    }
    sync_block();
    if (a.mode == MATMUL_GATE) return store_gated<ROWS>(a, rows, first_output);
    if (a.next.gain) return store_and_start_norm<ROWS>(a, rows, first_output);
    NO_UNROLL for (int row = team * 8 + lane / 4; row < rows; row += blockDim.z * 8) {
        const int output = threadIdx.y * TILE_OUTPUTS + lane % 4 * 4;
        store_quad(place.part.out, place.part.outputs, blockIdx.x * ROWS + row, first_output + output, partials.total(a, row, output));
    }
}
