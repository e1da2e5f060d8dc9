//! A model on several devices.

use blockdraft_cpu::Cpu;
use blockdraft_decode::{DrafterSource, Setup};
use blockdraft_models::{Placement, Site, Split};
use blockdraft_runtime::{CacheDir, Checkpoint, Decoder, Isa, Reply, Request, Shape};
use blockdraft_testkit::fixture;

use crate::request;
use crate::scheduler::Desk;

/// Each model with a drafter, or None for its MTP head: dense, windowed, hybrid, a mixture, and one with
/// streams, n-grams and sparse attention.
const MODELS: [(&str, Option<&str>); 5] = [
    ("llama", Some("drafters/dflash2-speculators")),
    ("glimmer", Some("drafters/dflash2-glimmer")),
    ("qwen35", Some("drafters/dflash2")),
    ("qwen35moe", Some("drafters/mtp")),
    ("qwen4moe", None),
];

fn open((model, drafter): (&str, Option<&str>)) -> (Checkpoint, Option<Checkpoint>) {
    let open = |name| Checkpoint::open(fixture(name)).unwrap();
    (open(model), drafter.map(open))
}

/// Every device is the CPU, so the bits must be those of one alone.
fn on_cpus(
    names: (&str, Option<&str>),
    split: Option<&Split>,
    folder: Option<&CacheDir>,
) -> Decoder {
    let ((target, drafter), cpu) = (open(names), || Cpu::new(Isa::best(), 1));
    let placement = split.map(|own| Placement::new(own, |_| cpu().map(Site::new)).unwrap());
    let mut setup = Setup::new(&target);
    setup.drafter = Some(drafter.as_ref().map_or(DrafterSource::Mtp, DrafterSource::Checkpoint));
    (setup.placement, setup.context) = (placement.as_ref(), Some(400));
    (setup.lookup, setup.parallel, setup.checkpoints) = (true, 2, 8);
    let mut decoder = Decoder::load(cpu().unwrap(), &setup).unwrap();
    folder.inspect(|own| decoder.keep_on_disk(own, &setup, "cpus", 1).unwrap());
    decoder
}

fn random_split(rng: &mut fastrand::Rng, layers: usize) -> Split {
    let mut cuts = [0, rng.usize(..=layers), rng.usize(..=layers), layers];
    cuts.sort();
    let layers = Vec::from_iter(cuts.windows(2).map(|pair| pair[1] - pair[0]));
    Split { lent_experts: rng.usize(..=cuts[2]), layers }
}

fn traced(prompt: &[u32]) -> Request {
    let mut request = request(prompt, 12);
    (request.width, request.shape, request.logprobs) = (Some(9), Some(Shape::Tree), Some(2));
    request
}

fn assert_same(found: &Reply, expected: &Reply, case: &str) {
    let trees = |reply: &Reply| Vec::from_iter(reply.trace.iter().map(|step| step.tree.clone()));
    assert_eq!((&found.tokens, &found.logprobs), (&expected.tokens, &expected.logprobs), "{case}");
    assert_eq!(trees(found), trees(expected), "{case}");
}

#[test]
fn a_split_changes_no_bit_and_no_draft_in_a_batch_or_after_a_hit() {
    let mut rng = fastrand::Rng::with_seed(1);
    for names in MODELS {
        // It repeats itself, so that the lookup has branches to offer.
        let text = Vec::from_iter((0..150).map(|_| rng.u32(..9)));
        let mut requests =
            [traced(&text), traced(&text[..70]), traced(&[&text[..], &[5, 6]].concat())];
        requests[0].marks = vec![140];
        let run = |decoder: &mut Decoder| {
            let mut replies = decoder.generate_batch(&requests[..2]).unwrap();
            let mut desk = Desk::new(decoder);
            replies.extend([desk.ask(&requests[0]), desk.ask(&requests[2])]);
            replies
        };
        let mut whole = on_cpus(names, None, None);
        let expected = run(&mut whole);
        assert!(expected[3].cached > 100, "{names:?}");
        for _ in 0..5 {
            let split = random_split(&mut rng, whole.config().layers);
            for (found, expected) in
                run(&mut on_cpus(names, Some(&split), None)).iter().zip(&expected)
            {
                assert_same(found, expected, &format!("{names:?}, {split:?}"));
                assert_eq!(found.cached, expected.cached, "{names:?}, {split:?}");
            }
        }
    }
}

#[test]
fn every_devices_cache_comes_back_from_disk() {
    for (names, layers) in [(MODELS[1], vec![1, 4, 3]), (MODELS[4], vec![1, 1, 1])] {
        let (root, split) = (tempfile::tempdir().unwrap(), Split { layers, lent_experts: 1 });
        let request = traced(&Vec::from_iter(0..300));
        let [cold, warm] = [(); 2].map(|()| {
            let folder = CacheDir::open(root.path(), 1 << 30, |note| panic!("{note}")).unwrap();
            let mut decoder = on_cpus(names, Some(&split), Some(&folder));
            let reply = decoder.generate(&request).unwrap();
            blockdraft_runtime::Scheduler::new(&mut decoder).save_cache().unwrap();
            reply
        });
        assert!(cold.cached == 0 && warm.cached > 250, "{names:?}: {}", warm.cached);
        assert_same(&warm, &cold, names.0);
    }
}

#[cfg(feature = "cuda-emulated")]
mod emulated {
    use blockdraft_runtime::{Device, Engine, EngineBuilder, Error};
    use blockdraft_testkit::Tensors;

    use super::*;
    use crate::exact;

    const CONTEXT: usize = 70;

    fn builder<'a>(
        (target, drafter): &'a (Checkpoint, Option<Checkpoint>),
        cards: &'a [usize],
    ) -> EngineBuilder<'a> {
        let builder = exact(Engine::builder(target)).device(Device::CudaEmulated).cards(cards);
        drafter.as_ref().map_or(builder.mtp(), |own| builder.drafter(own)).context(CONTEXT)
    }

    /// Caps that each leave no room for the placement before, from the first that is not whole to the last.
    fn shrinking_caps(builder: EngineBuilder<'_>) -> Vec<usize> {
        let (mut caps, mut cap) = (Vec::new(), builder.plan(0).unwrap().total_bytes(CONTEXT) - 1);
        loop {
            let arranged = builder.arrange(Some(cap)).unwrap().unwrap();
            if arranged.max_context() < CONTEXT {
                assert!(matches!(builder.memory(cap).build(), Err(Error::DoesNotFit { .. })));
                return caps;
            }
            caps.push(cap);
            let on_cards = arranged.shares.iter().filter(|own| own.card.is_some());
            cap = on_cards.map(|own| own.plan.total_bytes(CONTEXT)).max().unwrap() - 1;
        }
    }

    /// Returns each device's name, layers and further layers of experts.
    fn check(builder: EngineBuilder<'_>, model: &str, cap: usize) -> Vec<(String, usize, usize)> {
        let (mut engine, golden) = (builder.memory(cap).build().unwrap(), Tensors::golden(model));
        let shares = engine.placement().to_vec();
        let dealt =
            Vec::from_iter(shares.iter().map(|own| (own.name(), own.layers, own.expert_layers)));
        for (share, held) in shares.iter().zip(engine.rehearse(CONTEXT).unwrap()) {
            let parts = share.plan.parts(CONTEXT).into_iter().filter(|part| part.0 != "driver");
            assert_eq!(
                held,
                share.card.map(|_| parts.map(|part| part.1).sum()),
                "{model}, {dealt:?}"
            );
            assert!(share.card.is_none() || share.plan.total_bytes(CONTEXT) <= cap);
        }

        let [plain, speculative] = [1, 9].map(|width| {
            let mut request = traced(&golden.ids("input_ids"));
            (request.max_tokens, request.width) = (Some(4), Some(width));
            engine.generate(&request).unwrap()
        });
        assert_eq!(speculative.logprobs, plain.logprobs, "{model}, {dealt:?}");
        let first = blockdraft_verify::top_k(&golden.floats("logits")[47 * 512..], 1)[0].0;
        let has_reply = golden.names().any(|name| name == "greedy_ids");
        let expected = if has_reply { golden.ids("greedy_ids")[..4].to_vec() } else { vec![first] };
        assert!(plain.tokens.starts_with(&expected), "{model}, {dealt:?}");
        dealt
    }

    #[test]
    fn two_cards_and_the_host_share_a_mixture() {
        let files = open(MODELS[3]);
        let builder = builder(&files, &[1, 0]);
        let uses_all =
            |&cap: &usize| builder.arrange(Some(cap)).unwrap().unwrap().shares.len() == 3;
        let dealt = check(
            builder,
            MODELS[3].0,
            shrinking_caps(builder).into_iter().find(uses_all).unwrap(),
        );
        assert_eq!(Vec::from_iter(dealt.iter().map(|own| &own.0)), ["cuda:1", "cuda:0", "cpu"]);
        assert!(dealt[2].1 == 0 && dealt[2].2 > 0, "experts go to the host first: {dealt:?}");
    }

    #[test]
    #[ignore = "takes minutes"]
    fn every_placement_gives_the_references_tokens_within_its_cap() {
        for (names, cards) in
            MODELS.into_iter().map(|own| (own, &[0][..])).chain([(MODELS[2], &[0, 1][..])])
        {
            let files = open(names);
            let (builder, mut seen) = (builder(&files, cards), Vec::new());
            seen.extend(
                shrinking_caps(builder).into_iter().map(|cap| check(builder, names.0, cap)),
            );
            println!("{}: {seen:?}", names.0);
            assert!(seen.len() > 2 && seen.last().unwrap()[0].1 == 0, "{names:?}: {seen:?}");
        }
    }
}
