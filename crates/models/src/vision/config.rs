//! A vision tower's settings, in either format.

use blockdraft_formats::{Checkpoint, Fields};

use crate::error::Result;
use crate::parts::Names;
use crate::{ModelConfig, ModelError};

/// An mmproj file does not say, and this is what was published.
const DEFAULT_MOST_TOKENS: usize = 4096;

/// A vision tower's dimensions, and how it wants its images.
#[derive(Clone, Debug)]
pub struct VisionConfig {
    pub(super) layers: usize,
    pub(super) width: usize,
    pub(super) heads: usize,
    pub(super) mlp_width: usize,
    pub(super) adapter_width: usize,
    pub(super) epsilon: f32,
    pub(super) theta: f32,
    /// Pixels along a patch.
    pub(super) patch: usize,
    /// Patches along a token.
    pub(super) merge: usize,
    /// Patches along a window, and entries along the position table.
    pub(super) window: usize,
    /// The frames that the stored patch embedding reads.
    pub(super) frames: usize,
    pub(super) most_tokens: usize,
    pub(super) mean: [f32; 3],
    pub(super) deviation: [f32; 3],
    /// Whether each layer sees the whole image, if the file lists that.
    listed_full: Option<Vec<bool>>,
}

pub(super) fn position_table(names: Names) -> &'static str {
    let long = "model.vision_tower.patch_embedder.position_embedding_table.weight";
    names.pick(long, "v.position_embd.weight")
}

pub(super) fn projection(names: Names) -> &'static str {
    names.pick("model.vision_projection.weight", "mm.2.weight")
}

impl VisionConfig {
    /// Reads the settings of the tower in `checkpoint`, and refuses one that does not fit `target`.
    pub fn read(checkpoint: &Checkpoint, target: &ModelConfig) -> Result<VisionConfig> {
        let (names, top) = (Names::of(checkpoint), checkpoint.config()?);
        let keys = tower_keys(checkpoint, target)?;
        let [found, adapter_width] = matrix_shape(checkpoint, projection(names))?;
        if found != target.hidden {
            let (tower, model) = (checkpoint.name().to_owned(), target.name.clone());
            return Err(ModelError::TowerWidth { tower, model, found, needed: target.hidden });
        }
        keys.expect("hidden_act", "gelu")?;
        top.expect("projector_hidden_act", "gelu")?;

        let size = |long, short| keys.size(names.pick(long, short), None);
        let (layers, width) =
            (size("num_hidden_layers", "block_count")?, size("hidden_size", "embedding_length")?);
        let heads_key = names.pick("num_attention_heads", "attention.head_count");
        let heads = keys.size(heads_key, None)?;
        if !width.is_multiple_of(4 * heads) {
            let needed = format!("a number that cuts {width} into heads of a multiple of 4");
            return Err(keys.refuse(heads_key, needed).into());
        }
        let window = matrix_shape(checkpoint, position_table(names))?[0].isqrt();
        keys.expect("pos_emb_height", window)?;
        keys.expect("pos_emb_width", window)?;

        let processor = checkpoint
            .settings("processor_config.json")
            .map_or(keys.clone(), |settings| settings.object("image_processor"));
        let epsilon_key = names.pick("layer_norm_eps", "attention.layer_norm_epsilon");
        Ok(VisionConfig {
            layers,
            width,
            heads,
            mlp_width: size("intermediate_size", "feed_forward_length")?,
            adapter_width,
            epsilon: keys.get(epsilon_key)?.unwrap_or(1e-5),
            theta: keys.object("rope_parameters").get("rope_theta")?.unwrap_or(10_000.0),
            patch: bounded(&keys, "patch_size", 14, 64)?,
            merge: bounded(&keys, names.pick("merge_size", "spatial_merge_size"), 2, 8)?,
            window,
            frames: if names.is_gguf() { 1 } else { bounded(&keys, "patch_temporal", 2, 8)? },
            most_tokens: bounded(&processor, "max_image_tokens", DEFAULT_MOST_TOKENS, 1 << 16)?,
            mean: per_channel(&processor, "image_mean", f32::MIN)?,
            deviation: per_channel(&processor, "image_std", 0.0)?,
            listed_full: listed_full(&keys, layers)?,
        })
    }

    pub(super) fn is_full(&self, layer: usize) -> bool {
        let usual = layer % 4 == 3 || layer + 1 == self.layers;
        self.listed_full.as_ref().map_or(usual, |listed| listed[layer])
    }

    /// The values in a patch.
    pub(super) fn patch_len(&self) -> usize {
        3 * self.patch.pow(2)
    }
}

/// The keys that describe the tower, if there is one of a kind that `target` can use.
fn tower_keys<'a>(checkpoint: &'a Checkpoint, target: &ModelConfig) -> Result<Fields<'a>> {
    if !target.takes_images() {
        return Err(ModelError::NoVision { model: target.name.clone() });
    }
    let (top, file) = (checkpoint.config()?, checkpoint.name().to_owned());
    if !checkpoint.is_gguf() {
        let advice = "use a checkpoint that has a `vision_config`, or name an mmproj file";
        let keys = top.has("vision_config").then(|| top.object("vision_config"));
        return keys.ok_or(ModelError::NoTower { file, advice });
    }
    if top.get("general.architecture")? != Some("clip") {
        let advice = "that of a GGUF model is a file apart, so name its mmproj file";
        return Err(ModelError::NoTower { file, advice });
    }
    let older = "clip.projector_type";
    let key = Some("clip.vision.projector_type").filter(|key| top.has(key)).unwrap_or(older);
    if top.get(key)? != Some("muse-glimmer") {
        return Err(top.refuse(key, format!("\"muse-glimmer\" to fit {}", target.name)).into());
    }
    Ok(top.section("clip.vision"))
}

fn matrix_shape(checkpoint: &Checkpoint, name: &str) -> Result<[usize; 2]> {
    let tensor = checkpoint.tensor(name)?;
    match *tensor.shape() {
        [rows, columns] if rows.min(columns) > 0 => Ok([rows, columns]),
        _ => Err(blockdraft_formats::FormatError::Invalid {
            file: tensor.file().to_owned(),
            cause: format!("tensor `{name}` has shape {:?}, but must be a matrix", tensor.shape()),
        }
        .into()),
    }
}

fn bounded(keys: &Fields<'_>, key: &str, default: usize, most: usize) -> Result<usize> {
    let size = keys.size(key, Some(default))?;
    if size > most { Err(keys.refuse(key, format!("at most {most}")).into()) } else { Ok(size) }
}

fn per_channel(keys: &Fields<'_>, key: &str, above: f32) -> Result<[f32; 3]> {
    let values = keys.get::<Vec<f32>>(key)?.map_or(Some([0.5; 3]), |list| list.try_into().ok());
    let values = values.filter(|values| values.iter().all(|&value| value > above));
    Ok(values.ok_or_else(|| keys.refuse(key, "a usable number for each of 3 colours"))?)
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
