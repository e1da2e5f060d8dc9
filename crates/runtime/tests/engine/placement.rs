//! A model on several devices.

use blockdraft_cpu::Cpu;
use blockdraft_decode::{DrafterSource, Setup};
use blockdraft_models::{Placement, Site, Split};
use blockdraft_runtime::{CacheDir, Checkpoint, Decoder, Isa, Reply, Request, Shape};
use blockdraft_testkit::{assert_refused, copy_of, fixture};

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
    let placement = split.map(|own| {
        let used = (1..own.layers.len()).filter(|&device| own.uses(device));
        Placement::new(own, used.map(|_| Site::new(cpu().unwrap())).collect())
    });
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
    Split { experts_in_memory: rng.bool().then(|| rng.usize(1..6)), layers, ..Split::default() }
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
        let (root, split) = (tempfile::tempdir().unwrap(), Split { layers, ..Split::default() });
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

#[test]
fn experts_are_not_read_from_a_file_that_has_changed() {
    let folder = copy_of("qwen3moe");
    let target = Checkpoint::open(folder.path()).unwrap();
    let layers = vec![blockdraft_runtime::ModelConfig::read(&target).unwrap().layers];
    let placement = Placement::new(
        &Split { layers, experts_in_memory: Some(1), ..Split::default() },
        Vec::new(),
    );
    let mut setup = Setup::new(&target);
    (setup.placement, setup.lookup) = (Some(&placement), true);
    let mut decoder = Decoder::load(Cpu::new(Isa::best(), 1).unwrap(), &setup).unwrap();
    drop(target);
    decoder.generate(&traced(&[1, 2, 3])).unwrap();

    let file = std::fs::File::options().write(true).open(folder.path().join("model.safetensors"));
    file.unwrap().set_modified(std::time::SystemTime::UNIX_EPOCH).unwrap();
    assert_refused(
        decoder.generate(&traced(&[4, 5, 6])),
        &["model.safetensors", "has been written to"],
    );
}

#[cfg(feature = "cuda-emulated")]
mod emulated {
    use std::path::Path;

    use blockdraft_runtime::{Device, Engine, EngineBuilder, Error, Format, Quantization};
    use blockdraft_testkit::{Tensors, edit_json, random_floats};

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
            Vec::from_iter(shares.iter().map(|own| (own.name(), own.layers, own.lent_layers)));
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

    fn quantized(files: &(Checkpoint, Option<Checkpoint>), format: Format) -> EngineBuilder<'_> {
        let builder = Engine::builder(&files.0).device(Device::CudaEmulated).context(CONTEXT);
        builder.quantization(Quantization::To(format)).lookup().checkpoints(0)
    }

    /// Every `step`th cap that moves only experts.
    fn check_replies_of_a_mixture(model: &Path, format: Format, step: usize) {
        let (files, model) = ((Checkpoint::open(model).unwrap(), None), model.display());
        let mut request = traced(&Vec::from_iter(0..40));
        request.max_tokens = Some(3);
        let (builder, other) = (quantized(&files, format), crate::request(&[7; 34], 1));
        let expected = builder.build().unwrap().generate(&request).unwrap();
        let mut caps = shrinking_caps(builder);
        caps.retain(|&cap| builder.arrange(Some(cap)).unwrap().unwrap().shares[1].layers == 0);
        assert!(caps.len() > 2, "{model}");
        for cap in caps.into_iter().step_by(step) {
            let mut engine = builder.memory(cap).build().unwrap();
            let case = format!("{model} in {format}, {cap}: {}", engine.placement()[1]);
            assert_same(&engine.generate(&request).unwrap(), &expected, &case);
            engine.generate(&other).unwrap();
            let warm = engine.generate(&request).unwrap();
            assert_same(&warm, &expected, &case);
            assert_eq!(warm.cached, 0, "{case}");
        }
    }

    #[test]
    fn a_mixtures_reply_is_the_same_with_a_cold_cache_of_experts_a_warm_one_or_none() {
        check_replies_of_a_mixture(&fixture("qwen3moe"), Format::Q4_1, 3);
    }

    #[test]
    #[ignore = "takes minutes"]
    fn it_is_the_same_under_every_cap_that_moves_only_experts() {
        check_replies_of_a_mixture(with_streams_and_wide_experts().path(), Format::Q4_0, 1);
        check_replies_of_a_mixture(&fixture("granitemoe"), Format::Q8_0, 1);
        check_replies_of_a_mixture(&fixture("qwen35moe"), Format::Q5_1, 1);
    }

    /// The fixture's own experts are narrower than a quantized block, so they would stay floats.
    fn with_streams_and_wide_experts() -> tempfile::TempDir {
        let folder = copy_of("qwen4moe");
        let path = folder.path().join("model.safetensors");
        let mut tensors = Tensors::open(&path);
        let layers =
            tensors.names().filter_map(|name| name.strip_suffix(".experts.0.up_proj.weight"));
        let mut shapes = Vec::new();
        for layer in layers {
            shapes.push((format!("{layer}.gate.weight"), [12, 64]));
            for (part, shape) in [("gate", [32, 64]), ("up", [32, 64]), ("down", [64, 32])] {
                let name = |expert| format!("{layer}.experts.{expert}.{part}_proj.weight");
                shapes.extend((0..12).map(|expert| (name(expert), shape)));
            }
        }
        for ((name, shape), seed) in shapes.iter().zip(0..) {
            let values = random_floats(seed, shape[0] * shape[1]).into_iter().map(|own| own / 4.0);
            tensors.set(name, shape, &Vec::from_iter(values));
        }
        tensors.save(&path);
        edit_json(&folder.path().join("config.json"), |config| {
            (config["num_experts"], config["moe_intermediate_size"]) = (12.into(), 32.into());
        });
        folder
    }

    #[test]
    fn a_prompt_that_the_card_reads_through_lent_weights_has_the_bits_of_steps_on_the_host() {
        let files = open(("glimmer", None));
        let builder = quantized(&files, Format::Q8_0);
        let mut engine = builder.memory(shrinking_caps(builder)[1]).build().unwrap();
        assert!(engine.placement()[1].lent_layers > 0);
        let mut request = traced(&Vec::from_iter(0..30));
        (request.max_tokens, request.width) = (Some(5), Some(1));
        let stepped = engine.generate(&request).unwrap();
        engine.generate(&crate::request(&[7], 1)).unwrap();
        request.prompt.extend(&stepped.tokens[..4]);
        request.max_tokens = Some(1);
        let at_once = engine.generate(&request).unwrap();
        assert_eq!((at_once.cached, &at_once.logprobs[..]), (0, &stepped.logprobs[4..]));
        let kernels = engine.profile(blockdraft_runtime::Pass::Prefill(34), 0).unwrap().rows();
        assert!(kernels.iter().any(|row| row.0 == "relay_records"));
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
