//! Prompts with images, on the Muse Glimmer fixture, and the memory of Qwen's tower.

use std::io::Cursor;

use blockdraft_backend::Backend;
use blockdraft_cpu::{Cpu, DryCpu};
use blockdraft_models::{LoadOptions, VisionTower};
use blockdraft_runtime::{Checkpoint, Device, Engine, Image, Isa, ModelConfig, Request, Shape};
use blockdraft_testkit::{Tensors, assert_refused, copy_of, edit_json, fixture, random_floats};

const PATCH: u32 = 510;

fn open(name: &str) -> Checkpoint {
    Checkpoint::open(fixture(name)).unwrap()
}

fn engine() -> Engine {
    let [target, drafter] = ["glimmer", "drafters/dflash2-glimmer"].map(open);
    Engine::builder(&target).device(Device::Cpu).drafter(&drafter).vision(&target).build().unwrap()
}

fn noise(seed: u64, width: u32, height: u32) -> Image {
    let levels = random_floats(seed, (3 * width * height) as usize);
    let levels = levels.iter().map(|x| (127.5 * (x + 1.0)) as u8).collect();
    let (pixels, mut png) = (image::RgbImage::from_raw(width, height, levels), Cursor::new(vec![]));
    pixels.unwrap().write_to(&mut png, image::ImageFormat::Png).unwrap();
    Image::decode("noise.png", png.get_ref()).unwrap()
}

fn request(prompt: &[u32], images: &[Image], max_tokens: usize) -> Request {
    let mut request = Request::new(prompt.to_vec());
    (request.max_tokens, request.ignore_eos) = (Some(max_tokens), true);
    request.images = images.to_vec();
    request
}

#[test]
fn speculation_after_images_gives_the_plain_tokens() {
    let images = [noise(1, 400, 300), noise(2, 1, 1), noise(3, 30, 200)];
    let mut request = request(&[501, PATCH, 7, PATCH, PATCH, 9], &images, 24);
    request.width = Some(1);
    let plain = engine().generate(&request).unwrap();
    for (shape, width) in [(Shape::Chain, 4), (Shape::Tree, 12)] {
        (request.shape, request.width) = (Some(shape), Some(width));
        let reply = engine().generate(&request).unwrap();
        assert_eq!(reply.tokens, plain.tokens, "{shape:?}");
        assert!(reply.rows > reply.steps, "{shape:?} drafted nothing");
    }
}

#[test]
fn an_image_may_span_chunks_anywhere() {
    let (images, mut warm) = ([noise(1, 400, 300)], engine());
    let text = Vec::from_iter(0..50);
    let whole = request(&[&text[..], &[PATCH]].concat(), &images, 8);
    // With the text cached, the chunks start 50 positions later.
    warm.generate(&request(&text, &[], 1)).unwrap();
    let [warm, cold] = [warm, engine()].map(|mut engine| engine.generate(&whole).unwrap());
    assert!(warm.prefilled > 128 && cold.prefilled == warm.prefilled + 50);
    assert_eq!(warm.tokens, cold.tokens);
}

#[test]
fn the_cache_serves_the_same_image_and_no_other() {
    let mut warm = engine();
    let prompt = [501, 3, PATCH, 4, 5];
    let [first, again, other] = [1, 1, 2].map(|seed| request(&prompt, &[noise(seed, 56, 56)], 8));
    let blind = request(&warm.expand_images(&first).unwrap(), &[], 8);
    let mut replies = Vec::new();
    // The prompt is 10 tokens, of which 3 come before the first patch.
    for (request, prefilled) in [(&first, 10), (&again, 1), (&other, 7), (&blind, 7), (&first, 7)] {
        let reply = warm.generate(request).unwrap();
        assert_eq!(reply.prefilled, prefilled, "request {}", replies.len());
        assert_eq!(reply.tokens, engine().generate(request).unwrap().tokens);
        replies.push(reply.tokens);
    }
    assert_ne!(replies[0], replies[2], "the images must matter");
}

#[test]
fn a_lone_patch_token_expands_as_in_transformers() {
    let expanded = Tensors::golden("glimmer").ids("image.input_ids");
    let mut short = expanded.clone();
    short.dedup_by(|a, b| (*a, *b) == (PATCH, PATCH));
    let image = [Image::open(fixture("glimmer/image.png")).unwrap()];
    let expand = |prompt: &[u32]| engine().expand_images(&request(prompt, &image, 1));
    assert_refused(expand(&short), &["image.png takes 15 patch tokens", "has 1 "]);
    short.retain(|token| ![507, 508].contains(token));
    assert_eq!(expand(&short).unwrap(), expanded);
    assert_eq!(expand(&expanded).unwrap(), expanded);
    assert_refused(expand(&[PATCH, PATCH]), &["2 place", "1 image", "image.png"]);
}

#[test]
fn an_image_needs_a_tower_that_fits() {
    let target = open("glimmer");
    let mut blind = Engine::builder(&target).device(Device::Cpu).build().unwrap();
    let refused = blind.generate(&request(&[PATCH], &[noise(1, 9, 9)], 1));
    assert_refused(refused, &["noise.png", "without a vision tower"]);

    let wider = copy_of("glimmer");
    edit_json(&wider.path().join("config.json"), |config| {
        config["text_config"]["hidden_size"] = 128.into();
    });
    let (wider, tower) = (Checkpoint::open(wider.path()).unwrap(), open("glimmer/mmproj.gguf"));
    let refused = Engine::builder(&wider).vision(&tower).build();
    assert_refused(refused, &["mmproj.gguf", "width 64", "width 128"]);
}

#[test]
fn a_large_image_shrinks_to_the_processors_limit() {
    let folder = copy_of("glimmer");
    edit_json(&folder.path().join("processor_config.json"), |config| {
        config["image_processor"]["max_image_tokens"] = 289.into();
    });
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    let (mut cpu, target) = (Cpu::new(Isa::best(), 1).unwrap(), ModelConfig::read(&checkpoint));
    let tower =
        VisionTower::load(&mut cpu, &checkpoint, &target.unwrap(), LoadOptions::default()).unwrap();
    tower.embed_largest_blank(&mut cpu).unwrap();
    let huge = blockdraft_models::Pixels::new(vec![0; 3 * 900 * 900], 900).unwrap();
    let embeddings = tower.embed(&mut cpu, &tower.config().patches(&huge)).unwrap();
    assert_eq!(embeddings.len(), 289 * 64);
}

#[test]
fn no_shape_of_image_takes_more_memory_in_qwens_tower_than_its_largest_blank() {
    let folder = copy_of("qwen35vision");
    edit_json(&folder.path().join("preprocessor_config.json"), |config| {
        config["size"]["longest_edge"] = (64 * 300).into();
    });
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    let target = ModelConfig::read(&checkpoint).unwrap();
    let peak = |size: Option<[usize; 2]>| {
        let mut b = DryCpu::default();
        let tower = VisionTower::load(&mut b, &checkpoint, &target, Default::default()).unwrap();
        match size {
            None => tower.embed_largest_blank(&mut b).unwrap(),
            Some([height, width]) => {
                let image = blockdraft_models::Pixels::new(vec![0; 3 * height * width], width);
                tower.embed(&mut b, &tower.config().patches(&image.unwrap())).unwrap();
            }
        }
        b.usage().unwrap().peak
    };
    let planned = peak(None);
    assert_eq!(peak(Some([120, 160])), planned);
    for size in [[300, 300], [1, 9000], [9000, 9], [130, 131]] {
        assert!(peak(Some(size)) <= planned, "{size:?}");
    }
}
