//! The architectures. Each file turns a checkpoint's settings into a [`ModelSpec`], and nothing outside
//! this folder asks which one a model is.

mod glimmer;
mod granite_moe;
mod hybrid;
mod llama;
mod mistral;
mod mixture;
mod pattern;
mod qwen2;
mod qwen3;
mod qwen35;
mod qwen35_moe;
mod qwen3_moe;
mod qwen4;
mod qwen4_moe;
mod settings;
mod smollm3;

use blockdraft_formats::Checkpoint;

use self::settings::{Settings, Usual};
use crate::ModelError;
use crate::error::Result;
use crate::parts::Names;
use crate::spec::{DrafterFamily, ModelSpec};

const ALL: &[Architecture] = &[
    llama::ARCHITECTURE,
    smollm3::ARCHITECTURE,
    mistral::ARCHITECTURE,
    qwen2::ARCHITECTURE,
    qwen3::ARCHITECTURE,
    qwen35::ARCHITECTURE,
    glimmer::ARCHITECTURE,
    granite_moe::ARCHITECTURE,
    qwen3_moe::ARCHITECTURE,
    qwen35_moe::ARCHITECTURE,
    qwen4::ARCHITECTURE,
    qwen4_moe::ARCHITECTURE,
];

struct Architecture {
    /// Its values of `model_type`.
    in_json: &'static [&'static str],
    /// Its value of `general.architecture`, which is empty if llama.cpp cannot convert it.
    in_gguf: &'static str,
    /// The classes of block drafters that are named after it.
    drafters: &'static [(&'static str, DrafterFamily)],
    describe: fn(&Settings<'_>) -> Result<ModelSpec>,
}

impl Architecture {
    fn names(&self, format: Names) -> &[&'static str] {
        match format.is_gguf() {
            true if self.in_gguf.is_empty() => &[],
            true => std::slice::from_ref(&self.in_gguf),
            false => self.in_json,
        }
    }
}

/// Describes the model in a checkpoint, and returns the settings that were read for it.
pub(crate) fn describe(checkpoint: &Checkpoint) -> Result<(ModelSpec, Settings<'_>)> {
    let names = Names::of(checkpoint);
    let top = checkpoint.config()?;
    let kind: &str = top.require(names.pick("model_type", "general.architecture"))?;
    let Some(architecture) = ALL.iter().find(|known| known.names(names).contains(&kind)) else {
        let supported = Vec::from_iter(ALL.iter().flat_map(|known| known.names(names)).copied());
        return Err(ModelError::Architecture {
            file: top.file().to_owned(),
            found: kind.to_owned(),
            supported: supported.join(", "),
        });
    };
    let settings = Settings::read(checkpoint, top, kind)?;
    let spec = (architecture.describe)(&settings)?;
    settings.refuse_undescribed(&spec)?;
    Ok((spec, settings))
}

impl DrafterFamily {
    /// The family of a class in a `config.json`'s `architectures`, if it is named after a target's.
    pub fn of_class(class: &str) -> Option<DrafterFamily> {
        let mut classes = ALL.iter().flat_map(|architecture| architecture.drafters);
        classes.find(|(name, _)| *name == class).map(|&(_, family)| family)
    }
}
