//! Loading an engine.

use blockdraft_backend::KvFormat;
use blockdraft_cpu::{Cpu, Isa};
use blockdraft_formats::{Checkpoint, FormatError};
use blockdraft_models::{LoadOptions, ModelConfig, Quantization};
use blockdraft_text::{ChatTemplate, Tokenizer};
use blockdraft_verify::Sampling;

use crate::decoder::{Decode, Decoder, Source};
use crate::error::Result;
use crate::image_prompt::ImageMarkup;
use crate::{Device, Engine};

/// The settings of an [`Engine`] that are fixed when it loads.
#[must_use]
pub struct EngineBuilder<'a> {
    target: &'a Checkpoint,
    drafter: Option<Source<'a>>,
    tower: Option<&'a Checkpoint>,
    options: LoadOptions,
    context: Option<usize>,
    threads: Option<usize>,
    isa: Isa,
    device: Device,
}

impl<'a> EngineBuilder<'a> {
    pub(crate) fn new(target: &'a Checkpoint) -> Self {
        EngineBuilder {
            target,
            drafter: None,
            tower: None,
            options: LoadOptions::default(),
            context: None,
            threads: None,
            isa: Isa::best(),
            device: Device::Auto,
        }
    }

    /// Speculates with this drafter. Building fails if it does not fit the target.
    pub fn drafter(self, drafter: &'a Checkpoint) -> Self {
        EngineBuilder { drafter: Some(Source::Checkpoint(drafter)), ..self }
    }

    /// Speculates with the target's own MTP head. Building fails if it has none.
    pub fn mtp(self) -> Self {
        EngineBuilder { drafter: Some(Source::Mtp), ..self }
    }

    /// Loads a vision tower, so that requests can have images. `tower` is the target itself if that is
    /// safetensors, or else its mmproj file. Building fails if it does not fit the target.
    pub fn vision(self, tower: &'a Checkpoint) -> Self {
        EngineBuilder { tower: Some(tower), ..self }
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

    /// Where to run. The default is [`Device::Auto`].
    pub fn device(self, device: Device) -> Self {
        EngineBuilder { device, ..self }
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
        let (tokenizer, template) =
            (Tokenizer::load(self.target)?, ChatTemplate::load(self.target)?);
        let image_markup = self
            .tower
            .map(|tower| ImageMarkup::read(tower, self.target, &tokenizer))
            .transpose()?;
        let sampling = recommended_sampling(self.target)?;
        let (device, (decoder, description)) = match self.device {
            Device::Cpu => (Device::Cpu, self.load_on_cpu()?),
            Device::Auto => match self.load_on_card() {
                Err(reason) if reason.is_the_devices() => {
                    let (decoder, cpu) = self.load_on_cpu()?;
                    (Device::Cpu, (decoder, format!("{cpu}; {reason}")))
                }
                loaded => (Device::Cuda, loaded?),
            },
            card => (card, self.load_on_card()?),
        };
        Ok(Engine {
            decoder,
            tokenizer,
            template,
            image_markup,
            sampling,
            device,
            description,
            context,
        })
    }

    fn load_on_cpu(&self) -> Result<(Box<dyn Decode>, String)> {
        let threads = self.threads.unwrap_or_else(Cpu::default_threads);
        let decoder =
            Decoder::load(Cpu::new(self.isa, threads)?, self.target, self.drafter, self.options)?
                .with_vision(self.tower, self.options)?;
        Ok((
            Box::new(decoder),
            format!("{}, {threads} thread{}", self.isa, if threads == 1 { "" } else { "s" }),
        ))
    }

    fn load_on_card(&self) -> Result<(Box<dyn Decode>, String)> {
        let cuda = self.device.open_card()?;
        let name = cuda.name().to_owned();
        let decoder = Decoder::load(cuda, self.target, self.drafter, self.options)?;
        Ok((Box::new(decoder.with_vision(self.tower, self.options)?), name))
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
