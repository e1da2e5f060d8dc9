//! The engine as a library user sees it, on the fixture model and its DFlash2 drafter.

mod chat;
mod isolation;
mod learned;
mod outside;
mod placement;
mod record;
mod scheduler;
mod vision;

use std::ops::ControlFlow;

use blockdraft_runtime::{
    Checkpoint, Device, Engine, EngineBuilder, Finish, Isa, KvFormat, Pass, Quantization, Reply,
    Request, Shape, Source,
};
use blockdraft_testkit::{Tensors, assert_refused, copy_of, edit_json, fixture};
use serde_json::json;

fn engine(
    model: &str,
    drafts: bool,
    set: impl FnOnce(EngineBuilder<'_>) -> EngineBuilder<'_>,
) -> Engine {
    let [target, drafter] = [model, "drafters/dflash2-speculators"]
        .map(|name| Checkpoint::open(fixture(name)).unwrap());
    let builder = Engine::builder(&target).device(Device::Cpu);
    set(if drafts { builder.drafter(&drafter) } else { builder }).build().unwrap()
}

fn exact(builder: EngineBuilder<'_>) -> EngineBuilder<'_> {
    builder.quantization(Quantization::None).kv(KvFormat::F32)
}

fn request(prompt: &[u32], max_tokens: usize) -> Request {
    let mut request = Request::new(prompt.to_vec());
    (request.max_tokens, request.ignore_eos, request.trace) = (Some(max_tokens), true, true);
    request
}

#[test]
fn greedy_output_is_transformers_on_every_instruction_set() {
    let golden = Tensors::golden("llama");
    for isa in Isa::available() {
        for (model, drafts) in [("llama", false), ("llama", true), ("llama/model.gguf", true)] {
            let reply = engine(model, drafts, |builder| exact(builder).isa(isa))
                .generate(&request(&golden.ids("input_ids"), 32));
            assert_eq!(reply.unwrap().tokens, golden.ids("greedy_ids"), "{model}, {isa}");
        }
    }
}

#[test]
fn the_first_draft_is_the_reference_drafters() {
    let golden = Tensors::golden("drafters/dflash2-speculators");
    let mut engine = engine("llama", true, exact);
    for cycle in ["cycle0", "cycle1"] {
        for width in [8, 3] {
            let mut request = request(&golden.ids(&format!("{cycle}.context_ids")), 2);
            (request.width, request.shape) = (Some(width), Some(Shape::Chain));
            let expected =
                [golden.ids(&format!("{cycle}.anchor")), golden.ids(&format!("{cycle}.draft"))]
                    .concat();
            assert_eq!(
                engine.generate(&request).unwrap().trace[0].tree.tokens(),
                &expected[..width],
                "{cycle}"
            );
        }
    }
}

/// Rounding may flip a near-tie. Rows that missed the cache's transform would flip nearly all.
#[test]
fn a_quantized_cache_keeps_most_of_the_drafts() {
    let [exact, rounded] = [KvFormat::F32, KvFormat::Q8_0].map(|kv| {
        let mut engine = engine("llama", true, |builder| exact(builder).kv(kv));
        let draft = |first: u32| {
            let mut request = request(&Vec::from_iter(first..first + 40), 2);
            (request.width, request.shape) = (Some(8), Some(Shape::Chain));
            engine.generate(&request).unwrap().trace[0].tree.tokens().to_vec()
        };
        Vec::from_iter((0..400).step_by(20).flat_map(draft))
    });
    let same = exact.iter().zip(&rounded).filter(|(a, b)| a == b).count();
    assert!(4 * same > 3 * exact.len(), "{same} of {}", exact.len());
}

#[test]
fn dflash2_gives_plain_tokens_at_every_width_and_thread_count() {
    let (mut plain, mut accepted) = (engine("llama", false, |builder| builder.threads(1)), 0);
    for threads in 1..=4 {
        let mut speculative = engine("llama", true, |builder| builder.threads(threads));
        for width in (1..=16).chain([32, 100]) {
            let mut request = request(&[width as u32, 7, 300], 40);
            (request.sampling.temperature, request.sampling.seed) =
                ((threads % 2) as f32, width as u64);
            let expected = plain.generate(&request).unwrap().tokens;
            for shape in [Shape::Chain, Shape::Tree] {
                (request.width, request.shape) = (Some(width), Some(shape));
                let reply = speculative.generate(&request).unwrap();
                assert_eq!(
                    reply.tokens, expected,
                    "{shape:?} of width {width} on {threads} threads"
                );
                assert_eq!(
                    reply.mean_width() as usize,
                    if shape == Shape::Chain { width.min(8) } else { width }
                );
                accepted += reply.trace.iter().map(|step| step.accepted).sum::<usize>();
            }
        }
    }
    assert!(accepted > 20, "only {accepted} drafts were accepted");
}

/// A chain at a fixed width depends on the drafter's state alone.
#[test]
fn rejected_and_skipped_drafts_leave_no_trace_in_the_drafter() {
    for (drafter, model) in [
        ("drafters/dflash2-speculators", "llama"),
        ("drafters/mtp", "qwen35"),
        ("qwen35", "qwen35"),
    ] {
        let [target, checkpoint] =
            [model, drafter].map(|name| Checkpoint::open(fixture(name)).unwrap());
        let builder = Engine::builder(&target).device(Device::Cpu).drafter(&checkpoint);
        let (mut used, mut prompt, mut accepted) = (builder.build().unwrap(), vec![5, 6, 7], 0);
        for width in [Some(64), None, Some(1)].repeat(3) {
            let mut running = request(&prompt, 25);
            (running.width, running.sampling.temperature) = (width, 2.0);
            let reply = used.generate(&running).unwrap();
            accepted += reply.trace.iter().map(|step| step.accepted).sum::<usize>();
            prompt.extend(reply.tokens);

            let mut next = request(&prompt, 2);
            (next.width, next.shape) = (Some(8), Some(Shape::Chain));
            let [resumed, fresh] = [&mut used, &mut builder.build().unwrap()]
                .map(|engine| engine.generate(&next).unwrap());
            assert_eq!(resumed.prefilled, 1, "{drafter}");
            assert_eq!(
                resumed.trace[0].tree, fresh.trace[0].tree,
                "{drafter}, after width {width:?}"
            );
            prompt.extend(resumed.tokens);
        }
        assert!(accepted > 0, "{drafter}");
    }
}

#[test]
fn a_fixed_width_gives_the_same_trees_whatever_ran_before() {
    let (mut engine, mut fixed) =
        (engine("llama", true, |builder| builder.lookup()), request(&[4, 5, 4], 60));
    fixed.width = Some(9);
    let [first, second] = [(); 2].map(|()| {
        let trace = engine.generate(&fixed).unwrap().trace;
        engine.generate(&request(&[8, 9], 100)).unwrap();
        Vec::from_iter(trace.into_iter().map(|step| step.tree))
    });
    assert_eq!(first, second);
}

#[test]
fn no_more_threads_start_than_can_run_at_once() {
    let most = std::thread::available_parallelism().unwrap();
    let engine = engine("llama", false, |builder| builder.threads(most.get() + 6));
    assert!(engine.device_description().contains(&format!(", {most} thread")));
}

#[test]
fn lookup_alone_copies_long_runs() {
    let mut looping = request(&[3, 3], 200);
    looping.sampling.logit_bias = vec![(3, 100.0)];
    looping.width = Some(40);
    let reply = engine("llama", false, |builder| builder.lookup()).generate(&looping).unwrap();
    assert_eq!(reply.tokens, [3; 200]);
    assert_eq!(reply.trace[1].sources, [Source::Lookup; 39]);
}

#[test]
fn requests_in_a_batch_give_what_they_give_alone() {
    for &(drafter, model) in blockdraft_testkit::DRAFTERS.iter().chain(&[("qwen35", "qwen35")]) {
        let [target, checkpoint] =
            [model, drafter].map(|name| Checkpoint::open(fixture(name)).unwrap());
        let mut engine = Engine::builder(&target).device(Device::Cpu).build().unwrap();
        let mut requests = Vec::from_iter((0..6).map(|i| {
            let mut request =
                request(&Vec::from_iter(i..30 * i + 2), [30, 0, 1, 45, 20, 33][i as usize]);
            (request.sampling.temperature, request.sampling.seed) = ((i % 2) as f32, i.into());
            request
        }));
        let alone =
            Vec::from_iter(requests.iter().map(|request| engine.generate(request).unwrap().tokens));
        let id = engine.load_drafter(&target, Some(&checkpoint)).unwrap();
        engine.use_drafters(Some(id), true);
        for widths in [[None; 6], [Some(5), None, None, Some(12), Some(1), None]] {
            requests.iter_mut().zip(widths).for_each(|(request, width)| request.width = width);
            let together = engine.generate_batch(&requests).unwrap();
            assert_eq!(
                Vec::from_iter(together.iter().map(|reply| reply.tokens.clone())),
                alone,
                "{drafter}"
            );
        }
        // Each sequence's drafter reads its own rows of the shared pass.
        engine.use_drafters(Some(id), false);
        requests
            .iter_mut()
            .for_each(|request| (request.width, request.shape) = (Some(4), Some(Shape::Chain)));
        let trees =
            |reply: &Reply| Vec::from_iter(reply.trace.iter().map(|step| step.tree.clone()));
        let together = engine.generate_batch(&requests).unwrap();
        assert_eq!(
            trees(&together[5]),
            trees(&engine.generate(&requests[5]).unwrap()),
            "{drafter}"
        );
    }
}

#[test]
fn a_cached_prefix_saves_work_and_changes_nothing() {
    let (mut warm, mut prompt) = (engine("llama", true, |builder| builder), Vec::from_iter(0..200));
    prompt.extend(warm.generate(&request(&prompt, 20)).unwrap().tokens);
    prompt.extend([1, 2, 3]);
    let [hit, miss] = [warm, engine("llama", true, |builder| builder)]
        .map(|mut engine| engine.generate(&request(&prompt, 20)).unwrap());
    assert_eq!((hit.prefilled, miss.prefilled), (4, 223));
    assert_eq!(hit.tokens, miss.tokens);
}

#[test]
fn memory_follows_the_tokens_and_not_the_context() {
    let mut engine = engine("llama", false, |builder| builder.context(1 << 30));
    for _ in 0..2 {
        engine.generate(&request(&[1; 60], 10)).unwrap();
        // Three pages of 32 positions; 6 layers of keys and values; 32 halves each.
        assert_eq!(engine.cache_bytes(), 3 * 32 * 6 * 2 * 64);
    }
}

#[test]
fn streamed_pieces_join_to_the_reply_and_can_cancel_it() {
    let (mut engine, mut joined) = (engine("llama", true, |builder| builder), String::new());
    let reply = engine
        .stream(&request(&[9], 50), |text| {
            joined += text;
            ControlFlow::Continue(())
        })
        .unwrap();
    assert_eq!(joined, reply.text);
    let cancelled = engine.stream(&request(&[9], 50), |_| ControlFlow::Break(())).unwrap();
    assert_eq!((cancelled.tokens.len(), cancelled.finish), (1, Finish::Cancelled));
}

#[test]
fn perplexity_is_that_of_the_golden_logits() {
    let golden = Tensors::golden("llama");
    let (tokens, logits) = (golden.ids("input_ids"), golden.floats("logits"));
    let rows = logits.chunks(512).zip(&tokens[1..]);
    let losses: Vec<f64> = rows
        .map(|(row, &next)| {
            f64::from(row.iter().map(|x| x.exp()).sum::<f32>().ln() - row[next as usize])
        })
        .collect();
    for unscored in [1, 25] {
        let found = engine("llama", false, |builder| exact(builder).context(48))
            .perplexity(&[&tokens[..], &tokens, &[1]].concat(), unscored)
            .unwrap();
        let losses = &losses[unscored - 1..];
        assert_eq!(found.tokens, 2 * losses.len());
        assert!((found.value.ln() - losses.iter().sum::<f64>() / losses.len() as f64).abs() < 1e-4);
    }
}

#[test]
fn sampling_defaults_come_from_the_models_files() {
    let folder = copy_of("llama");
    let recommended = |settings| {
        edit_json(&folder.path().join("generation_config.json"), |json| *json = settings);
        let engine = Engine::builder(&Checkpoint::open(folder.path()).unwrap()).build().unwrap();
        (engine.recommended_sampling().temperature, engine.recommended_sampling().top_k)
    };
    assert_eq!(
        recommended(json!({ "do_sample": true, "temperature": 0.6, "top_k": 20 })),
        (0.6, 20)
    );
    assert_eq!(recommended(json!({})), (0.0, 0));
}

#[test]
fn bad_requests_are_refused_and_harm_nothing() {
    let mut engine = engine("llama", false, |builder| builder.context(8));
    let before = engine.generate(&request(&[1, 2], 4)).unwrap().tokens;
    assert_refused(engine.generate(&request(&[], 1)), &["empty"]);
    assert_refused(engine.generate(&request(&[1, 512], 1)), &["token 512"]);
    assert_refused(engine.generate(&request(&[1; 9], 1)), &["9 tokens", "context of 8"]);
    let mut wide = request(&[1], 1);
    wide.width = Some(4);
    assert_refused(engine.generate(&wide), &["needs a drafter"]);
    assert_refused(engine.perplexity(&[1], 1), &["no token to score"]);
    assert_refused(engine.time(Pass::Verify(4), 5), &["9 tokens"]);
    assert_eq!(engine.generate(&request(&[1, 2], 4)).unwrap().tokens, before);
}

/// Prompts that go on from the last reply, go back a little, and go back a long way.
#[test]
fn every_pair_gives_plain_tokens_whatever_was_cached() {
    let pairs = blockdraft_testkit::DRAFTERS
        .iter()
        .chain(&[("qwen35", "qwen35"), ("glimmer/model.gguf", "glimmer")]);
    for (seed, &(drafter, model)) in (0..).zip(pairs) {
        let [target, checkpoint] =
            [model, drafter].map(|name| Checkpoint::open(fixture(name)).unwrap());
        let builder = Engine::builder(&target)
            .device(Device::Cpu)
            .kv(KvFormat::ALL[seed % KvFormat::ALL.len()]);
        let (mut warm, mut prompt) =
            (builder.drafter(&checkpoint).build().unwrap(), Vec::from_iter(0..150));
        for (round, cut) in [0, 0, 3, 90].into_iter().enumerate() {
            prompt.truncate(prompt.len() - cut);
            let mut request = request(&prompt, 40);
            (request.sampling.temperature, request.sampling.seed) =
                ((round % 2) as f32, seed as u64);
            let expected = builder.build().unwrap().generate(&request).unwrap().tokens;
            (request.width, request.shape) =
                (Some(6 + 5 * round), Some([Shape::Chain, Shape::Tree][round / 2]));
            let reply = warm.generate(&request).unwrap();
            assert_eq!(reply.tokens, expected, "{drafter}, round {round}");
            assert!(
                round != 1 || reply.prefilled == 1,
                "{drafter} read {} tokens again",
                reply.prefilled
            );
            assert!(
                drafter != model || round > 0 || reply.tau() > 5.0,
                "a greedy model agrees with itself"
            );
            prompt.extend(expected);
        }
    }
}

#[test]
fn a_window_frees_its_old_pages() {
    let mut engine = engine("glimmer", false, |builder| builder);
    engine.generate(&request(&[1; 3200], 1)).unwrap();
    // Two full layers hold 100 pages. The six with a window hold a chunk of the prompt and a little more.
    let page = 32 * 2 * 64;
    assert!(
        (200 * page..=(200 + 6 * 7) * page).contains(&engine.cache_bytes()),
        "{}",
        engine.cache_bytes() / page
    );
}
