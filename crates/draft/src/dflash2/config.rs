//! A DFlash2 drafter's settings, from the z-lab, speculators and GGUF layouts.

use blockdraft_backend::Mask;
use blockdraft_formats::{Checkpoint, Fields};
use blockdraft_models::ModelConfig;
use blockdraft_models::parts::{LayerShape, Names, Rope};

use crate::DraftError;
use crate::error::Result;

/// Bounds the sizes that no tensor's shape confirms.
const MAX_SIZE: usize = 256;

pub(super) struct Config {
    pub(super) shape: LayerShape,
    pub(super) rope: Rope,
    /// One for each layer.
    pub(super) masks: Vec<Mask>,
    /// The target's layers, from 0, after which it reads the hidden state.
    pub(super) taps: Vec<usize>,
    pub(super) block: usize,
    pub(super) mask_token: u32,
    pub(super) kernel_taps: usize,
    pub(super) kernel_groups: usize,
    pub(super) rank: usize,
    pub(super) top_k: usize,
    pub(super) embedding_scale: f32,
    pub(super) logit_scale: f32,
    pub(super) logit_cap: Option<f32>,
}

#[derive(Clone, Copy, PartialEq)]
enum Layout {
    ZLab,
    Speculators,
    Gguf,
}

struct Reader<'a> {
    checkpoint: &'a Checkpoint,
    target: &'a ModelConfig,
    layout: Layout,
    top: Fields<'a>,
    /// The keys that any transformer has.
    transformer: Fields<'a>,
    /// The drafter's own keys, unless they are in `top`.
    own: Fields<'a>,
}

impl Config {
    /// Reads the settings, and checks them against the target's.
    pub(super) fn read(checkpoint: &Checkpoint, target: &ModelConfig) -> Result<Config> {
        let reader = Reader::new(checkpoint, target)?;
        reader.refuse_variants()?;
        let (names, keys) = (Names::of(checkpoint), &reader.transformer);
        let shape = LayerShape::read(keys, names)?;
        reader.check_sizes()?;
        let layers = bounded(keys, names.pick("num_hidden_layers", "block_count"), None, 1)?;
        let is_speculators = reader.layout == Layout::Speculators;
        let size =
            |key, usual: usize| reader.holder(key).size(key, is_speculators.then_some(usual));
        let number = |safetensors, gguf| {
            let key = names.pick(safetensors, gguf);
            reader.holder(key).get::<f32>(key)
        };
        let group_len = size("conv_group_size", 16)?;
        if !shape.hidden.is_multiple_of(group_len) {
            let needed = format!("a divisor of the hidden size, {}", shape.hidden);
            return Err(reader.holder("conv_group_size").refuse("conv_group_size", needed).into());
        }
        Ok(Config {
            shape,
            rope: Rope::read(keys, names, shape.head_dim)?,
            masks: reader.masks(layers)?,
            taps: reader.taps(layers)?,
            block: bounded(
                reader.holder("block_size"),
                "block_size",
                Some(if is_speculators { 8 } else { 16 }),
                2,
            )?,
            mask_token: reader.mask_token()?,
            kernel_taps: bounded(
                reader.holder("conv_kernel_size"),
                "conv_kernel_size",
                is_speculators.then_some(2),
                1,
            )?,
            kernel_groups: shape.hidden / group_len,
            rank: size("selector_rank", 256)?,
            top_k: bounded(reader.holder("selector_top_k"), "selector_top_k", Some(16), 1)?
                .min(target.vocab),
            embedding_scale: number("input_embedding_scale", "embedding_scale")?.unwrap_or(1.0),
            logit_scale: number("output_multiplier", "logit_scale")?.unwrap_or(1.0),
            logit_cap: number("final_logit_softcapping", "final_logit_softcapping")?
                .filter(|&cap| cap > 0.0),
        })
    }
}

fn bounded(keys: &Fields<'_>, key: &str, default: Option<usize>, least: usize) -> Result<usize> {
    let size = keys.size(key, default)?;
    if !(least..=MAX_SIZE).contains(&size) {
        return Err(keys.refuse(key, format!("from {least} to {MAX_SIZE}")).into());
    }
    Ok(size)
}

impl<'a> Reader<'a> {
    fn new(checkpoint: &'a Checkpoint, target: &'a ModelConfig) -> Result<Self> {
        let top = checkpoint.config()?;
        // The speculators layout reuses z-lab's architecture name, so its own key is tried first.
        let (layout, key, supported) = if checkpoint.is_gguf() {
            (Layout::Gguf, "general.architecture", "dflash")
        } else if top.has("speculators_model_type") {
            (Layout::Speculators, "speculators_model_type", "dflash2")
        } else {
            (Layout::ZLab, "architectures", "DFlash2DraftModel")
        };
        let found = top.require::<Vec<&str>>(key)?;
        let kind = match layout {
            _ if !found.contains(&supported) => {
                Some(format!("a `{}` model, by its `{key}`", found.join(", ")))
            }
            Layout::Gguf if checkpoint.has_tensor("markov_w1.weight") => {
                Some("a DSpark drafter".to_owned())
            }
            Layout::Gguf if !checkpoint.has_tensor("selector_hidden.weight") => {
                Some("a DFlash drafter".to_owned())
            }
            _ => None,
        };
        if let Some(kind) = kind {
            return Err(DraftError::Kind { drafter: checkpoint.name().to_owned(), kind });
        }
        let (transformer, own) = match layout {
            Layout::ZLab => (top.clone(), top.object("dflash_config")),
            Layout::Speculators => (top.object("transformer_layer_config"), top.clone()),
            Layout::Gguf => (top.section("dflash"), top.section("dflash")),
        };
        Ok(Reader { checkpoint, target, layout, top, transformer, own })
    }

    fn holder(&self, key: &str) -> &Fields<'a> {
        if self.top.has(key) && !self.own.has(key) { &self.top } else { &self.own }
    }

    /// Other drafters borrow DFlash2's name and add things to it.
    fn refuse_variants(&self) -> Result<()> {
        const EXTRAS: [&str; 5] =
            ["value_scale", "hyper_connection", "kv_lora_rank", "lilicorr", "sink"];
        for keys in [&self.transformer, &self.own] {
            keys.expect("rope_is_neox_style", true)?;
            let mut set = keys.entries().filter(|(_, value)| !value.is_null() && **value != false);
            if let Some((key, _)) =
                set.find(|(key, _)| EXTRAS.iter().any(|extra| key.contains(extra)))
            {
                return Err(keys.refuse(key, "absent: it is no part of DFlash2").into());
            }
        }
        if self.checkpoint.has_file("mask_embedding.pt") {
            let kind = "a variant with a mask_embedding.pt".to_owned();
            return Err(DraftError::Kind { drafter: self.checkpoint.name().to_owned(), kind });
        }
        Ok(self.top.expect("sample_from_anchor", false)?)
    }

    fn misfit(&self, field: String, found: impl std::fmt::Debug, target_has: String) -> DraftError {
        let (drafter, target) = (self.checkpoint.name().to_owned(), self.target.name.clone());
        DraftError::Misfit { drafter, target, field, found: format!("{found:?}"), target_has }
    }

    fn check_sizes(&self) -> Result<()> {
        let &ModelConfig { hidden, vocab, layers, .. } = self.target;
        let hidden_key = Names::of(self.checkpoint).pick("hidden_size", "embedding_length");
        for (keys, key, needed, what) in [
            (&self.transformer, hidden_key, hidden, "hidden size"),
            (&self.top, "target_hidden_size", hidden, "hidden size"),
            (&self.transformer, "vocab_size", vocab, "vocabulary size"),
            (&self.top, "draft_vocab_size", vocab, "vocabulary size"),
            (self.holder("num_target_layers"), "num_target_layers", layers, "layer count"),
        ] {
            if let Some(found) = keys.get::<usize>(key)?.filter(|&found| found != needed) {
                return Err(self.misfit(keys.name(key), found, format!("has {what} {needed}")));
            }
        }
        // A GGUF states its vocabulary size only in its tensors.
        match self.checkpoint.tensor("selector_successor.weight").map(|tensor| tensor.shape()) {
            Ok(&[rows, _]) if rows != vocab => Err(self.misfit(
                "selector_successor.weight".to_owned(),
                [rows],
                format!("has vocabulary size {vocab}"),
            )),
            _ => Ok(()),
        }
    }

    fn mask_token(&self) -> Result<u32> {
        let (keys, key) = match self.layout {
            Layout::Gguf => (&self.top, "tokenizer.ggml.mask_token_id"),
            _ => (self.holder("mask_token_id"), "mask_token_id"),
        };
        let token = keys.require(key)?;
        if token as usize >= self.target.vocab {
            return Err(self.misfit(
                keys.name(key),
                token,
                format!("has vocabulary size {}", self.target.vocab),
            ));
        }
        Ok(token)
    }

    fn taps(&self, own_layers: usize) -> Result<Vec<usize>> {
        let (key, first) = match self.layout {
            Layout::ZLab => ("target_layer_ids", 0),
            Layout::Speculators => ("aux_hidden_state_layer_ids", 1),
            Layout::Gguf => ("target_layers", 1),
        };
        let (keys, layers) = (self.holder(key), self.target.layers);
        let listed: Vec<usize> = match self.layout {
            Layout::ZLab if !keys.has(key) && own_layers == 1 => vec![layers / 2],
            Layout::ZLab if !keys.has(key) => (0..own_layers)
                .map(|i| {
                    (1.0 + i as f64 * (layers as f64 - 4.0) / (own_layers - 1) as f64)
                        .round_ties_even() as usize
                })
                .collect(),
            _ => keys.require(key)?,
        };
        if listed.is_empty() || listed.iter().any(|tap| !(first..first + layers).contains(tap)) {
            return Err(self.misfit(
                keys.name(key),
                listed,
                format!("has layers {first} to {}", first + layers - 1),
            ));
        }
        Ok(listed.iter().map(|tap| tap - first).collect())
    }

    fn masks(&self, layers: usize) -> Result<Vec<Mask>> {
        let keys = &self.transformer;
        let (window_key, pattern_key, pattern) = if self.layout == Layout::Gguf {
            let key = "attention.sliding_window_pattern";
            ("attention.sliding_window", key, keys.get::<Vec<bool>>(key)?)
        } else {
            let kinds = keys.get::<Vec<&str>>("layer_types")?;
            if kinds
                .iter()
                .flatten()
                .any(|kind| !["sliding_attention", "full_attention"].contains(kind))
            {
                return Err(keys
                    .refuse("layer_types", "a list of sliding_attention and full_attention")
                    .into());
            }
            (
                "sliding_window",
                "layer_types",
                kinds.map(|kinds| kinds.iter().map(|&kind| kind == "sliding_attention").collect()),
            )
        };
        let in_use =
            self.layout == Layout::Gguf || keys.get("use_sliding_window")?.unwrap_or(false);
        let window = keys.get::<usize>(window_key)?.filter(|&window| in_use && window > 0);
        let first_sliding = keys.get("max_window_layers")?.unwrap_or(0);
        let sliding = pattern.unwrap_or_else(|| {
            (0..layers).map(|layer| window.is_some() && layer >= first_sliding).collect()
        });
        if sliding.len() != layers {
            return Err(keys
                .refuse(
                    pattern_key,
                    format!("a list with an entry for each of the {layers} layers"),
                )
                .into());
        }
        let mask = |sliding: bool| {
            let causal = match self.layout {
                Layout::ZLab => self.top.get("is_causal")?.unwrap_or(sliding),
                Layout::Speculators => {
                    sliding && !self.top.get("sliding_window_non_causal")?.unwrap_or(true)
                }
                Layout::Gguf => keys.get("attention.causal")?.unwrap_or(false),
            };
            Ok(if causal { Mask::TREE } else { Mask::BLOCK }
                .with_window(window.filter(|_| sliding)))
        };
        sliding.into_iter().map(mask).collect()
    }
}
