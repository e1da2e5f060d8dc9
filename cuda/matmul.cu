// Matmul on the tensor cores for any number of rows, and the decoding of single rows of weights.
//
// A warp multiplies one tile of 16 outputs by up to 32 rows over one *split* of the inputs. The
// warps of a split are a team, which shares its activations in shared memory. Rows are independent
// columns of the tensor cores, and the splits follow from the shape, so width changes no bit.
//
// A prompt is bound by what its blocks copy from the second cache. So the wide kernel has twice the rows
// and one large team, which takes the splits in turn and adds them up in the same order.
//
// Experts have one split, and add up in the order of the host's kernels, so either side can run one.
//
// The main loop reads only shared memory: on an H100 a plain load waits behind the copies in flight.
#include "matmul_outputs.cuh"
#include "weights.cuh"

// A bit for each line of a record that the assembler must not start early, or it spills on some card.
template <class F, int GROUPS> constexpr int HELD_LINES = GROUPS > 1 && !F::HAS_SECOND_TERM ? 0b0100 : 0;
template <int GROUPS> constexpr int HELD_LINES<Q4_K, GROUPS> = GROUPS == WIDE_GROUPS ? 0b0100 : 0;
template <> constexpr int HELD_LINES<Q4_0, 2> = 0b1010;
template <> constexpr int HELD_LINES<IQ3_S, 2> = 0b1000;
template <> constexpr int HELD_LINES<NVFP4, 2> = 0b1000;

// Adds one record times `GROUPS` pieces of rounded activations. Minimums take one step of the tensor
// cores, whose rounding no host can follow, unless they go `IN_ORDER`.
template <class F, int GROUPS, bool IN_ORDER>
DEVICE void add_quantized(Floats4 (&sums)[GROUPS], Ptr<const u8> record, Ptr<const u8> x, Ptr<const u8> codebook) {
    typedef typename F::Scales Scales;
    const int lane = threadIdx.x, g = lane / 4, t = lane % 4;
    const auto codes = F::codes(record, codebook);
    const Scales scales[2] = {Scales(record + F::SCALES, g), Scales(record + F::SCALES, g + 8)};

    if constexpr (Scales::HAS_MINS && !IN_ORDER) {
        Floats2 upper = scales[0].mins(t), lower = scales[1].mins(t);
        Words4 mins = {bits_of(upper.at[0]), bits_of(lower.at[0]), bits_of(upper.at[1]), bits_of(lower.at[1])};
        UNROLL for (int k = 0; k < GROUPS; k++) {
            Words2 totals = as<const Words2>(x + k * ROUNDED_BYTES + ROUNDED_SUMS)[lane];
            mma_tf32(sums[k], mins, totals.at[0], totals.at[1]);
        }
    }

    // An integer added to the bits of 1.5 * 2^23 units makes a float that many units larger, so a
    // dot product needs no conversion. Scales have few bits, and taking the bias off is exact.
    const float biases[2] = {12582912.0f * F::unit(0), 12582912.0f * F::unit(1)};
    const Words2 start = {bits_of(biases[0]), bits_of(biases[1])};
    constexpr int WORDS = Scales::GROUP / 16;
    UNROLL for (int line = 0; line < 4; line++) {
        // Never taken, but the assembler moves no work across a branch.
        if (((IN_ORDER && GROUPS > 1 ? 0b0100 : HELD_LINES<F, GROUPS>) >> line & 1) && blockDim.x != WARP) return;
        Words4 weights[4 / WORDS] = {};
        float scale[4 / WORDS][2];
        UNROLL for (int n = 0; n < 4 / WORDS; n++) {
            UNROLL for (int i = 0; i < 2 * WORDS; i++) weights[n].at[i] = codes.operand(8 * line + 2 * WORDS * n + i);
            UNROLL for (int lower = 0; lower < 2; lower++) scale[n][lower] = scales[lower].at(4 * line / WORDS + n);
        }
        Floats2 mins[2] = {};
        if constexpr (IN_ORDER) {
            UNROLL for (int lower = 0; lower < 2; lower++) mins[lower] = scales[lower].mins(line);
        }
        UNROLL for (int k = 0; k < GROUPS; k++) {
            const Words4 inputs = as<const Words4>(x + k * ROUNDED_BYTES)[line * WARP + lane];
            const Floats4 input_scales = as<const Floats4>(x + k * ROUNDED_BYTES + ROUNDED_SCALES)[line * 4 + t];
            Words2 totals[2] = {};
            if constexpr (IN_ORDER) {
                UNROLL for (int r = 0; r < 2; r++) totals[r] = as<const Words2>(x + k * ROUNDED_BYTES + ROUNDED_SUMS)[(2 * t + r) * 4 + line];
            }
            Floats4 scaled = {};
            UNROLL for (int n = 0; n < 4 / WORDS; n++) {
                const int word = n * WORDS;
                Words4 dots = mma_bytes<Scales::GROUP, F::CENTRED>(weights[n], inputs.at[word], inputs.at[word + WORDS - 1], start);
                UNROLL for (int i = 0; i < 4; i++) {
                    const float biased = float_of(dots.at[i]), own = scale[n][i / 2];
                    // Two groups of 16 share an input's scale.
                    scaled.at[i] = word % 2 ? fmaf(biased - biases[i / 2], own, scaled.at[i]) : fmaf(biased, own, own * -biases[i / 2]);
                    if ((word + WORDS) % 2) continue;
                    sums[k].at[i] = fmaf(scaled.at[i], input_scales.at[(word & 2) + i % 2], sums[k].at[i]);
                    if constexpr (IN_ORDER) sums[k].at[i] = fmaf(float_of(totals[i % 2].at[n] - SUM_ROUNDING), mins[i / 2].at[n], sums[k].at[i]);
                }
            }
        }
    }
    if constexpr (F::HAS_SECOND_TERM) {
        // Keeps the terms apart. Sharing their loads, or starting this one early, would spill.
        if (blockDim.x != WARP) return;
        sync_warp();
        add_quantized<typename F::SecondTerm, GROUPS, false>(sums, record, x, codebook);
    }
}

// What the tensor cores drop from a float.
DEVICE u32 below_tf32(float x) { return bits_of(x - float_of(bits_of(x) & 0xFFFFE000)); }

// Adds one record times `GROUPS` pieces of floats. Each factor goes in two parts, which keeps about
// 21 bits. A step is summed apart, because the tensor cores truncate their sums.
template <class F, int GROUPS>
DEVICE void add_floats(Floats4 (&sums)[GROUPS], Ptr<const u8> record, Ptr<const u8> x) {
    Floats4 step[GROUPS] = {};
    UNROLL for (int line = 0; line < 4; line++) {
        const Floats4 rows[2] = {F::values(record, line, 0), F::values(record, line, 1)};
        UNROLL for (int k = 0; k < GROUPS; k++) {
            Floats4 inputs = as<const Floats4>(x + k * FLOAT_BYTES)[line * WARP + threadIdx.x];
            UNROLL for (int at = 0; at < 4; at += 2) {
                Words4 high, low;
                UNROLL for (int i = 0; i < 4; i++) {
                    high.at[i] = bits_of(rows[i % 2].at[at + i / 2]);
                    low.at[i] = below_tf32(rows[i % 2].at[at + i / 2]);
                }
                float first = inputs.at[at], second = inputs.at[at + 1];
                if (!F::FITS_TF32) mma_tf32(step[k], low, bits_of(first), bits_of(second));
                mma_tf32(step[k], high, below_tf32(first), below_tf32(second));
                mma_tf32(step[k], high, bits_of(first), bits_of(second));
            }
        }
    }
    UNROLL for (int k = 0; k < GROUPS; k++) {
        UNROLL for (int i = 0; i < 4; i++) sums[k].at[i] += step[k].at[i];
    }
}

// The grid is (rows, outputs), so that blocks which read the same weights run together. A block is
// (lanes, at least 3 tiles, teams).
template <class F, int GROUPS, bool IN_ORDER = false> DEVICE void matmul(const MatmulArgs& a) {
    constexpr bool IS_WIDE = GROUPS == WIDE_GROUPS;
    if (a.order != ORDER_FIRST) let_next_kernel_start();
    // How far past `weights` its matrix starts.
    u64 home = 0;
    if (a.batches) {
        wait_for_earlier_kernels();
        const ExpertBatch batch = a.batches[blockIdx.x];
        if (batch.rows == 0) return;
        home = a.homes ? a.homes[batch.expert] : (u64)batch.expert * (a.parts[0].outputs / TILE_OUTPUTS) * a.steps * F::RECORD;
        if (home == ON_HOST) return;
    }
    const int lane = threadIdx.x, member = uniform(threadIdx.y), members = blockDim.y, split = uniform(threadIdx.z);
    const bool gated = a.mode == MATMUL_GATE;
    const Place place(a, member);
    const MatmulPart& part = place.part;
    const int tile = place.first_tile + (gated ? member / 4 * 2 + member % 2 : member);
    const bool has_tile = tile * TILE_OUTPUTS < part.outputs;
    const int first_step = split * a.steps / (int)blockDim.z;
    const int steps = (split + 1) * a.steps / (int)blockDim.z - first_step;

    // After any codebook comes each team's ring of stages, each holding a step's activations and then
    // every member's record. Each member copies its record and a share of the activations.
    constexpr int INPUT_BYTES = GROUPS * F::INPUT_BYTES, INPUT_LINES = INPUT_BYTES / LINE_BYTES;
    const int stage_bytes = INPUT_BYTES + members * F::RECORD, ring_bytes = a.stages * stage_bytes;
    const int first_line = uniform(member * INPUT_LINES / members);
    const int lines = uniform((member + 1) * INPUT_LINES / members - first_line);
    const Ptr<u8> inputs = uniform_shared(shared_memory() + (F::CODEBOOK_BYTES + split * ring_bytes));
    const Ptr<u8> share = uniform_shared(inputs + first_line * LINE_BYTES) + lane * 16;
    const Ptr<u8> record = uniform_shared(inputs + (INPUT_BYTES + member * F::RECORD));
    Ptr<const u8> weights = part.weights + (home + ((u64)tile * a.steps + first_step) * F::RECORD + lane * 16);
    Ptr<const u8> x = a.x + ((u64)first_step * a.groups + blockIdx.x * GROUPS) * F::INPUT_BYTES;
    x = x + (first_line * LINE_BYTES + lane * 16);
    auto fetch_record = [&](int stage) {
        const Ptr<u8> to = record + (stage + lane * 16);
        UNROLL for (int at = 0; at < F::RECORD; at += LINE_BYTES) {
            copy_if(has_tile && (at + LINE_BYTES <= F::RECORD || lane * 16 < F::RECORD - at), to + at, weights + at);
        }
        weights = weights + F::RECORD;
    };
    auto fetch_inputs = [&](int stage) {
        UNROLL for (int line = 0; (IS_WIDE ? WIDE_TILES : 3) * line < INPUT_LINES; line++) {
            copy_if(line < lines, share + stage + line * LINE_BYTES, x + line * LINE_BYTES);
        }
        x = x + a.groups * F::INPUT_BYTES;
    };

    if constexpr (F::CODEBOOK_BYTES > 0) {
        NO_UNROLL for (int at = 16 * lane + (split * members + member) * LINE_BYTES; at < F::CODEBOOK_BYTES; at += blockDim.z * members * LINE_BYTES) {
            copy_if(true, shared_memory() + at, a.codebook + at);
        }
        commit_copies();
    }
    NO_UNROLL for (int i = 0; i < min(a.stages - 1, steps); i++) fetch_record(i * stage_bytes);
    if constexpr (F::CODEBOOK_BYTES > 0) {
        wait_for_copies<0>();
        sync_block();
    }
    if (a.order != ORDER_BESIDE) wait_for_earlier_kernels();
    if (a.order == ORDER_FIRST) let_next_kernel_start();
    NO_UNROLL for (int i = 0; i < a.stages - 1; i++) {
        if (i < steps) fetch_inputs(i * stage_bytes);
        commit_copies();
    }

    // The waits for the rows' scales, and for the old outputs, hide behind the first copies.
    NO_UNROLL for (int k = split * members + member; a.norm.squares && k < GROUPS; k += warp_count()) {
        const Floats4 scales = end_norm(a.norm, blockIdx.x * GROUPS + k);
        if (lane < 2) as<Floats4>(shared_memory() + a.row_scales_at)[2 * k + lane] = scales;
    }
    Floats4 sums[GROUPS] = {};
    if (a.mode == MATMUL_ADD && split == 0) {
        UNROLL for (int k = 0; k < GROUPS; k++) {
            UNROLL for (int i = 0; i < 4; i++) {
                int row = (blockIdx.x * GROUPS + k) * GROUP_ROWS + lane % 4 * 2 + i % 2;
                int output = tile * TILE_OUTPUTS + i / 2 * 8 + lane / 4;
                if (row >= a.rows || output >= part.outputs) continue;
                sums[k].at[i] = part.out[(u64)row * part.outputs + output] * part.inverse_scale;
            }
        }
    }

    // Minus zero changes no bit of what it is added to.
    Floats4 totals[GROUPS];
    UNROLL for (int i = 0; i < 4 * GROUPS; i++) totals[i / 4].at[i % 4] = -0.0f;
    int splits_done = 0, split_end = a.steps / a.splits;

    int stage = 0, free_stage = ring_bytes - stage_bytes;
    NO_UNROLL for (int left = steps; left > 0; left--) {
        if (a.stages == 2) wait_for_copies<0>();
        else wait_for_copies<1>();
        sync_team(split, members * WARP);
        if (left >= a.stages) {
            fetch_inputs(free_stage);
            fetch_record(free_stage);
        }
        commit_copies();
        if (has_tile) {
            if constexpr (F::IS_FLOAT) add_floats<F>(sums, record + stage, inputs + stage);
            else add_quantized<F, GROUPS, IN_ORDER>(sums, record + stage, inputs + stage, shared_memory());
        }
        if (IS_WIDE && steps - left + 1 == split_end) {
            UNROLL for (int i = 0; i < 4 * GROUPS; i++) {
                totals[i / 4].at[i % 4] += sums[i / 4].at[i % 4] * part.scale;
                sums[i / 4].at[i % 4] = 0.0f;
            }
            split_end = (++splits_done + 1) * a.steps / a.splits;
        }
        free_stage = stage;
        stage = stage + stage_bytes == ring_bytes ? 0 : stage + stage_bytes;
    }
    if constexpr (IS_WIDE) finish(a, totals);
    else finish(a, sums);
    // The next kernel waits only for this one.
    if (a.order == ORDER_BESIDE) wait_for_earlier_kernels();
}

// This lane's four of the sixteen weights of `output` that `sixteen` numbers.
template <class F> DEVICE Floats4 decode_quantized(Ptr<const u8> record, Ptr<const u8> codebook, int output, int sixteen) {
    const bool lower = output >= 8;
    const auto codes = F::codes(record, codebook);
    const typename F::Scales scales(record + F::SCALES, output);
    u32 word = lower ? codes.operand(2 * sixteen + 1) : codes.operand(2 * sixteen);
    float scale = scales.at(sixteen * 16 / F::Scales::GROUP) * (lower ? F::unit(1) : F::unit(0));
    Floats4 quad;
    UNROLL for (int i = 0; i < 4; i++) {
        u8 code = word >> 8 * i;
        quad.at[i] = scale * (F::CENTRED ? (float)(signed char)code : (float)code);
        if constexpr (F::Scales::HAS_MINS) quad.at[i] += scales.mins(sixteen / 4).at[sixteen / 2 % 2];
        if constexpr (F::HAS_SECOND_TERM) quad.at[i] += decode_quantized<typename F::SecondTerm>(record, codebook, output, sixteen).at[i];
    }
    return quad;
}

// The grid is (rows, steps), and a block is one warp, of which four lanes hold the wanted output.
template <class F> DEVICE void decode_rows(const DecodeArgs& a) {
    begin_kernel();
    const int row = blockIdx.x, step = blockIdx.y, t = lane_id() % 4;
    const u32 id = a.ids[row * a.id_stride];
    const bool lower = id % TILE_OUTPUTS >= 8;
    if (lane_id() / 4 != (int)(id % 8)) return;
    Ptr<const u8> record = a.weights + ((u64)(id / TILE_OUTPUTS) * gridDim.y + step) * F::RECORD;
    UNROLL for (int sixteen = 0; sixteen < F::STEP / 16; sixteen++) {
        Floats4 quad;
        if constexpr (F::IS_FLOAT) {
            quad = lower ? F::values(record, sixteen, 1) : F::values(record, sixteen, 0);
        } else {
            quad = decode_quantized<F>(record, a.codebook, id % TILE_OUTPUTS, sixteen);
        }
        UNROLL for (int i = 0; i < 4; i++) quad.at[i] *= a.scale;
        store_quad(a.out.values, a.out.columns, row, step * F::STEP + sixteen * 16 + 4 * t, quad);
    }
}

// A block has at most 384 threads. A higher bound leaves registers for the 20 warps that a narrow
// pass wants on an SM, where the format allows that without a spill.
template <class F, int GROUPS>
constexpr int MOST_THREADS = GROUPS > 2 ? 384 : F::CODEBOOK_BYTES > 0 || (GROUPS == 2 && (F::BITS < 4 || F::BITS == 6)) ? 512 : 640;
template <> constexpr int MOST_THREADS<Q5_0, 2> = 512;

#define KERNELS_FOR(F, ...)                                                          \
    KERNEL(matmul_8_##F, MatmulArgs, (MOST_THREADS<F, 1>), 1) { matmul<F, 1>(a); }   \
    KERNEL(matmul_16_##F, MatmulArgs, (MOST_THREADS<F, 2>), 1) { matmul<F, 2>(a); }  \
    KERNEL(matmul_32_##F, MatmulArgs, (MOST_THREADS<F, 4>), 1) { matmul<F, 4>(a); }  \
    KERNEL(decode_rows_##F, DecodeArgs, WARP, 1) { decode_rows<F>(a); }

#ifdef FORMAT
#define EXPANDED(F) KERNELS_FOR(F, )
EXPANDED(FORMAT)
#else
EACH_FORMAT(KERNELS_FOR)
#endif

// For experts whose format has minimums, as `FORMATS_WITH_MINS` in matmul.rs says.
#define IN_ORDER_KERNELS_FOR(F)                                             \
    KERNEL(in_order_8_##F, MatmulArgs, 512, 1) { matmul<F, 1, true>(a); }   \
    KERNEL(in_order_16_##F, MatmulArgs, 512, 1) { matmul<F, 2, true>(a); }  \
    KERNEL(in_order_32_##F, MatmulArgs, 384, 1) { matmul<F, 4, true>(a); }
#if !defined(FORMAT) || defined(IS_Q4_1)
IN_ORDER_KERNELS_FOR(Q4_1)
#endif
#if !defined(FORMAT) || defined(IS_Q5_1)
IN_ORDER_KERNELS_FOR(Q5_1)
#endif
#if !defined(FORMAT) || defined(IS_Q4_K)
IN_ORDER_KERNELS_FOR(Q4_K)
#endif
#if !defined(FORMAT) || defined(IS_Q5_K)
IN_ORDER_KERNELS_FOR(Q5_K)
#endif

// Only the formats that make up the usual files have a wide kernel, as `WIDE_FORMATS` in matmul.rs says.
#define WIDE_KERNEL_FOR(F) \
    KERNEL(matmul_64_##F, MatmulArgs, WIDE_TILES * WARP, 1) { matmul<F, WIDE_GROUPS>(a); }
#if !defined(FORMAT) || defined(IS_Q4_K)
WIDE_KERNEL_FOR(Q4_K)
#endif
#if !defined(FORMAT) || defined(IS_Q5_K)
WIDE_KERNEL_FOR(Q5_K)
#endif
#if !defined(FORMAT) || defined(IS_Q6_K)
WIDE_KERNEL_FOR(Q6_K)
#endif
#if !defined(FORMAT) || defined(IS_IQ4_XS)
WIDE_KERNEL_FOR(IQ4_XS)
#endif
