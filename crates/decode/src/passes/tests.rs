//! The same tokens as plain decoding, with a drafter that is right as often as the test wants.
//! The fixture drafter is untrained, so its drafts are seldom accepted.

use blockdraft_backend::KvFormat;
use blockdraft_cpu::{Cpu, Isa};
use blockdraft_draft::{Accepted, Anchor, DraftError, Drafter};
use blockdraft_formats::Checkpoint;
use blockdraft_models::{LoadOptions, Logits, Quantization, Target};
use blockdraft_quant::Format;
use blockdraft_testkit::fixture;
use blockdraft_verify::{Lattice, Shape, Shortlist};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::images::Grid;
use crate::{Decoder, DrafterSource, Finish, Image, Reply, Request, Setup};

/// Knows the whole sequence, and hides each true token among wrong ones.
struct Oracle {
    truth: Vec<u32>,
    seen: usize,
    /// What it must be told of the images.
    grids: Vec<Grid>,
    /// How far the true token's score leads, against noise of size 1.
    lead: f32,
    rng: fastrand::Rng,
}

impl Drafter<Cpu> for Oracle {
    fn taps(&self) -> &[usize] {
        &[]
    }

    fn depth(&self) -> usize {
        15
    }

    fn extend(
        &mut self,
        _: &mut Cpu,
        _: &Target<'_, Cpu>,
        accepted: &[Accepted<'_>],
    ) -> std::result::Result<(), DraftError> {
        assert!(
            self.truth[self.seen..].starts_with(accepted[0].tokens),
            "a drafter sees only committed tokens"
        );
        assert_eq!(accepted[0].images, self.grids);
        self.seen += accepted[0].tokens.len();
        Ok(())
    }

    fn truncate(&mut self, _: usize, len: usize) -> usize {
        self.seen = self.seen.min(len);
        self.seen
    }

    fn can_go_back(&self, _: usize, _: usize) -> bool {
        true
    }

    fn fork(&mut self, _: &mut Cpu, _: usize, _: usize) -> std::result::Result<(), DraftError> {
        panic!("the oracle follows one sequence")
    }

    fn parts(&mut self, _: usize) -> Vec<blockdraft_backend::Part<'_, Cpu>> {
        panic!("the oracle is never stored")
    }

    fn draft(
        &mut self,
        _: &mut Cpu,
        _: &Target<'_, Cpu>,
        anchors: &[Anchor<'_>],
        depth: usize,
    ) -> std::result::Result<Vec<Lattice>, DraftError> {
        assert_eq!(anchors[0].images, self.grids);
        let mut lattice = Lattice::new();
        for position in 0..depth.min(self.depth()) {
            let token = self.truth.get(self.seen + 1 + position).copied().unwrap_or(0);
            let scores = (0..if position == 0 { 3 } else { 9 })
                .map(|edge| self.rng.f32() + self.lead * f32::from(edge % 3 == 1));
            lattice.push(vec![(token + 1) % 512, token, (token + 2) % 512], scores.collect());
        }
        Ok(vec![lattice])
    }
}

/// `request` on one thread without a drafter, and on `threads` with an oracle that can draft past the end.
fn both_ways(
    request: &Request,
    options: LoadOptions,
    context: usize,
    threads: usize,
    (lead, lookup): (f32, bool),
) -> (Reply, Reply) {
    let target = Checkpoint::open(fixture("llama")).unwrap();
    let mut setup = Setup::new(&target);
    setup.options = options;
    let cpu = |threads| Cpu::new(Isa::best(), threads).unwrap();
    let mut unlimited = Decoder::load(cpu(1), &setup).unwrap();
    setup.context = Some(context);
    let mut decoder = Decoder::load(cpu(1), &setup).unwrap();
    let mut plain = Request { width: None, ..request.clone() };
    let expected = decoder.generate(&plain).unwrap();
    (plain.max_tokens, plain.stops, plain.ignore_eos) =
        (Some(expected.tokens.len() + 16), Vec::new(), true);
    let truth = [plain.prompt.clone(), unlimited.generate(&plain).unwrap().tokens].concat();

    let mut passes = OnBackend::load(cpu(threads), &setup).unwrap();
    let rng = fastrand::Rng::with_seed(1);
    passes.drafters.push(Box::new(Oracle { truth, seen: 0, grids: Vec::new(), lead, rng }));
    passes.active = vec![0];
    (decoder.planner, decoder.lookup) = (passes.new_planner(), lookup);
    decoder.passes = Box::new(passes);
    let found = decoder.generate(request).unwrap();
    assert_eq!(
        (&found.tokens, &found.text, found.finish),
        (&expected.tokens, &expected.text, expected.finish)
    );
    if let Some((_, before_last)) = found.tokens.split_last() {
        assert_eq!(
            decoder.passes.committed(ALONE),
            [&request.prompt, before_last].concat(),
            "the cache ends with the reply"
        );
    }
    (expected, found)
}

#[test]
fn drafters_are_told_of_grids_and_right_drafts_are_accepted_after_an_image() {
    let grid = Grid { start: 2, rows: 3, columns: 5 };
    for (model, tower, pad, grids) in
        [("qwen35", "qwen35vision", 509, vec![grid]), ("glimmer", "glimmer", 510, Vec::new())]
    {
        let [target, tower] = [model, tower].map(|name| Checkpoint::open(fixture(name)).unwrap());
        let setup = Setup { tower: Some(&tower), ..Setup::new(&target) };
        let cpu = || Cpu::new(Isa::best(), 1).unwrap();
        let mut request = Request::new(vec![1, pad, 2]);
        request.images = vec![Image::from_rgb("grey", vec![90; 3 * 24 * 40], 40).unwrap()];
        (request.max_tokens, request.ignore_eos) = (Some(33), true);
        let mut decoder = Decoder::load(cpu(), &setup).unwrap();
        let expected = decoder.generate(&request).unwrap().tokens;
        let truth = [decoder.expand_images(&request).unwrap(), expected.clone()].concat();

        let mut passes = OnBackend::load(cpu(), &setup).unwrap();
        let rng = fastrand::Rng::with_seed(1);
        passes.drafters.push(Box::new(Oracle { truth, seen: 0, grids, lead: 50.0, rng }));
        passes.active = vec![0];
        decoder.planner = passes.new_planner();
        decoder.passes = Box::new(passes);
        (request.width, request.shape) = (Some(8), Some(Shape::Chain));
        let found = decoder.generate(&request).unwrap();
        assert_eq!((found.tokens, found.steps), (expected, 4), "{model}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 96, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn speculation_never_changes_a_token(
        prompt in prop::collection::vec(0..512u32, 1..140),
        (width, shape, threads, lead) in (prop::option::weighted(0.7, 2..40usize), prop::sample::select(&[Shape::Chain, Shape::Tree]), 1..5usize, 0.0..4.0f32),
        (temperature, top_k, top_p, min_p, seed) in (prop::option::of(0.2..1.5f32), 0..30usize, 0.5..1.5f32, 0.0..0.05f32, any::<u64>()),
        (penalty, lookup) in (prop::option::of(0.1..1.0f32), any::<bool>()),
        kv in prop::sample::select(KvFormat::ALL),
        format in prop::sample::select(Format::ALL),
    ) {
        let mut request = Request::new(prompt);
        (request.width, request.shape, request.max_tokens) = (width, Some(shape), Some(60));
        let sampling = &mut request.sampling;
        (sampling.temperature, sampling.seed) = (temperature.unwrap_or(0.0), seed);
        (sampling.top_k, sampling.top_p, sampling.min_p) = (top_k, top_p.min(1.0), min_p);
        let penalty = penalty.unwrap_or(0.0);
        (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty) = (1.0 + penalty, penalty, penalty);
        let mut options = LoadOptions::default();
        (options.kv, options.quantization) = (kv, Quantization::To(format));
        both_ways(&request, options, 4096, threads, (lead, lookup));
    }
}

#[test]
fn every_limit_cuts_inside_an_accepted_block() {
    let run = |request: &Request, context| {
        both_ways(request, LoadOptions::default(), context, 2, (1e3, false)).1
    };
    let mut request = Request::new(vec![11, 22, 33]);
    (request.width, request.max_tokens, request.sampling.temperature) = (Some(8), Some(25), 1.0);
    request.shape = Some(Shape::Chain);
    let whole = run(&request, 4096);
    assert_eq!((whole.steps, whole.tau()), (3, 8.0));

    for cut in 0..18 {
        assert_eq!(
            run(&Request { max_tokens: Some(cut), ..request.clone() }, 4096).tokens,
            whole.tokens[..cut]
        );
        let full = run(&request, 3 + cut);
        assert_eq!((full.tokens.len(), full.finish), (cut, Finish::Length));
        let stop: String = whole.text.chars().skip(2 * cut).take(4).collect();
        let stopped = run(
            &Request { stops: vec![stop.clone(), "never".to_owned()], ..request.clone() },
            4096,
        );
        assert_eq!(
            (&*stopped.text, stopped.finish),
            (whole.text.split(&stop).next().unwrap(), Finish::Stop)
        );
    }

    // A likely end token falls at a different place for each seed.
    request.sampling.logit_bias = vec![(510, 8.0)];
    let mut places = std::collections::BTreeSet::new();
    for seed in 0..40 {
        request.sampling.seed = seed;
        let reply = run(&request, 4096);
        if reply.finish == Finish::Stop {
            assert_eq!(
                reply.tokens.iter().position(|&token| token == 510),
                Some(reply.tokens.len() - 1)
            );
            places.insert(reply.tokens.len() % 8);
            assert_eq!(
                run(&Request { ignore_eos: true, ..request.clone() }, 4096).tokens.len(),
                25
            );
        }
    }
    assert!(places.len() >= 6, "the end token fell only at {places:?}");
}

#[test]
fn every_drafter_on_the_targets_vocabulary_keeps_to_a_shortlist() {
    let list = Shortlist::new(48, 496..512);
    for (drafter, model) in
        [("drafters/dflash2", "qwen35"), ("drafters/mtp", "qwen35"), ("llama", "llama")]
    {
        let [target, checkpoint] =
            [model, drafter].map(|name| Checkpoint::open(fixture(name)).unwrap());
        let mut setup = Setup::new(&target);
        setup.drafter = Some(DrafterSource::Checkpoint(&checkpoint));
        let mut passes = Decoder::load(Cpu::new(Isa::best(), 1).unwrap(), &setup).unwrap().passes;
        passes.append(ALONE, &[1, 2, 3], Logits::None).unwrap();
        let is_listed = [None, Some(&list)].map(|list| {
            let lattice = passes
                .draft(0, &[Anchor::new(ALONE, 4).with_shortlist(list)], 3)
                .unwrap()
                .remove(0);
            (0..3)
                .flat_map(|position| lattice.candidates(position))
                .all(|id| !(48..496).contains(id))
        });
        assert_eq!(is_listed, [false, true], "{drafter}");
    }
}
