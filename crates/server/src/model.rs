//! What clients are told of the model.

use blockdraft_runtime::{Checkpoint, Engine};
use jiff::Timestamp;

/// What only a model's files say of it.
#[derive(Clone, Debug, Default)]
pub struct ModelOrigin {
    pub(crate) format: &'static str,
    pub(crate) architecture: String,
    pub(crate) parameters: usize,
}

impl ModelOrigin {
    /// Reads it from the target's checkpoint.
    pub fn of(target: &Checkpoint) -> Self {
        let (format, key) = match target.is_gguf() {
            true => ("gguf", "general.architecture"),
            false => ("safetensors", "model_type"),
        };
        let architecture = target.config().and_then(|config| config.require::<&str>(key));
        ModelOrigin {
            format,
            architecture: architecture.unwrap_or_default().to_owned(),
            parameters: target.tensors().map(|own| own.shape().iter().product::<usize>()).sum(),
        }
    }
}

/// What the loaded engine says of it.
pub(crate) struct Model {
    /// Empty if it has none.
    pub(crate) template: String,
    pub(crate) reasons: bool,
    pub(crate) weight_bytes: usize,
    /// The format of most of them.
    pub(crate) weight_format: &'static str,
    /// Those of them that are not in the host's memory.
    pub(crate) card_bytes: usize,
    pub(crate) parallel: usize,
    pub(crate) loaded: Timestamp,
}

impl Model {
    pub(crate) fn new(engine: &Engine) -> Self {
        let template = engine.template().map_or("", |template| template.source()).to_owned();
        let weight_bytes: usize = engine.weight_bytes().iter().map(|(_, bytes)| bytes).sum();
        let on_host = engine.placement().iter().filter(|share| share.card.is_none());
        let host_bytes = on_host.map(|share| share.plan.weight_bytes()).sum();
        Model {
            reasons: ["</think>", "reasoning_content"].iter().any(|sign| template.contains(sign)),
            weight_bytes,
            weight_format: engine.weight_bytes().first().map_or("", |(format, _)| format),
            card_bytes: weight_bytes.saturating_sub(host_bytes),
            parallel: engine.capacity().parallel,
            loaded: Timestamp::now(),
            template,
        }
    }
}
