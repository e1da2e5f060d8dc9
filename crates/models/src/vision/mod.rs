//! The vision towers, which turn an image into rows for the text model. [`windowed`] and [`global`] each
//! read and load one kind, and the rest runs either.
//!
//! Patches go through a tower one window at a time, so only the residual stream and one layer's keys and
//! values grow with the image. For Glimmer's tower and its largest image, each of those is 96 MiB.

mod affine;
mod config;
mod embedding;
mod global;
mod grid;
mod layer;
mod patches;
mod processor;
mod resize;
mod windowed;
mod windows;

use blockdraft_backend::{Backend, KvFormat, Norm};
use blockdraft_formats::Checkpoint;
use blockdraft_quant::{Encoded, Format};

use self::affine::{LayerNorm, Linear};
use self::config::Design;
pub use self::config::VisionConfig;
pub use self::embedding::Embedding;
use self::layer::Layer;
pub use self::patches::Patches;
pub use self::resize::Pixels;
use crate::error::Result;
use crate::parts::{Names, Weights};
use crate::{LoadOptions, ModelConfig};

/// A vision tower on one backend, which every call must be given.
pub struct VisionTower<B: Backend> {
    config: VisionConfig,
    kv: KvFormat,
    parts: Parts<B>,
}

/// A tower's weights, in the order of their use.
struct Parts<B: Backend> {
    patch_embedding: B::Matrix,
    /// `[side, side, width]`, which the host samples.
    position_table: Vec<f32>,
    first_norm: Option<LayerNorm<B>>,
    layers: Vec<Layer<B>>,
    last_norm: LayerNorm<B>,
    /// With a GELU between each and the next.
    projector: Vec<Linear<B>>,
    closing_norm: Option<Norm<B>>,
}

impl<B: Backend> VisionTower<B> {
    /// Loads the tower of `target` from its safetensors checkpoint, or from an mmproj file.
    pub fn load(
        b: &mut B,
        checkpoint: &Checkpoint,
        target: &ModelConfig,
        options: LoadOptions,
    ) -> Result<Self> {
        let (config, names) = (VisionConfig::read(checkpoint, target)?, Names::of(checkpoint));
        let mut weights = Weights::new(b, checkpoint, options.quantization);
        let (parts, root) = match &config.design {
            Design::Windowed(own) => {
                (windowed::load(&mut weights, names, (&config, own), target)?, windowed::ROOT)
            }
            Design::Global => (global::load(&mut weights, names, &config, target)?, global::ROOT),
        };
        weights.finish(|name| !names.is_gguf() && !name.starts_with(root))?;
        // Eight bits would save little here, and cost accuracy in every layer.
        let kv = if options.kv == KvFormat::F32 { KvFormat::F32 } else { KvFormat::F16 };
        Ok(VisionTower { config, kv, parts })
    }

    /// The tower's dimensions.
    pub fn config(&self) -> &VisionConfig {
        &self.config
    }

    /// A row for each of the image's tokens, for [`Input::with_embeddings`](crate::Input::with_embeddings).
    /// Its scratch is freed when it returns.
    pub fn embed(&self, b: &mut B, patches: &Patches) -> Result<Vec<f32>> {
        let mut embedding = self.begin(b, patches)?;
        self.advance(b, (&mut embedding, patches), &mut { usize::MAX })?;
        self.finish(b, embedding)
    }

    /// Embeds a blank image of the largest size, so that a backend can count the memory it takes.
    pub fn embed_largest_blank(&self, b: &mut B) -> Result<()> {
        self.embed(b, &self.config.largest_blank()).map(drop)
    }
}

/// A patch embedding with rows of `columns`. What is `stored` has a run of `len` weights for each of a
/// video's `frames` in turn. An image is the same in every frame, so those are summed.
fn summed_frames<B: Backend>(
    b: &mut B,
    stored: &[f32],
    [frames, len]: [usize; 2],
    columns: usize,
) -> Result<B::Matrix> {
    let summed = stored
        .chunks(frames * len)
        .flat_map(|runs| (0..len).map(move |at| runs[at..].iter().step_by(len).sum::<f32>()));
    Ok(b.matrix(&Encoded::from_floats(Format::F32, &Vec::from_iter(summed), columns))?)
}
