// The coupled sampler, for every node of a tree at once. crates/verify defines what it computes.
#include "select.cuh"

// Applies bias and penalties to a copy of the logits. The grid is (rows). A node's text is the
// sequence so far and its own ancestors below the root.
KERNEL(adjust_logits, SampleArgs, ROW_THREADS, 1) {
    begin_kernel();
    const Draw draw = a.draws[blockIdx.x];
    Ptr<float> logits = as<float>(a.logits.values) + (u64)blockIdx.x * a.logits.vocab;
    for (int i = threadIdx.x; i < draw.adjustments; i += ROW_THREADS) {
        const Adjustment entry = a.adjustments[draw.first_adjustment + i];
        int count = entry.count;
        for (int row = blockIdx.x; a.draws[row].parent >= 0; row = a.draws[row].parent) {
            count += a.draws[row].token == entry.token;
        }
        float logit = logits[entry.token] + entry.bias;
        if (entry.is_seen || count > 0) logit = logit > 0.0f ? logit / draw.repetition_penalty : logit * draw.repetition_penalty;
        if (count > 0) logit -= draw.presence_penalty + draw.frequency_penalty * (float)count;
        logits[entry.token] = logit;
    }
}

// The grid is (rows, runs of chunks), with a warp for each chunk.
KERNEL(summarize_logits, Logits, ROW_THREADS, 1) {
    begin_kernel();
    const int chunk = blockIdx.y * (ROW_THREADS / WARP) + threadIdx.x / WARP, first = chunk * a.chunk_len;
    if (first >= a.vocab) return;
    u64 best = 0;
    bool has_nan = false;
    for (int at = first + 4 * lane_id(); at < first + a.chunk_len; at += 4 * WARP) {
        const Floats4 quad = load_quad(a.values, a.vocab, blockIdx.x, at, minus_infinity());
        UNROLL for (int i = 0; i < 4; i++) {
            best = Largest()(best, key_of(quad.at[i], at + i));
            has_nan |= quad.at[i] != quad.at[i];
        }
    }
    const ChunkSummary summary = {reduce_lanes(best, Largest()), vote(has_nan) != 0};
    if (lane_id() == 0) a.summaries[(u64)blockIdx.x * MOST_CHUNKS + chunk] = summary;
}

// Philox4x32-10: the random words of the four tokens from `first`.
DEVICE Words4 random_words(const Draw& draw, u32 first) {
    u32 a = first / 4, b = draw.position, c = draw.choice, d = 0, key[2] = {(u32)draw.seed, (u32)(draw.seed >> 32)};
    UNROLL for (int round = 0; round < 10; round++) {
        const u64 left = (u64)a * 0xD2511F53, right = (u64)c * 0xCD9E8D57;
        a = (u32)(right >> 32) ^ b ^ key[0];
        b = (u32)right;
        c = (u32)(left >> 32) ^ d ^ key[1];
        d = (u32)left;
        key[0] += 0x9E3779B9;
        key[1] += 0xBB67AE85;
    }
    return {a, b, c, d};
}

DEVICE u32 word_at(Words4 words, int i) { return i < 2 ? (i ? words.at[1] : words.at[0]) : i == 2 ? words.at[2] : words.at[3]; }

// Score plus noise, lifted above 0 so that its bits order as it does. No token below 0 can win.
DEVICE double noisy(float score, u32 word) {
    return fmax(0.0, 64.0 + ((double)score - log(-log1p(-((double)word + 0.5) / 4294967296.0))));
}

// The key of the token with the largest score plus noise, among those with keys of `least` or more.
DEVICE u64 noisy_argmax(const LogitRow& row, const Draw& draw, u64 best, u64 least) {
    const float top = logit_of(best);
    u64 winner = best;
    double lead = noisy(0.0f, word_at(random_words(draw, token_of(best) & ~3u), token_of(best) % 4));
    float rough_lead = (float)lead - 64.0f;
    row.visit_quads(least, [&](int first, Floats4 quad) {
        const Words4 words = random_words(draw, first);
        NO_UNROLL for (int i = 0; i < 4; i++) {
            const float logit = i < 2 ? (i ? quad.at[1] : quad.at[0]) : i == 2 ? quad.at[2] : quad.at[3];
            const float score = (logit - top) / draw.temperature;
            // To win, a token's uniform value must be below exp(score - lead). Testing that with a
            // margin for rounding leaves only a handful of tokens to take logarithms for.
            if (!((float)(word_at(words, i) >> 8) < expf(score - rough_lead) * (1.01f * 16777216.0f))) continue;
            const u64 key = key_of(logit, first + i);
            if (key < least || !(score > draw.least_score)) continue;
            const double total = noisy(score, word_at(words, i));
            if (total > lead || (total == lead && token_of(key) < token_of(winner))) {
                winner = key;
                lead = total;
                rough_lead = (float)lead - 64.0f;
            }
        }
    });
    const u64 lead_bits = double_bits(lead);
    const bool leads = lead_bits == reduce_block(lead_bits, Largest());
    // Swapping a key's halves orders by the lower id.
    const u64 swapped = reduce_block(leads ? winner << 32 | winner >> 32 : (u64)0, Largest());
    return swapped << 32 | swapped >> 32;
}

// The grid is (rows).
KERNEL(sample, SampleArgs, MOST_CHUNKS, 1) {
    begin_kernel();
    const Draw draw = a.draws[blockIdx.x];
    const LogitRow row(a.logits, blockIdx.x);
    const u64 best = reduce_block(row.own.has_nan ? ~(u64)0 : row.own.best, Largest());
    const float top = logit_of(best);
    u32 token = best == 0 ? ALL_BANNED : !(top < -minus_infinity()) ? NOT_FINITE : token_of(best);

    if (token < ALL_BANNED && draw.temperature != 0.0f) {
        auto mass_from = [&](u64 least) {
            return row.sum<float>(least, [&](float logit) { return expf((logit - top) / draw.temperature); });
        };
        u64 least = draw.top_k > 0 ? row.cut_for(draw.top_k) : 1;
        const float nucleus = draw.top_p < 1.0f ? draw.top_p * mass_from(least) : 0.0f;
        // The winner among a superset of the nucleus is the winner in the nucleus, if it lies there.
        // If not, neither does any token at or below it, and the next round leaves them out.
        NO_UNROLL for (;;) {
            const u64 winner = noisy_argmax(row, draw, best, least);
            token = token_of(winner);
            least = (winner | 0xFFFFFFFF) + 1;
            if (draw.top_p >= 1.0f || least > best || mass_from(least) < nucleus) break;
        }
    }
    if (threadIdx.x == 0) a.tokens[blockIdx.x] = token;
}
