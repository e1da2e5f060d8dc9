//! The files of the Qwens, which mix recurrent layers with attention.

use super::{Sizes, Synthetic};
use crate::Mix;

/// Qwen4's residual streams, and the width between the matrices that gate them.
const STREAMS: [usize; 2] = [4, 320];
/// The heads of its indexer, and their channels.
const INDEXER: [usize; 2] = [4, 128];
const NGRAM_HEADS: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Dense,
    Mixture,
    /// A mixture with several streams, sparse attention and n-grams.
    Qwen4,
}

impl Synthetic {
    pub(super) fn hybrid(kind: Kind, sizes: Sizes, mix: Mix) -> Synthetic {
        let (hidden, [heads, _, d]) = (sizes.hidden, sizes.heads);
        let (architecture, key_heads, sharers) = match kind {
            Kind::Dense => ("qwen35", (hidden / 320).max(2), 3),
            Kind::Mixture => ("qwen35moe", hidden / 128, 2),
            Kind::Qwen4 => ("qwen4exp", hidden / 128, 2),
        };
        let value_heads = sharers * key_heads;
        let mut file = (Synthetic::new(architecture, sizes, mix).with_tables(sizes))
            .numbers(&[
                ("ssm.conv_kernel", 4),
                ("ssm.state_size", 128),
                ("ssm.group_count", key_heads),
            ])
            .numbers(&[("ssm.time_step_rank", value_heads), ("ssm.inner_size", 128 * value_heads)])
            .numbers(&[("full_attention_interval", 4), ("rope.dimension_count", d / 4)]);
        let sections = [d / 8 - 2 * (d / 24), d / 24, d / 24, 0].map(|pairs| pairs as i32);
        file.keys =
            file.keys.integers(&format!("{architecture}.rope.dimension_sections"), &sections);
        // 8 of 256 at the published size.
        let (experts, chosen) = (hidden / 8, (hidden / 256).max(2));
        if kind != Kind::Dense {
            file.chosen = chosen;
            file = file.numbers(&[
                ("expert_count", experts),
                ("expert_used_count", chosen),
                ("expert_feed_forward_length", sizes.mlp),
                ("expert_shared_feed_forward_length", sizes.mlp),
            ]);
        }
        for layer in 0..sizes.layers {
            if kind != Kind::Qwen4 {
                file.add_norms(layer, hidden, &["attn_norm", "post_attention_norm"]);
            }
            match kind {
                Kind::Dense => file.add_mlp(layer, sizes, ""),
                _ => file.add_experts(layer, sizes, experts),
            }
            match layer % 4 {
                3 => file.add_attention(layer, sizes, 2 * heads),
                _ => file.add_recurrent(layer, hidden, [key_heads, value_heads]),
            }
        }
        match kind {
            Kind::Qwen4 => file.with_streams(sizes).with_indexers(sizes).with_ngrams(hidden),
            _ => file,
        }
    }

    fn add_recurrent(&mut self, layer: usize, hidden: usize, [key_heads, value_heads]: [usize; 2]) {
        let name = |name: &str| format!("blk.{layer}.{name}");
        let channels = 128 * (2 * key_heads + value_heads);
        for (matrix, outputs) in [
            ("attn_qkv", channels),
            ("attn_gate", 128 * value_heads),
            ("ssm_beta", value_heads),
            ("ssm_alpha", value_heads),
        ] {
            self.matrix(&(name(matrix) + ".weight"), outputs, hidden);
        }
        self.matrix(&name("ssm_out.weight"), hidden, 128 * value_heads);
        self.vector(&name("ssm_conv1d.weight"), &[channels, 4]);
        self.vector(&name("ssm_a"), &[value_heads]);
        self.vector(&name("ssm_dt.bias"), &[value_heads]);
        self.vector(&name("ssm_norm.weight"), &[128]);
    }

    fn with_streams(mut self, sizes: Sizes) -> Synthetic {
        let [count, rank] = STREAMS;
        self.tensors.retain(|(name, ..)| name != "output_norm.weight");
        let in_layer = |layer| {
            ["attn", "ffn"].map(|side| (format!("blk.{layer}.hc_{side}"), "down_inject", count))
        };
        let last = ("output_hc".to_owned(), "down", 0);
        for (stem, down, shares) in (0..sizes.layers).flat_map(in_layer).chain([last]) {
            self.vector(&format!("{stem}_norm.weight"), &[count * sizes.hidden]);
            self.matrix(&format!("{stem}_{down}.weight"), rank + shares, count * sizes.hidden);
            self.matrix(&format!("{stem}_up.weight"), count * sizes.hidden, rank);
        }
        self.numbers(&[("hyper_connection.count", count), ("hyper_connection.low_rank", rank)])
    }

    fn with_indexers(mut self, sizes: Sizes) -> Synthetic {
        let [heads, len] = INDEXER;
        for layer in (3..sizes.layers).step_by(4) {
            for (side, heads) in [("q", heads), ("k", 1)] {
                self.matrix(
                    &format!("blk.{layer}.indexer.{side}_proj.weight"),
                    heads * len,
                    sizes.hidden,
                );
                self.vector(&format!("blk.{layer}.indexer.{side}_norm.weight"), &[len]);
            }
        }
        let ratios =
            Vec::from_iter((0..sizes.layers).map(|layer| if layer % 4 == 3 { 4 } else { 0 }));
        self.keys = self.keys.integers("qwen4exp.attention.compress_ratios", &ratios);
        self.numbers(&[
            ("attention.indexer.head_count", heads),
            ("attention.indexer.key_length", len),
            ("attention.indexer.top_k", sizes.hidden),
        ])
    }

    /// A real table has hundreds of times the rows, but a pass reads as few of them.
    fn with_ngrams(mut self, hidden: usize) -> Synthetic {
        let (rows, wide) = (32 * hidden + 1, STREAMS[0] * hidden);
        self.matrix("per_layer_token_embd.weight", NGRAM_HEADS * rows, hidden / NGRAM_HEADS);
        self.matrix("blk.1.ple_key.weight", wide, hidden);
        self.matrix("blk.1.ple_value.weight", hidden, hidden);
        self.add_norms(1, wide, &["ple_norm_key", "ple_norm_query", "ple_norm_conv"]);
        self.vector("blk.1.ple_conv1d.weight", &[wide, 4]);
        for (key, values) in [
            ("layer_multipliers", vec![1_000_003, 998_244_353, 1_000_000_007]),
            ("head_offsets", (0..NGRAM_HEADS).map(|head| head * rows).collect()),
            ("head_vocab_sizes", (0..NGRAM_HEADS).map(|head| rows - 2 * head).collect()),
        ] {
            let bytes = Vec::from_iter(values.iter().flat_map(|&own| (own as u64).to_le_bytes()));
            self.keys = self.keys.array(&format!("qwen4exp.ple.{key}"), 10, values.len(), &bytes);
        }
        self.keys = self.keys.integers("qwen4exp.ple.layers", &[1]);
        self.numbers(&[("ple.ngram_size", 3), ("ple.heads_per_ngram", NGRAM_HEADS / 2)])
            .numbers(&[("ple.conv_kernel", 4), ("ple.eos_token_id", 0)])
            .numbers(&[("embedding_length_per_layer_input", hidden / NGRAM_HEADS)])
    }
}
