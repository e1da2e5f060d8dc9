//! Whether the card computes the right thing.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use anyhow::{Result, ensure};
use blockdraft_backend::Backend;
use blockdraft_cuda::Cuda;
use blockdraft_runtime::{
    Checkpoint, Device, Engine, Format, KvFormat, Quantization, Request, Shape,
};
use blockdraft_testkit::{DRAFTERS, RealModel, Sizes, Tensors, fixture};

pub(crate) fn run(cuda: &mut Cuda, device: Device) -> Result<()> {
    let mut failures = 0;
    let mut report = |name: &str, check: &mut dyn FnMut()| {
        let (started, passed) = (Instant::now(), catch_unwind(AssertUnwindSafe(check)).is_ok());
        println!(
            "{:<6} {name} ({:.1} s)",
            if passed { "ok" } else { "FAILED" },
            started.elapsed().as_secs_f64()
        );
        failures += usize::from(!passed);
    };
    for (name, check) in blockdraft_conformance::checks() {
        report(name, &mut || check(cuda));
    }
    report("steps that repeat run as graphs", &mut || assert!(cuda.graph_replays() > 0));
    report("the engine gives the golden tokens", &mut || golden_tokens(device));
    report("no drafter changes a token", &mut || same_tokens(device));
    report("a checkpoint keeps the tokens and the drafts", &mut || checkpoints(device));
    report("an expert has the same bits on the host", &mut || lent_experts(device));
    cuda.finish()?;
    report("a memory plan equals the allocations", &mut || plans_are_exact(cuda, device));
    ensure!(failures == 0, "{failures} checks failed");
    Ok(())
}

fn engine(
    device: Device,
    model: &str,
    drafter: &str,
    quantization: Quantization,
    kv: KvFormat,
) -> Engine {
    let [target, drafter] = [model, drafter].map(|name| Checkpoint::open(fixture(name)).unwrap());
    Engine::builder(&target)
        .drafter(&drafter)
        .device(device)
        .quantization(quantization)
        .kv(kv)
        .build()
        .unwrap()
}

pub(crate) fn request(prompt: Vec<u32>, tokens: usize, width: usize, shape: Shape) -> Request {
    let mut request = Request::new(prompt);
    (request.max_tokens, request.ignore_eos, request.trace) = (Some(tokens), true, true);
    (request.width, request.shape) = (Some(width), Some(shape));
    request
}

/// The emulator shows this for every format, but only a card can show that its own rounding agrees.
fn lent_experts(device: Device) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("mixture.gguf");
    let formats = Format::ALL.iter().filter(|own| own.is_portable());
    for &format in formats.filter(|&&own| device == Device::Cuda || own == Format::Q4_K) {
        RealModel::QwenMixture.target(Sizes::TINY, format.into()).write(&path).unwrap();
        let target = Checkpoint::open(&path).unwrap();
        let builder = Engine::builder(&target).device(device).context(64);
        let needed = builder.plan(0).unwrap().total_bytes(64);
        let [whole, shared] = [needed, needed - 1].map(|cap| {
            let (mut engine, mut request) = (
                builder.memory(cap).build().unwrap(),
                request((1..35).collect(), 2, 1, Shape::Chain),
            );
            assert_eq!(engine.placement().iter().any(|own| own.lent_layers > 0), cap < needed);
            request.logprobs = Some(2);
            engine.generate(&request).unwrap().logprobs
        });
        assert_eq!(shared, whole, "{format}");
    }
}

fn plans_are_exact(cuda: &Cuda, device: Device) {
    for (model, drafter, parallel) in [
        ("qwen35", "drafters/dflash2", 1),
        ("qwen35", "drafters/dflash2", 3),
        ("glimmer", "drafters/glimmer-assistant", 1),
        ("glimmer", "drafters/glimmer-assistant", 2),
        ("qwen4moe", "qwen4moe", 2),
    ] {
        let [target, drafter] =
            [model, drafter].map(|name| Checkpoint::open(fixture(name)).unwrap());
        let builder = Engine::builder(&target).drafter(&drafter).device(device).context(70);
        let builder = builder.parallel(parallel).checkpoints(2 * (parallel - 1));
        let parts = builder.plan(usize::MAX).unwrap().parts(70);
        let planned: usize =
            parts.iter().filter(|part| part.0 != "driver").map(|part| part.1).sum();
        let (free, mut engine) = (cuda.memory().unwrap().0, builder.build().unwrap());
        assert_eq!(engine.rehearse(70).unwrap(), [Some(planned)], "{model}");
        // A real driver rounds, and has memory of its own.
        assert!(device == Device::Cuda || free - cuda.memory().unwrap().0 == planned, "{model}");
    }
}

/// The third request resumes from a copy of the first one's state, which the second has replaced.
fn checkpoints(device: Device) {
    for names in
        [["qwen35", "drafters/dflash2"], ["glimmer", "drafters/dflash2-glimmer"], ["qwen4moe"; 2]]
    {
        let [target, drafter] = names.map(|name| Checkpoint::open(fixture(name)).unwrap());
        let builder = Engine::builder(&target).drafter(&drafter).device(device).context(70);
        let mut engine = builder.checkpoints(3).build().unwrap();
        let [cold, _, warm] = [1..36, 7..9, 1..36].map(|prompt| {
            let mut request = request(prompt.collect(), 3, 3, Shape::Tree);
            request.logprobs = Some(2);
            engine.generate(&request).unwrap()
        });
        assert_eq!((warm.cached, &warm.logprobs), (34, &cold.logprobs), "{names:?}");
        assert_eq!(warm.trace[0].tree, cold.trace[0].tree, "{names:?}");
    }
}

fn golden_tokens(device: Device) {
    for (model, drafter) in [
        ("llama", "dflash2-speculators"),
        ("qwen3", "dspark"),
        ("qwen35", "mtp"),
        ("glimmer", "dflash2-glimmer"),
    ] {
        let drafter = format!("drafters/{drafter}");
        let (golden, drafts) = (Tensors::golden(model), Tensors::golden(&drafter));
        let mut engine = engine(device, model, &drafter, Quantization::None, KvFormat::F32);
        let reply =
            engine.generate(&request(golden.ids("input_ids"), 32, 1, Shape::Chain)).unwrap();
        assert_eq!(reply.tokens, golden.ids("greedy_ids"), "{model}");
        assert!(reply.kernel_launches > 0);
        let reply = engine
            .generate(&request(drafts.ids("cycle0.context_ids"), 2, 99, Shape::Chain))
            .unwrap();
        assert_eq!(reply.trace[0].tree.tokens()[1..], drafts.ids("cycle0.draft"), "{model}");
    }
}

/// The fixture drafters are untrained and seldom right, but a model that drafts for itself is. The
/// conformance suite forces acceptance at every depth.
fn same_tokens(device: Device) {
    let shapes = [(3, Shape::Chain), (12, Shape::Tree), (8, Shape::Chain), (20, Shape::Tree)];
    let pairs = DRAFTERS
        .iter()
        .filter(|(name, _)| !name.ends_with(".gguf"))
        .chain(&[("qwen35", "qwen35"), ("qwen4moe", "qwen4moe")]);
    for (seed, &(drafter, model)) in pairs.enumerate() {
        let (mut engine, (width, shape)) =
            (engine(device, model, drafter, Quantization::Auto, KvFormat::F16), shapes[seed % 4]);
        let [plain, speculative] = [1, width].map(|width| {
            let mut request = request(vec![5, 6, 7], 10, width, shape);
            (request.sampling.temperature, request.sampling.seed) =
                ((seed % 2) as f32, seed as u64);
            engine.generate(&request).unwrap()
        });
        assert_eq!(speculative.tokens, plain.tokens, "{drafter}, {shape:?} of width {width}");
        assert!(drafter != model || speculative.tau() > 1.0, "a model agrees with itself");

        let mut planned = request(vec![5, 6, 7], 10, 1, Shape::Tree);
        (planned.width, planned.sampling.temperature) = (None, (seed % 2) as f32);
        planned.sampling.seed = seed as u64;
        let together =
            engine.generate_batch(&[request(vec![9], 4, 5, Shape::Tree), planned]).unwrap();
        assert_eq!(together[1].tokens, plain.tokens, "{drafter}, planned and in a batch");
    }
}
