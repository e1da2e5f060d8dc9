//! The engine as a library user sees it, on the fixture model and its DFlash2 drafter.

use std::ops::ControlFlow;

use blockdraft_runtime::{
    Checkpoint, Device, Engine, EngineBuilder, Finish, Isa, KvFormat, Pass, Quantization, Request,
    Shape,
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

#[test]
fn rejected_drafts_leave_no_trace_in_the_drafter() {
    let mut running = request(&[5, 6, 7], 150);
    (running.width, running.shape, running.sampling.temperature) =
        (Some(64), Some(Shape::Tree), 2.0);
    let reply = engine("llama", true, |builder| builder).generate(&running).unwrap();
    assert!(reply.tau() > 1.0);
    let (mut fresh, mut done) = (engine("llama", true, |builder| builder), 0);
    for step in &reply.trace {
        let mut resumed = running.clone();
        resumed.prompt.extend(&reply.tokens[..done]);
        resumed.max_tokens = Some(2);
        fresh.generate(&request(&[0], 1)).unwrap();
        assert_eq!(
            fresh.generate(&resumed).unwrap().trace[0].tree,
            step.tree,
            "after {done} tokens"
        );
        done += step.accepted + 1;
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
