//! Images whose rows and columns shift the positions of all that follows them, as Qwen3.5's do.

use blockdraft_runtime::{CacheDir, KvFormat, Quantization, Shape};
use blockdraft_testkit::{Tensors, assert_close, assert_refused};
use tempfile::TempDir;

use super::*;

const START: u32 = 507;
const END: u32 = 508;
const PAD: u32 = 509;
const DRAFTED: [(&str, &str); 4] = [PAIRS[2], PAIRS[3], PAIRS[4], PAIRS[6]];

fn sighted(
    (drafter, model): (&str, &str),
    set: impl FnOnce(EngineBuilder<'_>) -> EngineBuilder<'_>,
) -> Engine {
    let [target, drafter, tower] = [model, drafter, "qwen35vision/mmproj.gguf"]
        .map(|name| Checkpoint::open(fixture(name)).unwrap());
    let builder = Engine::builder(&target).device(Device::Cpu).threads(1).context(600);
    set(builder.vision(&tower).drafter(&drafter)).build().unwrap()
}

fn plainly(pair: (&str, &str), request: &Request) -> Reply {
    let mut request = request.clone();
    request.width = None;
    sighted(pair, |builder| builder.without_drafter()).generate(&request).unwrap()
}

/// An image of so many rows and columns of tokens.
fn noise(seed: u64, [rows, columns]: [usize; 2]) -> Image {
    let mut rng = fastrand::Rng::with_seed(seed);
    let levels = (0..3 * 64 * rows * columns).map(|_| rng.u8(..)).collect();
    Image::from_rgb("noise", levels, 8 * columns).unwrap()
}

/// Log-probabilities show a wrong position even where the tokens do not.
fn looking(parts: &[&[u32]], images: &[Image]) -> Request {
    let mut request = request(parts, 20);
    (request.images, request.logprobs, request.width) = (images.to_vec(), Some(2), Some(6));
    request
}

#[track_caller]
fn assert_same(found: &Reply, expected: &Reply, case: impl std::fmt::Debug) {
    assert_eq!(
        (&found.tokens, &found.logprobs),
        (&expected.tokens, &expected.logprobs),
        "{case:?}"
    );
}

fn golden_images() -> [Image; 2] {
    ["wide", "tall"].map(|name| Image::open(fixture(&format!("qwen35vision/{name}.png"))).unwrap())
}

#[test]
fn two_images_are_continued_as_in_transformers() {
    let golden = Tensors::golden("qwen35vision");
    let mut request = looking(&[&golden.ids("input_ids")], &golden_images());
    request.max_tokens = Some(16);
    let card = cfg!(feature = "cuda-emulated").then_some(Device::CudaEmulated);
    for device in [Device::Cpu].into_iter().chain(card) {
        for (model, file, tower) in [
            ("qwen35", "qwen35", "qwen35vision"),
            ("qwen35", "qwen35/model.gguf", "qwen35vision/mmproj.gguf"),
            ("qwen35moe", "qwen35moe", "qwen35vision/mmproj.gguf"),
        ] {
            let [target, tower, head] =
                [file, tower, "drafters/mtp"].map(|name| Checkpoint::open(fixture(name)).unwrap());
            let builder = Engine::builder(&target).device(device).context(100).kv(KvFormat::F32);
            let builder = builder.quantization(Quantization::None).vision(&tower).drafter(&head);
            let reply = builder.build().unwrap().generate(&request).unwrap();
            let case = format!("{file} on {device:?}");
            assert_eq!(reply.tokens, golden.ids(&format!("{model}.greedy_ids")), "{case}");
            let chosen = Vec::from_iter(reply.logprobs.iter().map(|own| own.chosen));
            assert_close(&chosen, &golden.floats(&format!("{model}.greedy_logprobs")), 1e-3, case);
        }
    }
}

#[test]
fn a_place_is_a_lone_pad_token_with_or_without_its_frame() {
    let expanded = Tensors::golden("qwen35vision").ids("input_ids");
    let engine = sighted(DRAFTED[0], |builder| builder);
    let expand = |prompt: &[u32]| engine.expand_images(&looking(&[prompt], &golden_images()));
    let mut framed = expanded.clone();
    framed.dedup_by(|a, b| (*a, *b) == (PAD, PAD));
    let bare = Vec::from_iter(framed.iter().copied().filter(|token| ![START, END].contains(token)));
    for prompt in [&expanded, &framed, &bare] {
        assert_eq!(expand(prompt).unwrap(), expanded);
    }
    assert_refused(expand(&[START, PAD, PAD, END, PAD]), &["wide.png takes 15", "has 2 "]);
}

#[test]
fn every_drafter_width_and_batch_gives_the_plain_reply() {
    // The first image is longer than a chunk.
    let mut requests = [
        looking(&[&text(1, 30), &[PAD, 7, PAD, 9]], &[noise(1, [11, 14]), noise(2, [5, 2])]),
        looking(&[&[PAD], &text(2, 9)], &[noise(3, [2, 9])]),
        looking(&[&text(3, 40)], &[]),
    ];
    (requests[1].shape, requests[1].width) = (Some(Shape::Chain), Some(3));
    (requests[0].width, requests[0].sampling.temperature) = (Some(14), 0.8);
    for pair in DRAFTED {
        let mut engine = sighted(pair, |builder| builder.parallel(3));
        let mut desk = Desk::new(&mut engine);
        let clients = requests.each_ref().map(|request| desk.submit(request));
        desk.run_out();
        for (client, request) in clients.iter().zip(&requests) {
            let reply = client.reply.take().unwrap();
            assert!(reply.rows > reply.steps, "{pair:?} drafted nothing");
            assert_same(&reply, &plainly(pair, request), pair);
        }
    }
}

#[test]
fn a_hit_in_the_cache_replies_and_drafts_as_a_cold_run_does() {
    let (start, wide) = ([&[1, START, PAD, END][..], &text(1, 90)].concat(), noise(1, [3, 8]));
    let mut first = looking(&[&start, &text(2, 9)], std::slice::from_ref(&wide));
    first.marks = vec![start.len()];
    let later = looking(&[&start, &[PAD, 4]], &[wide, noise(2, [6, 2])]);
    // The same tokens, for an image of another shape and for none.
    let tall = looking(&[&start, &text(2, 9)], &[noise(1, [8, 3])]);
    let blind = looking(&[&[1, START], &[PAD; 24], &start[3..], &text(2, 9)], &[]);
    for pair in DRAFTED {
        let mut engine = sighted(pair, |builder| builder.checkpoints(4));
        let mut desk = Desk::new(&mut engine);
        desk.ask(&first);
        for (request, cached) in [(&later, start.len() + 23), (&tall, 0), (&blind, 0)] {
            let hit = desk.ask(request);
            let cold = sighted(pair, |builder| builder).generate(request).unwrap();
            assert_same(&hit, &cold, pair);
            assert_eq!((hit.cached, trees(&hit)), (cached, trees(&cold)), "{pair:?}");
        }
    }
}

#[test]
fn a_text_from_disk_keeps_its_images_positions() {
    let request = looking(&[&[1, PAD], &text(1, 90)], &[noise(1, [4, 7])]);
    for (drafter, model) in [DRAFTED[0], DRAFTED[1]] {
        let root = TempDir::new().unwrap();
        let [target, drafter, tower] =
            [model, drafter, "qwen35vision"].map(|name| Checkpoint::open(fixture(name)).unwrap());
        let [first, again] = [(); 2].map(|()| {
            let folder = CacheDir::open(root.path(), 1 << 30, |note| panic!("{note}")).unwrap();
            let builder = Engine::builder(&target).device(Device::Cpu).threads(1).context(600);
            let builder = builder.vision(&tower).drafter(&drafter).checkpoints(4);
            let mut engine = builder.cache_dir(&folder).build().unwrap();
            let mut desk = Desk::new(&mut engine);
            let reply = desk.ask(&request);
            desk.scheduler.save_cache().unwrap();
            reply
        });
        assert_eq!((first.cached, again.prefilled), (0, 1));
        assert_same(&again, &first, drafter.name());
        assert_eq!(trees(&again), trees(&first), "{}", drafter.name());
    }
}
