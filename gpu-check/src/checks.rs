//! Whether the card computes the right thing.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use anyhow::{Result, ensure};
use blockdraft_cuda::Cuda;
use blockdraft_runtime::{Checkpoint, Device, Engine, KvFormat, Quantization, Request, Shape};
use blockdraft_testkit::{Tensors, fixture};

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
    report("DFlash2 changes no token", &mut || same_tokens(device));
    ensure!(failures == 0, "{failures} checks failed");
    Ok(())
}

fn engine(device: Device, model: &str, quantization: Quantization, kv: KvFormat) -> Engine {
    let [target, drafter] = [model, "drafters/dflash2-speculators"]
        .map(|name| Checkpoint::open(fixture(name)).unwrap());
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

fn golden_tokens(device: Device) {
    let (golden, drafts) =
        (Tensors::golden("llama"), Tensors::golden("drafters/dflash2-speculators"));
    for (model, width) in [("llama", 1), ("llama/model.gguf", 8)] {
        let mut engine = engine(device, model, Quantization::None, KvFormat::F32);
        let reply =
            engine.generate(&request(golden.ids("input_ids"), 32, width, Shape::Chain)).unwrap();
        assert_eq!(reply.tokens, golden.ids("greedy_ids"), "{model}");
        assert!(reply.kernel_launches > 0);
        let reply = engine
            .generate(&request(drafts.ids("cycle0.context_ids"), 2, 8, Shape::Chain))
            .unwrap();
        assert_eq!(reply.trace[0].tree.tokens()[1..], drafts.ids("cycle0.draft"), "{model}");
    }
}

/// The fixture drafter is untrained and seldom right; the conformance suite forces acceptance.
fn same_tokens(device: Device) {
    let mut engine = engine(device, "llama", Quantization::Auto, KvFormat::F16);
    for (seed, (width, shape)) in
        (0..).zip([(3, Shape::Chain), (8, Shape::Chain), (16, Shape::Tree), (40, Shape::Tree)])
    {
        let [plain, speculative] = [1, width].map(|width| {
            let mut request = request(vec![5, 6, 7], 16, width, shape);
            (request.sampling.temperature, request.sampling.seed) = (seed as f32, seed);
            engine.generate(&request).unwrap()
        });
        assert_eq!(speculative.tokens, plain.tokens, "{shape:?} of width {width}");
    }
}
