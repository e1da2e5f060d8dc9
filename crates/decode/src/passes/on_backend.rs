//! A target, its drafters and its tower, on one backend. Parts of the target may be on others.

use blockdraft_backend::{Backend, Profile, Usage};
use blockdraft_draft::{Accepted, Drafter};
use blockdraft_models::{Input, LoadOptions, Model, ModelConfig, Placement, Site, VisionTower};
use blockdraft_verify::{Sampler, Step, Tree};

use super::seeing::BegunImage;
use super::sequences::{Cached, Sequence};
use super::{Accounts, Passes};
use crate::Setup;
use crate::error::Result;
use crate::memory_plan::WeightBytes;

pub(crate) struct OnBackend<B: Backend> {
    pub(super) model: Model<B>,
    pub(super) drafters: Vec<Box<dyn Drafter<B>>>,
    /// The numbers of those that follow the sequences: at most two.
    pub(super) active: Vec<usize>,
    pub(super) tower: Option<VisionTower<B>>,
    pub(super) begun_image: Option<BegunImage<B>>,
    /// After all that holds its memory, since fields are dropped in order.
    pub(super) backend: B,
    pub(super) placement: Placement,
    pub(super) options: LoadOptions,
    /// The target's weights that one row goes through.
    pub(super) row_weights: usize,
    pub(super) sequences: Vec<Sequence>,
    weights: WeightBytes,
    taps: Vec<usize>,
}

impl<B: Backend> OnBackend<B> {
    pub(crate) fn load(mut backend: B, setup: &Setup<'_>) -> Result<Self> {
        let Setup { target, options, .. } = *setup;
        let loaded = |backend: &B| backend.usage().map_or(0, |usage| usage.weights);
        // Drafters go first, so that a misfit is refused before the long part of loading.
        let drafters = setup.drafters().map(|source| source.load(&mut backend, target, options));
        let mut drafters: Vec<_> = drafters.collect::<Result<_>>()?;
        let mut weights = WeightBytes { drafter: loaded(&backend), ..WeightBytes::default() };
        let placement = setup.placement.cloned().unwrap_or_default();
        let model = Model::load_placed(&mut backend, target, options, &placement)?;
        [weights.row, weights.lent_row] = model.row_bytes();
        weights.target = loaded(&backend) - weights.drafter;
        let config = model.config();
        let load_tower = |tower| VisionTower::load(&mut backend, tower, config, options);
        let tower = setup.tower.map(load_tower).transpose()?;
        for drafter in drafters.iter_mut().filter(|_| setup.checkpoints > 0) {
            // It can then go back as far as the target, and so costs the prefix cache no hit.
            drafter.retain(config.reach().unwrap_or(usize::MAX));
        }
        let in_memory = target.tensors().filter(|own| !ModelConfig::stays_on_disk(own.name()));
        let all: usize = in_memory.map(|tensor| tensor.shape().iter().product::<usize>()).sum();
        let [experts, chosen] = config.expert_weights();
        Ok(OnBackend {
            // Packed weights count for less than they are, so the difference alone may be too small.
            row_weights: all.saturating_sub(experts).max(config.vocab * config.hidden) + chosen,
            model,
            active: (0..drafters.len()).collect(),
            drafters,
            tower,
            begun_image: None,
            backend,
            placement,
            options,
            sequences: Vec::new(),
            weights,
            taps: Vec::new(),
        })
    }
}

impl<B: Backend> Passes for OnBackend<B> {
    fn config(&self) -> &ModelConfig {
        self.model.config()
    }

    fn prefill_rows(&self) -> usize {
        B::PREFILL_ROWS
    }

    fn forward(&mut self, inputs: &[Input<'_>]) -> Result<()> {
        let mut readers = Vec::from_iter(self.active.iter().map(|&own| self.drafters[own].taps()));
        readers.extend(readers.is_empty().then_some(&self.taps[..]));
        Ok(self.model.forward_for(&mut self.backend, inputs, &readers).map(drop)?)
    }

    fn walk(&mut self, trees: &mut [(&Tree, &mut Sampler)]) -> Result<Vec<Vec<Step>>> {
        Ok(self.backend.walk(self.model.logits(), trees)?)
    }

    fn logits_of(&mut self, row: usize) -> Result<Vec<f32>> {
        Ok(self.backend.read_row(self.model.logits(), row)?)
    }

    fn likeliest(&mut self, count: usize) -> Result<Vec<Vec<(u32, f32)>>> {
        Ok(self.backend.candidates(self.model.logits(), count)?)
    }

    fn tap(&mut self, layers: &[usize]) {
        self.taps = layers.to_vec();
    }

    fn features(&mut self) -> Result<Vec<f32>> {
        Ok(self.backend.read(self.model.as_target().features)?)
    }

    fn commit(&mut self, paths: &[(usize, &Tree, &[usize])]) -> Result<()> {
        let mut kept = Vec::new();
        let mut first_row = 0;
        for &(sequence, tree, path) in paths {
            self.model.commit(&mut self.backend, sequence, path)?;
            let tokens = Vec::from_iter(path.iter().map(|&node| tree.tokens()[node]));
            let rows = Vec::from_iter(path.iter().map(|node| first_row + node));
            kept.push((sequence, tokens, rows, self.grids(sequence)));
            first_row += tree.width();
        }
        for (reader, &number) in self.active.iter().enumerate() {
            let accepted = kept.iter().map(|(own, tokens, rows, grids)| {
                Accepted::new(*own, tokens, rows).with_images(grids)
            });
            let target = self.model.target_for(reader);
            self.drafters[number].extend(&mut self.backend, &target, &Vec::from_iter(accepted))?;
        }
        for (sequence, tokens, ..) in kept {
            self.sequence(sequence).committed.extend(tokens);
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        self.placement.sites().try_for_each(Site::finish)?;
        Ok(self.backend.finish()?)
    }

    fn check_device(&mut self) -> Result<()> {
        let mut buffer = B::Buffer::default();
        self.backend.write(&mut buffer, &[0.0], 1)?;
        self.backend.read(&buffer)?;
        Ok(self.placement.sites().try_for_each(Site::finish)?)
    }
}

impl<B: Backend> Accounts for OnBackend<B> {
    fn weight_bytes(&self) -> &[(&'static str, usize)] {
        self.model.weight_bytes()
    }

    fn cache_bytes(&self) -> usize {
        self.model.cache_bytes()
    }

    fn weights(&self) -> WeightBytes {
        self.weights
    }

    fn usage(&self) -> Option<Usage> {
        self.backend.usage()
    }

    fn placement(&self) -> &Placement {
        &self.placement
    }

    fn claim(&mut self, bytes: usize) -> Result<()> {
        Ok(self.backend.claim(bytes)?)
    }

    fn kernel_launches(&self) -> u64 {
        self.backend.kernel_launches()
            + self.placement.sites().map(Site::kernel_launches).sum::<u64>()
    }

    fn start_profile(&mut self) {
        self.backend.start_profile();
        self.placement.sites().for_each(Site::start_profile);
    }

    fn finish_profile(&mut self) -> Result<Profile> {
        let mut profile = self.backend.finish_profile()?;
        for site in self.placement.sites() {
            profile.absorb(site.finish_profile()?);
        }
        Ok(profile)
    }
}
