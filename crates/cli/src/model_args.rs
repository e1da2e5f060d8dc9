//! The flags that choose and load a model and its drafter.

use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Result, anyhow, bail};
use blockdraft_hub::{Companion, Extent, Files, HubError, Wanted, bundled, published_drafter};
use blockdraft_runtime::{
    CacheDir, Engine, EngineBuilder, Isa, KvFormat, LearnedFile, Quantization, Saving, has_mtp,
};
use blockdraft_system::quoted;
use clap::ValueHint;
use clap::builder::RangedU64ValueParser;

use crate::capacity_args::CapacityArgs;
use crate::devices::{self, Devices};
use crate::drafters;
use crate::hub::hub;
use crate::input::{bytes, positions};
use crate::output::{note, prefill_bar, size};
use crate::suggest::OneOf;
use crate::vision::{Vision, WITHOUT_TOWER};

const QUANTIZATIONS: [&str; 18] = [
    "none", "q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k",
    "iq3_s", "iq4_nl", "iq4_xs", "mxfp4", "nvfp4", "f16", "bf16",
];

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Model")]
pub(crate) struct ModelArgs {
    /// A GGUF file, a checkpoint folder, or a hub id: owner/repo, owner/repo:Q4_K_M,
    /// owner/repo@revision, or the address of its page or file. Or any name that `models list` shows.
    #[arg(short, long, value_name = "MODEL", env = "BLOCKDRAFT_MODEL", default_value = bundled::TARGET, value_parser = model, value_hint = ValueHint::AnyPath)]
    model: String,
    /// auto (the best at hand or on the hub, with lookup), none, lookup, mtp, bundled, a path or a hub id. Repeat
    /// it, or write NAME+lookup, to add lookup to a drafter. Given two, as in auto+mtp, it uses the faster at each
    /// length of context [default: auto]
    #[arg(long, value_name = "DRAFTER", value_hint = ValueHint::AnyPath)]
    draft: Vec<String>,
    /// The vision tower of a GGUF model, loaded only to serve or for --image [default: a
    /// *mmproj*.gguf beside the model or in its repository]
    #[arg(long, value_name = "FILE")]
    mmproj: Option<PathBuf>,
    #[arg(skip)]
    vision: Vision,
    #[arg(skip)]
    capacity: CapacityArgs,
    #[arg(skip)]
    cache_dir: Option<CacheDir>,
    /// Quantize float weights on load [default: q8_0 for safetensors; a GGUF stays as it is]
    #[arg(long, value_name = "FORMAT", value_parser = OneOf { names: &QUANTIZATIONS, parse: quantization })]
    quant: Option<Quantization>,
    /// The format of the KV cache.
    #[arg(long, value_name = "FORMAT", default_value_t, value_parser = OneOf::<KvFormat> { names: &["f32", "f16", "q8_0", "q4_0"], parse: parsed })]
    kv: KvFormat,
    /// The most tokens in a prompt and its reply together, such as 4096 or 32k [default: the trained length, or what fits]
    #[arg(short, long, value_name = "N", value_parser = positions)]
    context: Option<usize>,
    /// Where to run: auto, cpu, cuda, or cards by number as in cuda:0,1. The CPU gets what the cards cannot
    /// hold. auto takes the first NVIDIA card, and others only if it is too small.
    #[arg(long, default_value = "auto", hide_possible_values = true, value_parser = OneOf { names: &["auto", "cpu", "cuda"], parse: devices::parse })]
    device: Devices,
    /// The most that each card may use, or with --device cpu the host, such as 12GiB or 12GB. fit takes it
    /// for what they have [default: what is free]
    #[arg(long, value_name = "SIZE", value_parser = bytes)]
    memory: Option<usize>,
    /// CPU threads, up to as many as the system can run at once [default: one for each physical core, less efficiency cores on ARM]
    #[arg(long, value_name = "N", value_parser = within(1, 1024))]
    threads: Option<usize>,
    /// CPU kernels [default: the fastest that this CPU has]
    #[arg(long, value_parser = OneOf::<Isa> { names: &["scalar", "avx2", "avx512-vnni", "neon", "neon-i8mm"], parse: parsed })]
    isa: Option<Isa>,
}

pub(crate) fn within(least: u64, most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least..=most)
}

/// A variable that is set to nothing counts as not set.
fn model(name: &str) -> Result<String> {
    let is_unset =
        name.is_empty() && std::env::var_os("BLOCKDRAFT_MODEL").is_some_and(|own| own.is_empty());
    Ok(if is_unset { bundled::TARGET } else { name }.to_owned())
}

fn parsed<T: FromStr<Err: std::fmt::Display>>(name: &str) -> Result<T> {
    name.parse().map_err(|error| anyhow!("{error}"))
}

fn quantization(name: &str) -> Result<Quantization> {
    Ok(if name.eq_ignore_ascii_case("none") {
        Quantization::None
    } else {
        Quantization::To(name.parse()?)
    })
}

pub(crate) struct Loaded {
    pub(crate) engine: Engine,
    /// The drafters in use, as the command line named them.
    pub(crate) drafters: Vec<String>,
    /// The hub id of the drafter that was published for the model, if it runs without a block drafter.
    pub(crate) published: Option<&'static str>,
    /// Whether the user has been told what would be faster.
    pub(crate) has_advised: bool,
}

impl ModelArgs {
    /// The same flags, for a command that drafts only if a drafter is named.
    pub(crate) fn plain_by_default(mut self) -> Self {
        if self.draft.is_empty() {
            self.draft.push("none".to_owned());
        }
        self
    }

    pub(crate) fn without_drafters(&self) -> Self {
        ModelArgs { draft: vec!["none".to_owned()], ..self.clone() }
    }

    pub(crate) fn name(&self) -> &str {
        &self.model
    }

    pub(crate) fn drafters(&self) -> &[String] {
        &self.draft
    }

    /// Those that were given, besides `--draft`, as a shell takes them.
    pub(crate) fn flags(&self) -> String {
        let quant = self.quant.map(|own| {
            if let Quantization::To(format) = own {
                format.name().to_lowercase()
            } else {
                "none".to_owned()
            }
        });
        let given = [
            ("model", Some(self.model.clone())),
            ("quant", quant),
            ("kv", (self.kv != KvFormat::default()).then(|| self.kv.to_string())),
            ("context", self.context.map(|own| own.to_string())),
            ("device", Some(self.device.to_string()).filter(|own| own != "auto")),
            ("memory", self.memory.map(|own| own.to_string())),
            ("threads", self.threads.map(|own| own.to_string())),
            ("isa", self.isa.map(|own| own.to_string())),
        ];
        let flags = given
            .into_iter()
            .filter_map(|(name, value)| Some(format!("--{name} {}", quoted(&value?))));
        Vec::from_iter(flags).join(" ")
    }

    /// The same flags for another model, with its weights as they are and no drafter.
    pub(crate) fn for_reference(&self, model: &str) -> Self {
        ModelArgs {
            model: model.to_owned(),
            quant: Some(Quantization::None),
            kv: KvFormat::F16,
            ..self.without_drafters()
        }
    }

    /// The same flags, for a command that may have images.
    pub(crate) fn with_vision(self, vision: Vision) -> Self {
        ModelArgs { vision, ..self }
    }

    pub(crate) fn with_capacity(self, capacity: CapacityArgs) -> Self {
        ModelArgs { capacity, ..self }
    }

    pub(crate) fn with_cache_dir(self, cache_dir: Option<CacheDir>) -> Self {
        ModelArgs { cache_dir, ..self }
    }

    pub(crate) fn memory(&self) -> Option<usize> {
        self.memory
    }

    #[cfg(unix)]
    pub(crate) fn names_context(&self) -> bool {
        self.context.is_some()
    }

    pub(crate) fn names_mmproj(&self) -> bool {
        self.mmproj.is_some()
    }

    pub(crate) fn open(&self) -> Result<Files> {
        self.open_to(Extent::Whole)
    }

    pub(crate) fn open_to(&self, extent: Extent) -> Result<Files> {
        let draft = drafters::choice(&self.draft)?;
        let wanted = Wanted::default().draft(draft).vision(self.vision).extent(extent);
        match hub().files(&self.model, &self.mmproj.iter().fold(wanted, Wanted::tower)) {
            Err(damaged @ HubError::DamagedTower { .. }) => bail!("{damaged}; {WITHOUT_TOWER}"),
            files => Ok(files?),
        }
    }

    pub(crate) fn builder<'a>(&'a self, files: &'a Files) -> EngineBuilder<'a> {
        let mut builder =
            Engine::builder_for(files).kv(self.kv).quantization(self.quant.unwrap_or_default());
        if let Some(context) = self.context {
            builder = builder.context(context);
        }
        if let Some(threads) = self.threads {
            builder = builder.threads(threads);
        }
        let builder = self.memory.into_iter().fold(builder, EngineBuilder::memory);
        self.capacity
            .apply(builder)
            .device(self.device.kind)
            .cards(&self.device.cards)
            .isa(self.isa.unwrap_or_else(Isa::best))
    }

    pub(crate) fn load(&self) -> Result<Loaded> {
        self.load_files(&self.open()?)
    }

    pub(crate) fn load_files(&self, files: &Files) -> Result<Loaded> {
        let builder = self.cache_dir.iter().fold(self.builder(files), EngineBuilder::cache_dir);
        let planner_dir = LearnedFile::default_folder();
        let builder = planner_dir.as_deref().into_iter().fold(builder, EngineBuilder::remember_in);
        let mut engine = builder.build()?;
        let weights: Vec<_> = engine
            .weight_bytes()
            .iter()
            .map(|&(format, bytes)| format!("{} of {format}", size(bytes)))
            .collect();
        note(format_args!(
            "model: {}, {}, on {} ({})",
            files.target.hub_id().unwrap_or_else(|| self.model.clone()),
            weights.join(" and "),
            engine.device(),
            engine.device_description()
        ));
        let shares = engine.placement();
        if shares.len() > 1 || shares[0].experts_in_memory.is_some() {
            let each =
                shares.iter().map(|own| format!("{own} ({})", size(own.plan.weight_bytes())));
            note(format_args!("placement: {}", Vec::from_iter(each).join(", ")));
        }
        if let Some(Companion::Apart(tower)) = &files.tower
            && !engine.savings().contains(&Saving::NoVision)
        {
            note(format_args!("vision tower: {}", tower.label()));
        }
        for saving in engine.savings() {
            note(format_args!("note: {saving}"));
        }
        let neural = files.drafters.neural.as_ref();
        let is_bundled = files.drafters.names().iter().any(|name| name == bundled::NAME);
        if is_bundled && !bundled::was_trained_for(&files.target)? {
            note(format_args!(
                "warning: the bundled drafter was trained for {}, and may guess badly here",
                bundled::TARGET
            ));
        }
        if self.context.is_some_and(|context| context > engine.config().context) {
            note(format_args!(
                "warning: the model was trained on contexts of at most {} tokens",
                engine.config().context
            ));
        }
        if engine.context() < engine.config().context
            && self.context.or(self.capacity.cache_tokens).is_none()
        {
            note(format_args!(
                "context: {} tokens, which is what fits in memory",
                engine.context()
            ));
        }
        let has_no_better =
            neural.and_then(|drafter| drafter.checkpoint.as_deref()).is_none_or(has_mtp);
        // For a model from the hub, it has been tried.
        let published = published_drafter(&files.target).filter(|_| has_no_better);
        if let (true, None, Some(id)) =
            (files.drafters.is_optional, files.target.hub_id(), published)
        {
            note(format_args!(
                "a drafter is published for this model; to fetch it, add --draft {id}"
            ));
        }
        engine.on_prefill(prefill_bar());
        Ok(Loaded {
            drafters: drafters::names_after(&files.drafters, engine.savings()),
            published,
            has_advised: false,
            engine,
        })
    }
}
