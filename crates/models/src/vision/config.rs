//! A vision tower's settings, in either format.

use blockdraft_formats::{Checkpoint, Fields};

use super::processor::Processor;
use super::{global, windowed};
use crate::error::Result;
use crate::parts::{Names, positive, refuse_unknown};
use crate::spec::{Tower, TowerKind};
use crate::{ModelConfig, ModelError};

/// A vision tower's dimensions, and how it wants its images.
#[derive(Clone, Debug)]
pub struct VisionConfig {
    pub(super) design: Design,
    pub(super) layers: usize,
    pub(super) width: usize,
    pub(super) heads: usize,
    pub(super) mlp_width: usize,
    pub(super) epsilon: f32,
    pub(super) theta: f32,
    /// Pixels along a patch.
    pub(super) patch: usize,
    /// Patches along a token.
    pub(super) merge: usize,
    /// Entries along the position table.
    pub(super) table_side: usize,
    /// The frames that the stored patch embedding reads.
    pub(super) frames: usize,
    pub(super) processor: Processor,
    pub(super) markers: [&'static str; 3],
}

/// The kind of tower, with the settings that only it has.
#[derive(Clone, Debug)]
pub(super) enum Design {
    Windowed(windowed::Settings),
    Global,
}

impl VisionConfig {
    /// Reads the settings of the tower in `checkpoint`, and refuses one that does not fit `target`.
    pub fn read(checkpoint: &Checkpoint, target: &ModelConfig) -> Result<VisionConfig> {
        let Some(Tower { markers, projector, kind }) = target.spec.tower else {
            return Err(ModelError::NoVision { model: target.name.clone() });
        };
        let keys = tower_keys(checkpoint, projector, target)?;
        checkpoint.config()?.expect("clip.use_silu", false)?;
        keys.expect("num_channels", 3_usize)?;
        if keys.get::<Vec<i64>>("feature_layer")?.is_some_and(|layers| !layers.is_empty()) {
            return Err(keys.refuse("feature_layer", "absent: only the last layer is read").into());
        }
        let config = match kind {
            TowerKind::Windowed { reads_by_rows } => {
                windowed::read(checkpoint, &keys, target, markers, reads_by_rows)?
            }
            TowerKind::Global => global::read(checkpoint, &keys, target, markers)?,
        };
        refuse_unknown(&keys)?;
        Ok(config)
    }

    /// The tokens that stand for an image in a prompt: its start, each of its patches, and its end.
    pub fn markers(&self) -> [&'static str; 3] {
        self.markers
    }

    /// Whether chat templates write an image's start and end too, around one patch token.
    pub fn is_framed_by_templates(&self) -> bool {
        matches!(self.design, Design::Global)
    }

    /// Whether the text model places an image's tokens in a [grid](Self::grid), so that its passes need
    /// [`Input::with_images`](crate::Input::with_images).
    pub fn has_grid_positions(&self) -> bool {
        matches!(self.design, Design::Global)
    }

    /// Whether a layer sees the whole image.
    pub(super) fn is_full(&self, layer: usize) -> bool {
        match &self.design {
            Design::Windowed(own) => own.is_full(layer, self.layers),
            Design::Global => true,
        }
    }

    /// The values in a patch.
    pub(super) fn patch_len(&self) -> usize {
        3 * self.patch.pow(2)
    }

    /// The values in a token's patches, as they leave the last layer.
    pub(super) fn merged_width(&self) -> usize {
        self.width * self.merge.pow(2)
    }
}

/// The keys that describe the tower, if there is one of a kind that `target` can use.
fn tower_keys<'a>(
    checkpoint: &'a Checkpoint,
    projector: &str,
    target: &ModelConfig,
) -> Result<Fields<'a>> {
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
    if top.get(key)? != Some(projector) {
        return Err(top.refuse(key, format!("{projector:?} to fit {}", target.name)).into());
    }
    Ok(top.section("clip.vision"))
}

/// Refuses a tower whose last matrix, `projection`, does not fit `target`. Returns that matrix's inputs.
pub(super) fn projected_from(
    checkpoint: &Checkpoint,
    projection: &str,
    target: &ModelConfig,
) -> Result<usize> {
    let [found, inputs] = checkpoint.matrix(projection)?.shape();
    if found != target.hidden {
        let (tower, model) = (checkpoint.name().to_owned(), target.name.clone());
        return Err(ModelError::TowerWidth { tower, model, found, needed: target.hidden });
    }
    Ok(inputs)
}

/// The number at `key`, which must cut `width` into heads of a multiple of `step` channels.
pub(super) fn heads(
    keys: &Fields<'_>,
    names: Names,
    key: &str,
    [width, step]: [usize; 2],
) -> Result<usize> {
    let heads = keys.size(key, None)?;
    if !width.is_multiple_of(step * heads) {
        let needed = format!("a number that cuts {width} into heads of a multiple of {step}");
        return Err(keys.refuse(key, needed).into());
    }
    keys.expect(names.pick("head_dim", "attention.head_dim"), width / heads)?;
    keys.expect(names.pick("num_key_value_heads", "attention.head_count_kv"), heads)?;
    Ok(heads)
}

pub(super) fn theta(keys: &Fields<'_>, names: Names) -> Result<f32> {
    let (nested, key) =
        (keys.object("rope_parameters"), names.pick("rope_theta", "rope.freq_base"));
    // First releases call their RoPE "default", and transformers reads that as "axial".
    if nested.get("rope_type")? != Some("default") {
        nested.expect("rope_type", "axial")?;
    }
    let theta = positive(if nested.has(key) { &nested } else { keys }, key, Some(10_000.0))?;
    refuse_unknown(&nested)?;
    Ok(theta as f32)
}

pub(super) fn bounded(keys: &Fields<'_>, key: &str, default: usize, most: usize) -> Result<usize> {
    let size = keys.size(key, Some(default))?;
    if size > most { Err(keys.refuse(key, format!("at most {most}")).into()) } else { Ok(size) }
}
