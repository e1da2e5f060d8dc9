//! The windowed tower, which is Muse Glimmer's: attention within squares in three layers of four, a norm
//! at each end, and a projector of three matrices.

use blockdraft_backend::{Activation, Backend};
use blockdraft_formats::{Checkpoint, Fields};

use super::affine::{LayerNorm, Linear};
use super::config::{Design, bounded, heads, projected_from, theta};
use super::layer::Layer;
use super::processor::Processor;
use super::{Parts, VisionConfig, summed_frames};
use crate::ModelConfig;
use crate::error::Result;
use crate::parts::{Names, Weights};

/// What the names of its tensors start with, in safetensors.
pub(super) const ROOT: &str = "model.vision_";

#[derive(Clone, Debug)]
pub(super) struct Settings {
    adapter_width: usize,
    /// Whether patches are counted along the position table as if the image's sides were exchanged.
    pub(super) exchanges_sides: bool,
    /// Whether each layer sees the whole image, if the file lists that.
    listed_full: Option<Vec<bool>>,
}

impl Settings {
    pub(super) fn is_full(&self, layer: usize, layers: usize) -> bool {
        let usual = layer % 4 == 3 || layer + 1 == layers;
        self.listed_full.as_ref().map_or(usual, |listed| listed[layer])
    }
}

fn position_table(names: Names) -> &'static str {
    let long = "model.vision_tower.patch_embedder.position_embedding_table.weight";
    names.pick(long, "v.position_embd.weight")
}

fn projection(names: Names) -> &'static str {
    names.pick("model.vision_projection", "mm.2")
}

pub(super) fn read(
    checkpoint: &Checkpoint,
    keys: &Fields<'_>,
    target: &ModelConfig,
    markers: [&'static str; 3],
    reads_by_rows: fn(&Fields<'_>) -> bool,
) -> Result<VisionConfig> {
    let (names, top) = (Names::of(checkpoint), checkpoint.config()?);
    let adapter_width =
        projected_from(checkpoint, &format!("{}.weight", projection(names)), target)?;
    keys.expect("hidden_act", "gelu")?;
    top.expect("projector_hidden_act", "gelu")?;

    let size = |long, short| keys.size(names.pick(long, short), None);
    let (layers, width) =
        (size("num_hidden_layers", "block_count")?, size("hidden_size", "embedding_length")?);
    let heads_key = names.pick("num_attention_heads", "attention.head_count");
    let heads = heads(keys, names, heads_key, [width, 4])?;
    let table_side = checkpoint.matrix(position_table(names))?.shape()[0].isqrt();
    keys.expect("pos_emb_height", table_side)?;
    keys.expect("pos_emb_width", table_side)?;

    let sizes @ [patch, merge, frames] = [
        bounded(keys, "patch_size", 14, 64)?,
        bounded(keys, names.pick("merge_size", "spatial_merge_size"), 2, 8)?,
        // A GGUF has them summed already.
        if names.is_gguf() { 1 } else { bounded(keys, "patch_temporal", 2, 8)? },
    ];
    let epsilon_key = names.pick("layer_norm_eps", "attention.layer_norm_epsilon");
    Ok(VisionConfig {
        design: Design::Windowed(Settings {
            adapter_width,
            exchanges_sides: !keys.get("use_ij_pos_encoding")?.unwrap_or(reads_by_rows(&top)),
            listed_full: listed_full(keys, layers)?,
        }),
        layers,
        width,
        heads,
        mlp_width: size("intermediate_size", "feed_forward_length")?,
        epsilon: keys.get(epsilon_key)?.unwrap_or(1e-5),
        theta: theta(keys, names)?,
        patch,
        merge,
        table_side,
        frames,
        processor: Processor::limited_in_tokens(checkpoint, keys, sizes)?,
        markers,
    })
}

fn listed_full(keys: &Fields<'_>, layers: usize) -> Result<Option<Vec<bool>>> {
    const KINDS: [&str; 2] = ["window_attention", "full_attention"];
    let Some(kinds) = keys.get::<Vec<&str>>("layer_types")? else { return Ok(None) };
    if kinds.len() != layers || kinds.iter().any(|kind| !KINDS.contains(kind)) {
        let needed = format!("one of {KINDS:?} for each of {layers} layers");
        return Err(keys.refuse("layer_types", needed).into());
    }
    Ok(Some(kinds.iter().map(|&kind| kind == KINDS[1]).collect()))
}

pub(super) fn load<B: Backend>(
    weights: &mut Weights<'_, B>,
    names: Names,
    (config, own): (&VisionConfig, &Settings),
    target: &ModelConfig,
) -> Result<Parts<B>> {
    let (&VisionConfig { width, patch, frames, .. }, between) = (config, own.adapter_width);
    let mut norm = |long, short| LayerNorm::load(weights, names.pick(long, short), config);
    let first_norm = norm("model.vision_tower.ln_pre", "v.pre_ln")?;
    let last_norm = norm("model.vision_tower.ln_post", "v.post_ln")?;
    let stages = [
        (names.pick("model.vision_adapter.fc1", "mm.0"), [between, config.merged_width()]),
        (names.pick("model.vision_adapter.fc2", "mm.1"), [between, between]),
        (projection(names), [target.hidden, between]),
    ];
    let projector = stages.iter().map(|&(stem, shape)| Linear::without_bias(weights, stem, shape));
    let projector = projector.collect::<Result<_>>()?;
    let layers = (0..config.layers).map(|index| load_layer(weights, names, config, index));
    let layers = layers.collect::<Result<_>>()?;
    let len = config.patch_len();
    let stored = if names.is_gguf() {
        weights.floats("v.patch_embd.weight", &[width, 3, patch, patch])?
    } else {
        let name = "model.vision_tower.patch_embedder.patch_embedding.weight";
        weights.floats(name, &[width, frames * len])?
    };
    Ok(Parts {
        patch_embedding: summed_frames(weights.backend, &stored, [frames, len], len)?,
        position_table: weights
            .floats(position_table(names), &[config.table_side.pow(2), width])?,
        first_norm: Some(first_norm),
        layers,
        last_norm,
        projector,
        closing_norm: Some(weights.uniform_norm(1.0, target.hidden, target.layer.epsilon)?),
    })
}

fn load_layer<B: Backend>(
    weights: &mut Weights<'_, B>,
    names: Names,
    config: &VisionConfig,
    index: usize,
) -> Result<Layer<B>> {
    let (&VisionConfig { width, mlp_width, .. }, d) = (config, config.width / config.heads);
    let root = names.pick("model.vision_tower.layers", "v.blk");
    let stem = |long, short| format!("{root}.{index}.{}", names.pick(long, short));
    // A GGUF has rows `j` and `j + d/2` of a query or key head at `2j` and `2j + 1`.
    let unpaired = |row: usize| match names.is_gguf() {
        true => row - row % d + row % (d / 2) * 2 + row % d / (d / 2),
        false => row,
    };
    let square = [width, width];
    Ok(Layer {
        head_dim: d,
        attention_norm: LayerNorm::load(weights, &stem("norm1", "ln1"), config)?,
        queries: Linear::rows(weights, &stem("attn.q_proj", "attn_q"), square, width, &unpaired)?,
        keys: Linear::rows(weights, &stem("attn.k_proj", "attn_k"), square, width, &unpaired)?,
        values: Linear::load(weights, &stem("attn.v_proj", "attn_v"), square)?,
        output: Linear::load(weights, &stem("attn.proj", "attn_out"), square)?,
        mlp_norm: LayerNorm::load(weights, &stem("norm2", "ln2"), config)?,
        up: Linear::load(weights, &stem("mlp.fc1", "ffn_up"), [mlp_width, width])?,
        activation: Activation::Gelu,
        down: Linear::load(weights, &stem("mlp.fc2", "ffn_down"), [width, mlp_width])?,
    })
}
