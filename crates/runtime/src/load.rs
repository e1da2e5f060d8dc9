//! Loading an engine: on the fastest devices that can hold it, with as much cache as fits there.

use blockdraft_backend::{Backend, BackendError};
use blockdraft_cpu::Cpu;
use blockdraft_decode::Language;
use blockdraft_models::{Placement, Site};

use crate::card::{self, Card};
use crate::device::is_the_devices_fault;
use crate::{
    Arrangement, Decoder, Device, Engine, EngineBuilder, Error, Result, Saving, Share, host,
    learned,
};

/// More cards than one machine has.
const MOST_CARDS: usize = 64;

impl<'a> EngineBuilder<'a> {
    /// What [`build`](Self::build) would load where, without reading a matrix. If nothing fits, it is the
    /// whole model on one device. With `memory`, each card is taken to have that many bytes, or the host if
    /// it would use no card. Without, it is None if a card cannot be asked.
    pub fn arrange(self, memory: Option<usize>) -> Result<Option<Arrangement<'a>>> {
        // The program's own memory includes the tokenizer.
        let _language = Language::read(self.setup.target)?;
        let cards = (self.device != Device::Cpu).then(|| self.open_cards().ok()).flatten();
        match (self.device, cards, memory) {
            (Device::Cpu | Device::Auto, None, _) => {
                self.on_host(memory.unwrap_or_else(|| self.host_budget()), Self::rehearse).map(Some)
            }
            (_, _, Some(bytes)) => {
                let cards = self.card_numbers().iter().map(|&number| (number, bytes));
                self.on_cards(cards.collect(), || Ok(Vec::new())).map(Some)
            }
            (_, cards, None) => cards.map(|mut cards| self.arrange_on(&mut cards)).transpose(),
        }
    }

    /// Loads everything, if it fits. The checkpoints are not needed afterwards.
    pub fn build(self) -> Result<Engine> {
        // Before any plan, since the program's own memory includes the tokenizer.
        let language = Language::read(self.setup.target)?;
        match self.load(&language) {
            // Damage shows only as the weights are read, which a plan does not do.
            Err(error @ Error::Draft(_)) if self.may_drop_drafter() => {
                let mut engine = self.without_drafter().load(&language)?;
                engine.savings.insert(0, Saving::UnusableDrafter(error.to_string()));
                Ok(engine)
            }
            loaded => loaded,
        }
    }

    /// Loads everything onto a backend of the caller's, whose device is [`Device::External`].
    ///
    /// Nothing can know that backend's memory, so the engine has an empty plan, gives nothing up, and
    /// takes the context that was set or else the trained length. A cache on disk is refused, since
    /// only the caller can name the backend's arithmetic: see [`Decoder::keep_on_disk`]. What is
    /// [remembered](Self::remember_in) goes by the backend's type.
    pub fn build_on<B: Backend>(self, backend: B) -> Result<Engine> {
        let name = std::any::type_name::<B>();
        if self.cache_dir.is_some() {
            let what = "`cache_dir`; call `keep_on_disk` on its engine".to_owned();
            return Err(BackendError::Unsupported { backend: name, what }.into());
        }
        let mut decoder = Decoder::load(backend, &self.setup)?;
        if let Some(folder) = self.planner_dir {
            decoder.planner_mut().remember_in(learned::file(folder, &self.setup, name)?);
        }
        Ok(Engine {
            device: Device::External,
            description: name.to_owned(),
            shares: vec![Share { layers: decoder.config().layers, ..Share::default() }],
            savings: Vec::new(),
            decoder,
        })
    }

    fn load(self, language: &Language) -> Result<Engine> {
        if self.device == Device::Cpu {
            return self.load_on_cpu(language);
        }
        match self.load_on_cards(language) {
            Err(reason) if self.device == Device::Auto && is_the_devices_fault(&reason) => {
                let mut engine = self.load_on_cpu(language)?;
                engine.description += &format!("; {reason}");
                Ok(engine)
            }
            loaded => loaded,
        }
    }

    fn load_on_cards(self, language: &Language) -> Result<Engine> {
        let mut cards = self.open_cards()?;
        let arranged = self.unless_too_large(self.arrange_on(&mut cards)?)?;
        cards.retain(|&(number, _)| arranged.shares.iter().any(|own| own.card == Some(number)));
        card::load(arranged, cards.into_iter().map(|(_, card)| card).collect(), language)
    }

    fn card_numbers(&self) -> &'a [usize] {
        if self.cards.is_empty() || self.device == Device::Auto { &[0] } else { self.cards }
    }

    fn open_cards(&self) -> Result<Vec<(usize, Card)>> {
        self.card_numbers().iter().map(|&own| Ok((own, Card::open(self.device, own)?))).collect()
    }

    /// It adds any further cards that it opens.
    fn arrange_on(self, cards: &mut Vec<(usize, Card)>) -> Result<Arrangement<'a>> {
        let budgets = |cards: &[(usize, Card)]| {
            let cap = self.memory.unwrap_or(usize::MAX);
            cards
                .iter()
                .map(|(number, card)| Ok((*number, card.budget()?.min(cap))))
                .collect::<Result<_>>()
        };
        self.on_cards(budgets(cards)?, || {
            let open = |number| Some((number, Card::open(self.device, number).ok()?));
            cards.extend((1..MOST_CARDS).filter_map(open));
            budgets(&cards[1..])
        })
    }

    fn host_budget(&self) -> usize {
        host::budget().min(self.memory.filter(|_| self.device == Device::Cpu).unwrap_or(usize::MAX))
    }

    /// With its description.
    pub(crate) fn open_cpu(&self) -> Result<(Cpu, String)> {
        let threads = self.thread_count();
        let plural = if threads == 1 { "" } else { "s" };
        Ok((Cpu::new(self.isa, threads)?, format!("{}, {threads} thread{plural}", self.isa)))
    }

    fn load_on_cpu(self, language: &Language) -> Result<Engine> {
        let arranged = self.on_host(self.host_budget(), Self::rehearse_for_loading)?;
        let arranged = self.device(Device::Cpu).unless_too_large(arranged)?;
        let (cpu, description) = self.open_cpu()?;
        arranged.load((cpu, Vec::new()), description, &self.isa.to_string(), language)
    }
}

impl Arrangement<'_> {
    /// `sites` are its devices after the first. `arithmetic` tells the backends from any others whose rounding could differ.
    pub(crate) fn load<B: Backend>(
        self,
        (backend, sites): (B, Vec<Site>),
        description: String,
        arithmetic: &str,
        language: &Language,
    ) -> Result<Engine> {
        let fitting = self.max_context();
        let Arrangement { builder, savings, shares, split } = self;
        let placement = split.map(|split| Placement::new(&split, sites));
        let mut setup = builder.setup;
        setup.placement = placement.as_ref();
        // Rounding and speed both depend on who runs what.
        let dealt = shares[1..].iter().map(|own| format!(", {} {}", own.layers, own.lent_layers));
        let dealt = String::from_iter(dealt);
        let wanted = setup.wanted_context()?;
        let context = if setup.context.is_some() { wanted } else { wanted.min(fitting) };
        // Other programs need the host's memory too.
        let spare = if builder.device == Device::Cpu { fitting / 2 } else { fitting };
        let usual = spare.clamp(context, setup.usual_cache_tokens(context));
        setup.context = Some(context);
        setup.cache_tokens = setup.cache_tokens.or(Some(usual));

        let mut decoder = Decoder::load_with(backend, &setup, language.clone())?;
        if let Some(folder) = builder.cache_dir {
            decoder.keep_on_disk(
                folder,
                &setup,
                &format!("{arithmetic}{dealt}"),
                builder.thread_count(),
            )?;
        }
        if let Some(folder) = builder.planner_dir {
            decoder.planner_mut().remember_in(learned::file(
                folder,
                &setup,
                &format!("{description}{dealt}"),
            )?);
        }
        Ok(Engine { decoder, device: builder.device, description, shares, savings })
    }
}
