//! Loading an engine.

use blockdraft_backend::KvFormat;
use blockdraft_cpu::{Cpu, Isa};
use blockdraft_formats::{Checkpoint, FormatError};
use blockdraft_models::{LoadOptions, ModelConfig, Quantization};
use blockdraft_text::{ChatTemplate, Tokenizer};
use blockdraft_verify::Sampling;

use crate::Engine;
use crate::decoder::Decoder;
use crate::error::Result;

/// The settings of an [`Engine`] that are fixed when it loads.
#[must_use]
pub struct EngineBuilder<'a> {
    target: &'a Checkpoint,
    drafter: Option<&'a Checkpoint>,
    options: LoadOptions,
    context: Option<usize>,
    threads: Option<usize>,
    isa: Isa,
}

impl<'a> EngineBuilder<'a> {
    pub(crate) fn new(target: &'a Checkpoint) -> Self {
        EngineBuilder {
            target,
            drafter: None,
            options: LoadOptions::default(),
            context: None,
            threads: None,
            isa: Isa::best(),
        }
    }

    /// Speculates with this drafter. Building fails if it does not fit the target.
    pub fn drafter(self, drafter: &'a Checkpoint) -> Self {
        EngineBuilder { drafter: Some(drafter), ..self }
    }

    /// What to do with float weights, the drafter's too.
    pub fn quantization(mut self, quantization: Quantization) -> Self {
        self.options.quantization = quantization;
        self
    }

    /// The format of the caches. The default is f16.
    pub fn kv(mut self, format: KvFormat) -> Self {
        self.options.kv = format;
        self
    }

    /// The most tokens in a prompt and its reply together. The default is the trained length. It
    /// takes no memory until it is used.
    pub fn context(self, tokens: usize) -> Self {
        EngineBuilder { context: Some(tokens), ..self }
    }

    /// The default is one thread for each physical core.
    pub fn threads(self, threads: usize) -> Self {
        EngineBuilder { threads: Some(threads.max(1)), ..self }
    }

    /// The CPU kernels' instruction set. The default is the fastest.
    pub fn isa(self, isa: Isa) -> Self {
        EngineBuilder { isa, ..self }
    }

    /// Loads everything. The checkpoints are not needed afterwards.
    pub fn build(self) -> Result<Engine> {
        let context = self.context.unwrap_or(ModelConfig::read(self.target)?.context);
        let threads = self.threads.unwrap_or_else(Cpu::default_threads);
        Ok(Engine {
            tokenizer: Tokenizer::load(self.target)?,
            template: ChatTemplate::load(self.target)?,
            sampling: recommended_sampling(self.target)?,
            decoder: Box::new(Decoder::load(
                Cpu::new(self.isa, threads)?,
                self.target,
                self.drafter,
                self.options,
            )?),
            device: format!(
                "{}, {threads} thread{}",
                self.isa,
                if threads == 1 { "" } else { "s" }
            ),
            context,
        })
    }
}

fn recommended_sampling(checkpoint: &Checkpoint) -> std::result::Result<Sampling, FormatError> {
    let mut sampling = Sampling::default();
    let (keys, penalty_key) = match checkpoint.settings("generation_config.json") {
        Some(keys) => {
            // transformers ignores the temperature unless `do_sample` is set.
            if keys.get("do_sample")?.unwrap_or(false) {
                sampling.temperature = keys.get("temperature")?.unwrap_or(1.0);
            }
            (keys, "repetition_penalty")
        }
        None => {
            let keys = checkpoint.config()?.section("general.sampling");
            sampling.temperature = keys.get("temp")?.unwrap_or(0.0);
            (keys, "penalty_repeat")
        }
    };
    sampling.top_k = keys.get::<i64>("top_k")?.map_or(0, |k| k.max(0) as usize);
    sampling.top_p = keys.get("top_p")?.unwrap_or(1.0);
    sampling.min_p = keys.get("min_p")?.unwrap_or(0.0);
    sampling.repetition_penalty = keys.get(penalty_key)?.unwrap_or(1.0);
    Ok(sampling)
}
