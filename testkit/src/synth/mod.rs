//! GGUF files of the real models' shapes, with random weights.

mod hybrid;

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use blockdraft_quant::Format::{self, *};

use self::hybrid::Kind;
use crate::mix::Quantizer;
use crate::{GgufWriter, Mix, random_floats};

/// Quantizing is slow, so a tensor is runs of `RUN` weights from random places in a palette.
const PALETTE: usize = 1 << 20;
const RUN: usize = 1792;
/// Keeps a row of some thousand weights from changing the size of what it multiplies.
const WEIGHT_SIZE: f32 = 0.02;

/// The sizes of a transformer.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    /// Layers.
    pub layers: usize,
    /// The residual's width.
    pub hidden: usize,
    /// The width of the MLP, or of an expert.
    pub mlp: usize,
    /// Query heads, KV heads, and the channels of each.
    pub heads: [usize; 3],
    /// Tokens.
    pub vocab: usize,
}

/// A model that people run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RealModel {
    /// Qwen3.8-27B.
    Qwen,
    /// Muse Glimmer 30B.
    Glimmer,
    /// Qwen3.5-35B-A3B.
    QwenMixture,
    /// Qwen4-35B-A3B. Its sizes are taken to be that one's, with the further parts of Qwen3.8-Flash-Next.
    Qwen4Mixture,
}

impl RealModel {
    /// All of them.
    pub const ALL: [RealModel; 4] =
        [RealModel::Qwen, RealModel::Glimmer, RealModel::QwenMixture, RealModel::Qwen4Mixture];

    /// The name that commands take.
    pub fn name(self) -> &'static str {
        match self {
            RealModel::Qwen => "qwen3.8-27b",
            RealModel::Glimmer => "glimmer-30b",
            RealModel::QwenMixture => "qwen3.5-35b-a3b",
            RealModel::Qwen4Mixture => "qwen4-35b-a3b",
        }
    }

    /// Its published sizes.
    pub fn sizes(self) -> Sizes {
        match self {
            RealModel::Qwen => {
                Sizes { layers: 64, hidden: 5120, mlp: 17_408, heads: [24, 4, 256], vocab: 248_320 }
            }
            RealModel::Glimmer => {
                Sizes { layers: 52, hidden: 6656, mlp: 19_968, heads: [32, 2, 128], vocab: 202_048 }
            }
            RealModel::QwenMixture | RealModel::Qwen4Mixture => {
                Sizes { layers: 40, hidden: 2048, mlp: 512, heads: [16, 2, 256], vocab: 248_320 }
            }
        }
    }

    /// A file of its architecture, whose matrices have the formats of `mix`.
    pub fn target(self, sizes: Sizes, mix: Mix) -> Synthetic {
        match self {
            RealModel::Qwen => Synthetic::hybrid(Kind::Dense, sizes, mix),
            RealModel::QwenMixture => Synthetic::hybrid(Kind::Mixture, sizes, mix),
            RealModel::Qwen4Mixture => Synthetic::hybrid(Kind::Qwen4, sizes, mix),
            RealModel::Glimmer => Synthetic::glimmer(sizes, mix),
        }
    }

    /// A DFlash2 drafter for that file, of the published one's shape. A mixture's has Qwen3.8's layers
    /// and block, with an MLP three times as wide as the residual.
    pub fn drafter(self, sizes: Sizes, mix: Mix) -> Synthetic {
        match self {
            RealModel::Qwen => Synthetic::dflash2(sizes, 8, mix),
            RealModel::Glimmer => Synthetic::dflash2(sizes, 16, mix),
            RealModel::QwenMixture | RealModel::Qwen4Mixture => {
                Synthetic::dflash2(Sizes { mlp: 3 * sizes.hidden, ..sizes }, 8, mix)
            }
        }
    }
}

impl std::str::FromStr for RealModel {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let found = Self::ALL.into_iter().find(|model| model.name() == name);
        found.ok_or_else(|| format!("the models are {}", Self::ALL.map(Self::name).join(", ")))
    }
}

impl Sizes {
    /// The smallest that every format fits.
    pub const TINY: Sizes =
        Sizes { layers: 4, hidden: 256, mlp: 256, heads: [4, 2, 64], vocab: 512 };

    /// Each one's name, outputs and inputs.
    fn mlp_matrices(self) -> [(&'static str, usize, usize); 3] {
        let Sizes { hidden, mlp, .. } = self;
        [("gate", mlp, hidden), ("up", mlp, hidden), ("down", hidden, mlp)]
    }
}

/// A file to be written.
pub struct Synthetic {
    architecture: &'static str,
    keys: GgufWriter,
    quantizer: Quantizer,
    tensors: Vec<(String, Format, Vec<usize>)>,
    /// The matrices of a stack that one row goes through.
    chosen: usize,
}

impl Synthetic {
    fn glimmer(sizes: Sizes, mix: Mix) -> Synthetic {
        let mut file = (Synthetic::new("muse-glimmer", sizes, mix).with_tables(sizes))
            .numbers(&[("attention.sliding_window", 2048), ("attention.sliding_window_pattern", 4)])
            .floats(&[("logit_scale", 0.196), ("final_logit_softcapping", 20.0)]);
        for layer in 0..sizes.layers {
            let norms = ["attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"];
            file.add_norms(layer, sizes.hidden, &norms);
            file.add_mlp(layer, sizes, "");
            file.add_attention(layer, sizes, sizes.heads[0]);
            file.matrix(
                &format!("blk.{layer}.attn_gate.weight"),
                sizes.heads[0] * sizes.heads[2],
                sizes.hidden,
            );
        }
        file
    }

    /// Muse Glimmer's vision tower, as an mmproj file.
    pub fn glimmer_tower(mix: Mix) -> Synthetic {
        let (layers, width, mlp, between, hidden) =
            (50, 1536, 8960, 4096, RealModel::Glimmer.sizes().hidden);
        let keys = GgufWriter::default()
            .string("general.architecture", "clip")
            .string("clip.vision.projector_type", "muse-glimmer");
        let mut file = Synthetic {
            architecture: "clip.vision",
            keys,
            quantizer: Quantizer::new(mix, layers),
            tensors: Vec::new(),
            chosen: 0,
        }
        .numbers(&[
            ("block_count", layers),
            ("embedding_length", width),
            ("feed_forward_length", mlp),
        ])
        .numbers(&[
            ("attention.head_count", 16),
            ("patch_size", 14),
            ("spatial_merge_size", 2),
            ("projection_dim", hidden),
        ]);
        file.vector("v.patch_embd.weight", &[width, 3, 14, 14]);
        file.vector("v.position_embd.weight", &[32 * 32, width]);
        for (index, shape) in [4 * width, between, between, hidden].windows(2).enumerate() {
            file.matrix(&format!("mm.{index}.weight"), shape[1], shape[0]);
        }
        let mut norms = vec!["v.pre_ln".to_owned(), "v.post_ln".to_owned()];
        for layer in 0..layers {
            norms.extend([1, 2].map(|index| format!("v.blk.{layer}.ln{index}")));
            let attention =
                ["attn_q", "attn_k", "attn_v", "attn_out"].map(|name| (name, width, width));
            for (name, outputs, inputs) in
                attention.into_iter().chain([("ffn_up", mlp, width), ("ffn_down", width, mlp)])
            {
                file.matrix(&format!("v.blk.{layer}.{name}.weight"), outputs, inputs);
                file.vector(&format!("v.blk.{layer}.{name}.bias"), &[outputs]);
            }
        }
        for (norm, part) in norms.iter().flat_map(|norm| [(norm, "weight"), (norm, "bias")]) {
            file.vector(&format!("{norm}.{part}"), &[width]);
        }
        file
    }

    fn dflash2(target: Sizes, block: usize, mix: Mix) -> Synthetic {
        let (layers, hidden, rank) = (target.layers.min(5), target.hidden, 256);
        let heads = if hidden < 4096 { target.heads } else { [32, 8, 128] };
        let sizes = Sizes { layers, heads, ..target };
        let mut file = Synthetic::new("dflash", sizes, mix)
            .numbers(&[("block_size", block), ("conv_kernel_size", 2), ("conv_group_size", 16)])
            .numbers(&[
                ("selector_rank", rank),
                ("selector_top_k", 16),
                ("attention.sliding_window", 2048),
            ]);
        let taps = Vec::from_iter(
            (0..layers).flat_map(|i| ((1 + i * target.layers / layers) as u32).to_le_bytes()),
        );
        file.keys = (file.keys.array("dflash.target_layers", 4, layers, &taps))
            .array("dflash.attention.sliding_window_pattern", 7, layers, &vec![1; layers])
            .raw("dflash.attention.causal", 7, &[0])
            .number("tokenizer.ggml.mask_token_id", target.vocab as u32 - 1);
        file.matrix("fc.weight", hidden, layers * hidden);
        file.vector("enc.output_norm.weight", &[hidden]);
        file.matrix("selector_hidden.weight", rank, hidden);
        file.matrix("selector_predecessor.weight", target.vocab, rank);
        file.matrix("selector_successor.weight", target.vocab, rank);
        for layer in 0..layers {
            file.add_norms(layer, hidden, &["attn_norm", "ffn_norm"]);
            file.add_mlp(layer, sizes, "");
            file.add_attention(layer, sizes, heads[0]);
            for side in ["attn", "ffn"] {
                file.vector(&format!("blk.{layer}.{side}_conv_base"), &[2, 2, hidden]);
                file.matrix(&format!("blk.{layer}.{side}_conv_proj.weight"), hidden / 4, hidden);
            }
        }
        file
    }

    fn new(architecture: &'static str, sizes: Sizes, mix: Mix) -> Synthetic {
        let keys = GgufWriter::default().string("general.architecture", architecture);
        let [heads, kv_heads, head_dim] = sizes.heads;
        let mut file = Synthetic {
            architecture,
            keys,
            quantizer: Quantizer::new(mix, sizes.layers),
            tensors: Vec::new(),
            chosen: 0,
        }
        .numbers(&[("block_count", sizes.layers), ("context_length", 262_144)])
        .numbers(&[("embedding_length", sizes.hidden), ("feed_forward_length", sizes.mlp)])
        .numbers(&[("attention.head_count", heads), ("attention.head_count_kv", kv_heads)])
        .numbers(&[("attention.key_length", head_dim), ("attention.value_length", head_dim)])
        .floats(&[("rope.freq_base", 1e7), ("attention.layer_norm_rms_epsilon", 1e-6)]);
        file.vector("output_norm.weight", &[sizes.hidden]);
        file
    }

    /// Adds the embedding, the output head and a tokenizer of single bytes.
    fn with_tables(mut self, sizes: Sizes) -> Synthetic {
        self.matrix("token_embd.weight", sizes.vocab, sizes.hidden);
        self.matrix("output.weight", sizes.vocab, sizes.hidden);
        // Byte-level BPE writes the bytes that do not print as the characters from U+0100 on.
        let bytes =
            (33..127).chain(161..173).chain(174..324).filter_map(char::from_u32).map(String::from);
        let tokens =
            bytes.chain(["ab".to_owned()]).chain((257..sizes.vocab).map(|id| format!("[{id}]")));
        self.keys = (self
            .keys
            .string("tokenizer.ggml.model", "gpt2")
            .string("tokenizer.ggml.pre", "qwen2"))
        .strings("tokenizer.ggml.tokens", &Vec::from_iter(tokens))
        .strings("tokenizer.ggml.merges", &["a b".to_owned()]);
        self
    }

    fn numbers(mut self, entries: &[(&str, usize)]) -> Synthetic {
        for &(key, value) in entries {
            self.keys = self.keys.number(&format!("{}.{key}", self.architecture), value as u32);
        }
        self
    }

    fn floats(mut self, entries: &[(&str, f32)]) -> Synthetic {
        for &(key, value) in entries {
            self.keys =
                self.keys.raw(&format!("{}.{key}", self.architecture), 6, &value.to_le_bytes());
        }
        self
    }

    fn matrix(&mut self, name: &str, outputs: usize, inputs: usize) {
        let formats = [self.quantizer.format(name, outputs * inputs), Q8_0];
        let format = formats.into_iter().find(|own| inputs.is_multiple_of(own.block_len()));
        self.tensors.push((name.to_owned(), format.unwrap_or(F16), vec![outputs, inputs]));
    }

    fn vector(&mut self, name: &str, shape: &[usize]) {
        self.tensors.push((name.to_owned(), F32, shape.to_vec()));
    }

    fn add_norms(&mut self, layer: usize, hidden: usize, norms: &[&str]) {
        norms.iter().for_each(|norm| self.vector(&format!("blk.{layer}.{norm}.weight"), &[hidden]));
    }

    fn add_mlp(&mut self, layer: usize, sizes: Sizes, ending: &str) {
        for (name, outputs, inputs) in sizes.mlp_matrices() {
            self.matrix(&format!("blk.{layer}.ffn_{name}{ending}.weight"), outputs, inputs);
        }
    }

    fn add_experts(&mut self, layer: usize, sizes: Sizes, count: usize) {
        self.vector(&format!("blk.{layer}.ffn_gate_inp.weight"), &[count, sizes.hidden]);
        self.vector(&format!("blk.{layer}.ffn_gate_inp_shexp.weight"), &[sizes.hidden]);
        self.add_mlp(layer, sizes, "_shexp");
        for (name, outputs, inputs) in sizes.mlp_matrices() {
            let name = format!("blk.{layer}.ffn_{name}_exps.weight");
            let format = self.quantizer.format(&name, count * outputs * inputs);
            self.tensors.push((name, format, vec![count, outputs, inputs]));
        }
    }

    /// `stored_heads` counts any gates among the queries.
    fn add_attention(&mut self, layer: usize, sizes: Sizes, stored_heads: usize) {
        let (hidden, [heads, kv_heads, d]) = (sizes.hidden, sizes.heads);
        for (name, heads) in [("q", stored_heads), ("k", kv_heads), ("v", kv_heads)] {
            self.matrix(&format!("blk.{layer}.attn_{name}.weight"), heads * d, hidden);
        }
        self.matrix(&format!("blk.{layer}.attn_output.weight"), hidden, heads * d);
        ["q", "k"]
            .iter()
            .for_each(|name| self.vector(&format!("blk.{layer}.attn_{name}_norm.weight"), &[d]));
    }

    /// The bytes that a pass of one row reads: all but the embeddings and the experts that it leaves out.
    pub fn pass_bytes(&self) -> usize {
        let read = self.tensors.iter().filter(|(name, ..)| !name.ends_with("token_embd.weight"));
        let weights = |name: &str, shape: &[usize]| match name.ends_with("_exps.weight") {
            true => self.chosen * shape[1] * shape[2],
            false => shape.iter().product(),
        };
        read.map(|(name, format, shape)| format.packed_bytes_for(weights(name, shape))).sum()
    }

    /// Writes the file.
    pub fn write(mut self, path: &Path) -> io::Result<()> {
        let bytes_of = |format: Format, shape: &[usize]| {
            format.bytes_for(shape.iter().product()).next_multiple_of(32)
        };
        let mut offset = 0;
        for (name, format, shape) in &self.tensors {
            let dimensions = Vec::from_iter(shape.iter().map(|&len| len as u64));
            self.keys = self.keys.tensor_at(name, ggml_type(*format), &dimensions, offset);
            offset += bytes_of(*format, shape) as u64;
        }
        let (mut file, mut rng) =
            (BufWriter::with_capacity(1 << 22, File::create(path)?), fastrand::Rng::with_seed(1));
        file.write_all(&self.keys.finish(3))?;
        let mut palettes = HashMap::new();
        for (name, format, shape) in &self.tensors {
            // Gains lie near 1, and a recurrent state must decay.
            let centre = i8::from(name.contains("norm")) - i8::from(name.ends_with("ssm_a"));
            let palette = palettes.entry((*format, centre)).or_insert_with_key(|&(format, _)| {
                let values = Vec::from_iter(
                    random_floats(2, PALETTE).iter().map(|x| f32::from(centre) + WEIGHT_SIZE * x),
                );
                let mut palette = vec![0; format.bytes_for(PALETTE)];
                format.encode(&values, &mut palette);
                palette
            });
            let (run, mut left) = (format.bytes_for(RUN), bytes_of(*format, shape));
            while left > 0 {
                let first =
                    rng.usize(..(PALETTE - RUN) / format.block_len()) * format.block_bytes();
                file.write_all(&palette[first..][..run.min(left)])?;
                left = left.saturating_sub(run);
            }
        }
        file.flush()
    }
}

fn ggml_type(format: Format) -> u32 {
    let types = [
        (F32, 0),
        (F16, 1),
        (Q4_0, 2),
        (Q4_1, 3),
        (Q5_0, 6),
        (Q5_1, 7),
        (Q8_0, 8),
        (Q2_K, 10),
        (Q3_K, 11),
        (Q4_K, 12),
        (Q5_K, 13),
        (Q6_K, 14),
        (IQ2_XXS, 16),
        (IQ2_XS, 17),
        (IQ3_XXS, 18),
        (IQ1_S, 19),
        (IQ4_NL, 20),
        (IQ3_S, 21),
        (IQ2_S, 22),
        (IQ4_XS, 23),
        (IQ1_M, 29),
        (BF16, 30),
        (MXFP4, 39),
        (NVFP4, 40),
    ];
    types
        .iter()
        .find(|known| known.0 == format)
        .unwrap_or_else(|| panic!("no ggml type for {format}"))
        .1
}
