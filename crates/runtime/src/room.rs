//! Planning memory: whether a model fits a device, and with what.

use blockdraft_decode::Language;
use blockdraft_models::{ModelConfig, Split};

use crate::device::unavailable;
use crate::{
    Device, EngineBuilder, Error, Format, KvFormat, MemoryPlan, Quantization, Result, Saving,
    Share, card, host,
};

/// A model that has no room for this many tokens is refused, unless fewer are asked for.
const LEAST_CONTEXT: usize = 1024;

/// Settings for the memory at hand, and what each device would hold.
pub struct Arrangement<'a> {
    /// The settings.
    pub builder: EngineBuilder<'a>,
    /// What they give up.
    pub savings: Vec<Saving>,
    /// For each device that is used: at least one.
    pub shares: Vec<Share>,
    /// Among all the devices that were offered, unless the first has it all.
    pub(crate) split: Option<Split>,
}

impl Arrangement<'_> {
    /// The kind of its first device.
    pub fn device(&self) -> Device {
        self.builder.device
    }

    /// The most tokens that the cache could hold.
    pub fn max_context(&self) -> usize {
        self.shares.iter().map(|own| own.plan.max_context(own.budget)).min().unwrap_or(0)
    }
}

impl<'a> EngineBuilder<'a> {
    /// The memory that the whole engine would take, on one card unless the device is the CPU. It needs no
    /// card and reads no matrix, and it is most exact for contexts that come near `budget` bytes.
    pub fn plan(&self, budget: usize) -> Result<MemoryPlan> {
        // The program's own memory includes the tokenizer.
        let _language = Language::read(self.setup.target)?;
        self.rehearse(budget)
    }

    /// An arrangement of these settings if it fits, or else a refusal that names those which would.
    pub(crate) fn unless_too_large(self, arranged: Arrangement<'a>) -> Result<Arrangement<'a>> {
        let context = self.least_tokens()?;
        if arranged.max_context() >= context {
            return Ok(arranged);
        }
        let Share { plan, budget, .. } = &arranged.shares[0];
        Err(Error::DoesNotFit {
            device: arranged.device().name(),
            context,
            needed: plan.total_bytes(context),
            free: *budget,
            advice: self.advice(arranged.max_context(), *budget)?,
        })
    }

    pub(crate) fn rehearse(&self, budget: usize) -> Result<MemoryPlan> {
        match self.device {
            Device::Cpu => host::plan(&self.setup, budget),
            Device::External => Err(unavailable(self.device)),
            _ => card::plan(&self.setup, budget),
        }
    }

    /// On the CPU only the least context has to fit, so the rehearsal can be short.
    pub(crate) fn rehearse_for_loading(&self, budget: usize) -> Result<MemoryPlan> {
        let mut short = *self;
        if self.device == Device::Cpu {
            short.setup.context = self.setup.context.and(Some(self.least_tokens()?));
            short.setup.cache_tokens = None;
        }
        short.rehearse(budget)
    }

    /// The tokens that must fit, for it to load.
    pub(crate) fn least_tokens(&self) -> Result<usize> {
        match self.setup.cache_tokens.or(self.setup.context) {
            // Host memory comes and goes, so a context that was asked for may still be used in part.
            Some(asked) if self.device != Device::Cpu => Ok(asked),
            _ => Ok(self.wanted_context()?.min(LEAST_CONTEXT)),
        }
    }

    /// The first settings that fit one card or the host, or else its own.
    pub(crate) fn least_saving(
        self,
        card: Option<usize>,
        budget: usize,
        rehearse: fn(&Self, usize) -> Result<MemoryPlan>,
    ) -> Result<Arrangement<'a>> {
        let layers = ModelConfig::read(self.setup.target)?.layers;
        let room_for = |(builder, savings)| {
            let plan = rehearse(&builder, budget)?;
            Ok::<_, Error>(Arrangement {
                builder,
                savings,
                shares: vec![Share { card, layers, budget, plan, ..Share::default() }],
                split: None,
            })
        };
        let whole = match room_for((self, Vec::new())) {
            Err(error) if self.may_drop_drafter() => {
                let mut room = self.without_drafter().least_saving(card, budget, rehearse)?;
                room.savings.insert(0, Saving::UnusableDrafter(error.to_string()));
                return Ok(room);
            }
            whole => whole?,
        };
        let least = self.least_tokens()?;
        if whole.max_context() >= least {
            return Ok(whole);
        }
        // An MTP head that cannot load is only a way that does not help.
        let mut lighter = self.lighter().into_iter().filter_map(|way| room_for(way).ok());
        Ok(lighter.find(|room| room.max_context() >= least).unwrap_or(whole))
    }

    fn advice(self, fitting_tokens: usize, budget: usize) -> Result<String> {
        let mut ways = Vec::new();
        if fitting_tokens > 0 {
            ways.push(format!("a context of {fitting_tokens}"));
        }
        for (way, other) in [
            ("a q8_0 cache", self.kv(KvFormat::Q8_0)),
            ("a q4_0 cache", self.kv(KvFormat::Q4_0)),
            ("no drafter", self.without_drafter()),
            ("no vision tower", self.without_vision()),
            (
                "one request at a time and two checkpoints",
                self.parallel(1).checkpoints(self.setup.checkpoints.min(2)),
            ),
            ("weights quantized to q4_k", self.quantization(Quantization::To(Format::Q4_K))),
        ] {
            if other.rehearse_for_loading(budget)?.total_bytes(self.least_tokens()?) <= budget {
                ways.push(way.to_owned());
            }
        }
        Ok(match &ways[..] {
            [] => "it needs a smaller file".to_owned(),
            ways => format!("it would fit with {}", ways.join(", or ")),
        })
    }
}
