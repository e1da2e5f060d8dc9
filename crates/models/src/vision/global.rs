//! The global tower, which is Qwen3.5's: attention over the whole image in every layer, and a
//! projector of two matrices.

use blockdraft_backend::{Activation, Backend};
use blockdraft_formats::{Checkpoint, Fields, FormatError};

use super::affine::{LayerNorm, Linear};
use super::config::{Design, bounded, heads, projected_from, theta};
use super::layer::Layer;
use super::processor::Processor;
use super::{Parts, VisionConfig, summed_frames};
use crate::error::Result;
use crate::parts::{Names, Weights, check_shape};
use crate::{ModelConfig, ModelError};

/// What the names of its tensors start with, in safetensors.
pub(super) const ROOT: &str = "model.visual.";
/// A GGUF has a patch embedding for each of two frames, and this is the second.
const SECOND_FRAME: &str = "v.patch_embd.weight.1";

/// The name of a weight and its bias, less their endings, and the weight's shape.
type Stem<const N: usize> = (String, [usize; N]);

/// The tensors outside the layers.
struct Ends {
    patch_embedding: (String, Vec<usize>),
    last_norm: Stem<1>,
    projector: [Stem<2>; 2],
}

struct LayerStems {
    norms: [Stem<1>; 2],
    /// Queries, keys and values in one, then attention's output, then up and down.
    matrices: [Stem<2>; 4],
}

fn name(names: Names, long: &str, short: &str) -> String {
    if names.is_gguf() { short.to_owned() } else { format!("{ROOT}{long}") }
}

fn position_table(names: Names) -> String {
    name(names, "pos_embed.weight", "v.position_embd.weight")
}

impl Ends {
    fn of(names: Names, config: &VisionConfig, target: &ModelConfig) -> Ends {
        let (&VisionConfig { width, patch, frames, .. }, merged) = (config, config.merged_width());
        let shape = match names.is_gguf() {
            true => vec![width, 3, patch, patch],
            false => vec![width, 3, frames, patch, patch],
        };
        Ends {
            patch_embedding: (name(names, "patch_embed.proj", "v.patch_embd"), shape),
            last_norm: (name(names, "merger.norm", "v.post_ln"), [width]),
            projector: [
                (name(names, "merger.linear_fc1", "mm.0"), [merged, merged]),
                (name(names, "merger.linear_fc2", "mm.2"), [target.hidden, merged]),
            ],
        }
    }
}

impl LayerStems {
    fn of(
        names: Names,
        &VisionConfig { width, mlp_width, .. }: &VisionConfig,
        index: usize,
    ) -> Self {
        let root = name(names, "blocks", "v.blk");
        let stem = |long, short| format!("{root}.{index}.{}", names.pick(long, short));
        LayerStems {
            norms: [(stem("norm1", "ln1"), [width]), (stem("norm2", "ln2"), [width])],
            matrices: [
                (stem("attn.qkv", "attn_qkv"), [3 * width, width]),
                (stem("attn.proj", "attn_out"), [width, width]),
                (stem("mlp.linear_fc1", "ffn_up"), [mlp_width, width]),
                (stem("mlp.linear_fc2", "ffn_down"), [width, mlp_width]),
            ],
        }
    }
}

pub(super) fn read(
    checkpoint: &Checkpoint,
    keys: &Fields<'_>,
    target: &ModelConfig,
    markers: [&'static str; 3],
) -> Result<VisionConfig> {
    let names = Names::of(checkpoint);
    if !names.is_gguf() && !checkpoint.tensors().any(|tensor| tensor.name().starts_with(ROOT)) {
        let advice = "it has the settings of one but no tensors, so name an mmproj file";
        return Err(ModelError::NoTower { file: checkpoint.name().to_owned(), advice });
    }
    refuse_deepstack(keys)?;
    refuse_other_sections(target)?;
    projected_from(checkpoint, &name(names, "merger.linear_fc2.weight", "mm.2.weight"), target)?;
    keys.expect("hidden_act", "gelu_pytorch_tanh")?;
    checkpoint.config()?.expect("clip.use_gelu", true)?;
    keys.expect("in_channels", 3_usize)?;

    let size = |long, short| keys.size(names.pick(long, short), None);
    let width = size("hidden_size", "embedding_length")?;
    let table_side = checkpoint.matrix(&position_table(names))?.shape()[0].isqrt().max(1);
    keys.expect("num_position_embeddings", table_side.pow(2))?;
    let sizes @ [patch, merge, frames] = [
        bounded(keys, "patch_size", 16, 64)?,
        bounded(keys, "spatial_merge_size", 2, 8)?,
        if names.is_gguf() { 2 } else { bounded(keys, "temporal_patch_size", 2, 8)? },
    ];
    let config = VisionConfig {
        design: Design::Global,
        layers: size("depth", "block_count")?,
        width,
        heads: heads(keys, names, names.pick("num_heads", "attention.head_count"), [width, 8])?,
        mlp_width: size("intermediate_size", "feed_forward_length")?,
        epsilon: keys.get("attention.layer_norm_epsilon")?.unwrap_or(1e-6),
        theta: theta(keys, names)?,
        patch,
        merge,
        table_side,
        frames,
        processor: Processor::limited_in_pixels(checkpoint, keys, sizes)?,
        markers,
    };
    check_whole(checkpoint, &config, target)?;
    Ok(config)
}

fn refuse_deepstack(keys: &Fields<'_>) -> Result<()> {
    const INDEXES: &str = "deepstack_visual_indexes";
    const FLAGS: &str = "is_deepstack_layers";
    let is_listed = keys.get::<Vec<i64>>(INDEXES)?.is_some_and(|layers| !layers.is_empty());
    let is_flagged = keys.flags(FLAGS)?.is_some_and(|flags| flags.contains(&true));
    let (key, needed) = match (is_listed, is_flagged) {
        (true, _) => (INDEXES, "empty"),
        (_, true) => (FLAGS, "all false"),
        _ => return Ok(()),
    };
    Err(keys.refuse(key, format!("{needed}: deepstack layers are not supported")).into())
}

fn refuse_other_sections(target: &ModelConfig) -> Result<()> {
    let mut ropes = target.spec.layers.iter().filter_map(|layer| layer.mixer.attention()?.rope);
    let Some(key) = ropes.find_map(|rope| rope.image_pairs.err()) else { return Ok(()) };
    let cause = format!(
        "it cannot take images because of `{key}`: only RoPE with three interleaved sections is supported"
    );
    Err(FormatError::Invalid { file: target.name.clone(), cause }.into())
}

/// Tuning for text often leaves a tower's settings with only some of its tensors, or with stand-ins.
/// That must show in the header, so that a server can choose to serve text.
fn check_whole(checkpoint: &Checkpoint, config: &VisionConfig, target: &ModelConfig) -> Result<()> {
    let check = |name: &str, needed: &[usize]| {
        let tensor = checkpoint.tensor(name)?;
        // A packed matrix is stored in another shape than it has.
        let found = match needed.len() {
            2 => checkpoint.matrix(name)?.shape().to_vec(),
            _ => tensor.shape().to_vec(),
        };
        check_shape(tensor, &found, needed)
    };
    let check_pair = |stem: &str, shape: &[usize]| {
        check(&format!("{stem}.weight"), shape)?;
        check(&format!("{stem}.bias"), &shape[..1])
    };
    let names = Names::of(checkpoint);
    let Ends { patch_embedding, last_norm, projector } = Ends::of(names, config, target);
    check(&position_table(names), &[config.table_side.pow(2), config.width])?;
    check_pair(&patch_embedding.0, &patch_embedding.1)?;
    if names.is_gguf() {
        check(SECOND_FRAME, &patch_embedding.1)?;
    }
    for index in 0..config.layers {
        let LayerStems { norms, matrices } = LayerStems::of(names, config, index);
        norms.iter().try_for_each(|(stem, shape)| check_pair(stem, shape))?;
        matrices.iter().try_for_each(|(stem, shape)| check_pair(stem, shape))?;
    }
    check_pair(&last_norm.0, &last_norm.1)?;
    projector.iter().try_for_each(|(stem, shape)| check_pair(stem, shape))
}

pub(super) fn load<B: Backend>(
    weights: &mut Weights<'_, B>,
    names: Names,
    config: &VisionConfig,
    target: &ModelConfig,
) -> Result<Parts<B>> {
    let &VisionConfig { width, patch, frames, table_side, .. } = config;
    let Ends { patch_embedding: (stem, shape), last_norm, projector } =
        Ends::of(names, config, target);
    let mut stored = weights.floats(&format!("{stem}.weight"), &shape)?;
    if names.is_gguf() {
        let second = weights.floats(SECOND_FRAME, &shape)?;
        let channels = stored.chunks(patch.pow(2)).zip(second.chunks(patch.pow(2)));
        stored = channels.flat_map(|(first, second)| [first, second].concat()).collect();
    }
    // The weights of a patch's samples of the table add up to 1, so the table can carry the bias.
    let bias = weights.floats(&format!("{stem}.bias"), &[width])?;
    let mut position_table = weights.floats(&position_table(names), &[table_side.pow(2), width])?;
    position_table.iter_mut().zip(bias.iter().cycle()).for_each(|(entry, bias)| *entry += bias);

    let layers = (0..config.layers).map(|index| load_layer(weights, names, config, index));
    let layers = layers.collect::<Result<_>>()?;
    let projector = projector.iter().map(|(stem, shape)| Linear::load(weights, stem, *shape));
    Ok(Parts {
        projector: projector.collect::<Result<_>>()?,
        patch_embedding: summed_frames(
            weights.backend,
            &stored,
            [frames, patch.pow(2)],
            config.patch_len(),
        )?,
        position_table,
        first_norm: None,
        layers,
        last_norm: LayerNorm::load(weights, &last_norm.0, config)?,
        closing_norm: None,
    })
}

fn load_layer<B: Backend>(
    weights: &mut Weights<'_, B>,
    names: Names,
    config: &VisionConfig,
    index: usize,
) -> Result<Layer<B>> {
    let LayerStems { norms, matrices: [fused, output, up, down] } =
        LayerStems::of(names, config, index);
    let width = config.width;
    let [queries, keys, values] = [0, width, 2 * width]
        .map(|first| Linear::rows(weights, &fused.0, fused.1, width, &|row| first + row));
    Ok(Layer {
        head_dim: width / config.heads,
        attention_norm: LayerNorm::load(weights, &norms[0].0, config)?,
        queries: queries?,
        keys: keys?,
        values: values?,
        output: Linear::load(weights, &output.0, output.1)?,
        mlp_norm: LayerNorm::load(weights, &norms[1].0, config)?,
        up: Linear::load(weights, &up.0, up.1)?,
        activation: Activation::GeluTanh,
        down: Linear::load(weights, &down.0, down.1)?,
    })
}
