//! The prefix cache on disk.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use blockdraft_runtime::{CacheDir, Format, Isa, KvFormat, Quantization};
use blockdraft_testkit::{assert_refused, copy_of, edit_json};
use tempfile::TempDir;

use super::*;

type Pair = (&'static str, &'static str);
type Settings = fn(EngineBuilder<'_>) -> EngineBuilder<'_>;

const DENSE: Pair = PAIRS[0];
const HYBRID: Pair = PAIRS[2];
const WINDOWED: Pair = PAIRS[5];

struct Disk {
    root: TempDir,
    limit: usize,
    has_vision: bool,
    notes: Arc<Mutex<Vec<String>>>,
}

impl Disk {
    fn new() -> Disk {
        Disk {
            root: TempDir::new().unwrap(),
            limit: 1 << 30,
            has_vision: false,
            notes: Arc::default(),
        }
    }

    /// An engine as a new process would load it.
    fn start(&self, (drafter, model): (&str, &str), set: Settings) -> Engine {
        let notes = self.notes.clone();
        let on_note = move |note: &str| notes.lock().unwrap().push(note.to_owned());
        let folder = CacheDir::open(self.root.path(), self.limit, on_note).unwrap();
        // A path that is absolute names itself.
        let [target, drafter] =
            [model, drafter].map(|name| Checkpoint::open(fixture(name)).unwrap());
        let builder = Engine::builder(&target).device(Device::Cpu).threads(1).context(600);
        let builder = if self.has_vision { builder.vision(&target) } else { builder };
        set(builder.drafter(&drafter).checkpoints(4).cache_dir(&folder)).build().unwrap()
    }

    /// Starts, answers, and stops cleanly.
    fn serve_with(&self, pair: (&str, &str), set: Settings, request: &Request) -> Reply {
        let mut engine = self.start(pair, set);
        let mut desk = Desk::new(&mut engine);
        let reply = desk.ask(request);
        desk.scheduler.save_cache().unwrap();
        reply
    }

    fn serve(&self, pair: (&str, &str), request: &Request) -> Reply {
        self.serve_with(pair, |builder| builder, request)
    }

    fn folder(&self) -> PathBuf {
        self.root.path().join("blockdraft-cache")
    }

    fn files(&self) -> BTreeMap<PathBuf, Vec<u8>> {
        let paths = fs::read_dir(self.folder()).unwrap().map(|entry| entry.unwrap().path());
        paths.map(|path| (path.clone(), fs::read(path).unwrap())).collect()
    }

    fn bytes(&self) -> usize {
        self.files().values().map(Vec::len).sum()
    }

    fn take_notes(&self) -> String {
        std::mem::take(&mut *self.notes.lock().unwrap()).join("\n")
    }
}

/// A session's first request, at a fixed width so that its drafts can be compared.
fn opening(system: &[u32], seed: u64) -> Request {
    let mut request = request(&[system, &text(seed, 70), &[7, 8, 9]], 20);
    (request.marks, request.generation_prompt, request.width) = (vec![system.len()], 3, Some(6));
    request
}

fn assert_as_cold(pair: Pair, request: &Request, reply: &Reply) {
    let cold = engine(pair, |builder| builder.without_vision()).generate(request).unwrap();
    assert_eq!((&reply.tokens, trees(reply)), (&cold.tokens, trees(&cold)), "{pair:?}");
    assert_eq!(reply.logprobs, cold.logprobs, "{pair:?}");
}

#[test]
fn a_restart_keeps_the_shared_start_the_bits_and_the_drafts() {
    for pair in PAIRS.into_iter().chain([("llama", "llama")]) {
        let (disk, system) = (Disk::new(), text(1, 395));
        let (first, mut second) = (opening(&system, 2), opening(&system, 3));
        let answer = disk.serve(pair, &first);
        second.logprobs = Some(5);
        let reply = disk.serve(pair, &second);
        assert!(reply.cached * 100 > system.len() * 95, "{pair:?} reused {}", reply.cached);
        assert_eq!(reply.cached + reply.prefilled, second.prompt.len());
        assert_as_cold(pair, &second, &reply);

        // The system prompt comes from memory this time, and only the rest from the disk.
        let mut next = opening(&[&first.prompt[..], &answer.tokens].concat(), 4);
        next.logprobs = Some(5);
        let mut engine = disk.start(pair, |builder| builder);
        let mut desk = Desk::new(&mut engine);
        desk.ask(&opening(&system, 5));
        let reply = desk.ask(&next);
        assert_eq!(reply.cached, first.prompt.len() + answer.tokens.len() - 1, "{pair:?}");
        assert_as_cold(pair, &next, &reply);
        assert_eq!(disk.take_notes(), "");
    }
}

#[test]
fn a_restart_keeps_what_both_of_two_drafters_remember() {
    let (disk, request) = (Disk::new(), opening(&text(1, 200), 2));
    let with_rival: Settings = |builder| builder.rival(None);
    disk.serve_with(HYBRID, with_rival, &request);
    assert_eq!(disk.serve(HYBRID, &request).cached, 0, "one drafter has other pieces");
    let reply = disk.serve_with(HYBRID, with_rival, &request);
    assert!(reply.cached >= 200, "{}", reply.cached);
    assert_as_cold(HYBRID, &request, &reply);
    assert_eq!(disk.take_notes(), "");
}

#[test]
fn an_evicted_text_comes_back_without_a_stop() {
    for pair in [DENSE, HYBRID, WINDOWED] {
        let (disk, system) = (Disk::new(), text(1, 395));
        let mut engine = disk.start(pair, |builder| builder.checkpoints(2).cache_tokens(600));
        engine.generate(&opening(&system, 2)).unwrap();
        engine.generate(&opening(&text(2, 500), 2)).unwrap();
        let reply = engine.generate(&opening(&system, 3)).unwrap();
        assert!(reply.cached * 100 > system.len() * 95, "{pair:?} reused {}", reply.cached);
        assert_as_cold(pair, &opening(&system, 3), &reply);
    }
}

#[test]
fn nothing_is_used_with_other_settings_or_another_scope() {
    let (disk, mut request) = (Disk::new(), opening(&text(1, 100), 2));
    (request.cache_scope, request.width) = ([7; 32], None);
    disk.serve(HYBRID, &request);
    let others: [Settings; 3] = [
        |builder| builder.kv(KvFormat::Q8_0),
        |builder| builder.quantization(Quantization::To(Format::Q5_0)),
        |builder| builder.without_drafter(),
    ];
    for (case, set) in others.into_iter().enumerate() {
        assert_eq!(disk.serve_with(HYBRID, set, &request).cached, 0, "case {case}");
    }
    if Isa::available().count() > 1 {
        let slower = disk.serve_with(
            HYBRID,
            |builder| builder.isa(Isa::available().find(|&isa| isa != Isa::best()).unwrap()),
            &request,
        );
        assert_eq!(slower.cached, 0);
    }
    assert_eq!(disk.serve(PAIRS[3], &request).cached, 0, "another drafter");
    assert_eq!(
        disk.serve_with(HYBRID, |builder| builder.threads(2).parallel(3), &request).cached,
        170
    );
    let files = disk.files();
    assert!(files.values().all(|bytes| !bytes.windows(32).any(|run| run == request.cache_scope)));
    request.cache_scope[31] = 8;
    assert_eq!(disk.serve(HYBRID, &request).cached, 0, "another scope");
}

#[test]
fn a_model_is_known_by_its_contents_and_not_by_its_name() {
    let (disk, request, copy) = (Disk::new(), opening(&text(1, 100), 2), copy_of("llama"));
    let cached = || disk.serve((DENSE.0, copy.path().to_str().unwrap()), &request).cached;
    disk.serve(DENSE, &request);
    assert_eq!(cached(), 160);

    let path = copy.path().join("model.safetensors");
    let weights = Checkpoint::open(&path)
        .unwrap()
        .tensor("model.layers.1.self_attn.q_proj.weight")
        .unwrap()
        .place();
    let mut bytes = fs::read(&path).unwrap();
    bytes[weights.start + 200] ^= 1;
    fs::write(path, bytes).unwrap();
    assert_eq!([cached(), cached()], [0, 160], "one weight differs");

    edit_json(&copy.path().join("config.json"), |config| config["rms_norm_eps"] = 0.01.into());
    assert_eq!(cached(), 0, "one setting differs");
}

#[test]
fn a_text_with_an_image_is_used_only_with_that_image() {
    let (disk, file) =
        (Disk { has_vision: true, ..Disk::new() }, fs::read(fixture("glimmer/image.png")).unwrap());
    let mut request = opening(&[&[1, 510][..], &text(1, 90)].concat(), 2);
    request.images = vec![Image::decode("image", &file).unwrap()];
    let first = disk.serve(WINDOWED, &request);
    let again = disk.serve(WINDOWED, &request);
    assert_eq!((again.prefilled, again.tokens), (3, first.tokens));

    let mut other = image::load_from_memory(&file).unwrap();
    other.invert();
    let mut file = std::io::Cursor::new(Vec::new());
    other.write_to(&mut file, image::ImageFormat::Png).unwrap();
    request.images = vec![Image::decode("image", file.get_ref()).unwrap()];
    assert_eq!(disk.serve(WINDOWED, &request).cached, 0);
}

#[test]
fn damaged_files_are_skipped_and_mended() {
    for (seed, pair) in (0..).zip([DENSE, HYBRID, PAIRS[3], WINDOWED]) {
        let (disk, request) = (Disk::new(), opening(&text(1, 130), 2));
        let (expected, mut rng) =
            (disk.serve(pair, &request).tokens, fastrand::Rng::with_seed(seed));
        let whole = disk.serve(pair, &request).cached;
        for one_in in [1, 6] {
            let files = disk.files();
            for (path, mut bytes) in files.clone() {
                let at = rng.usize(..bytes.len());
                match rng.usize(..4 * one_in) {
                    0 => bytes[at] ^= 1 << rng.u8(..8),
                    1 => bytes.truncate(at),
                    2 => bytes.iter_mut().skip(8).for_each(|byte| *byte = 0),
                    3 => {
                        bytes = rng
                            .choice(Vec::from_iter(files.values().filter(|own| **own != bytes)))
                            .unwrap()
                            .clone()
                    }
                    _ => continue,
                }
                fs::write(path, bytes).unwrap();
            }
            let reply = disk.serve(pair, &request);
            assert_eq!(reply.tokens, expected, "{pair:?}, one in {one_in}");
            assert!(one_in > 1 || (reply.cached == 0 && disk.take_notes().contains("damaged")));
            assert_eq!(disk.serve(pair, &request).cached, whole, "{pair:?}, one in {one_in}");
        }
    }
}

#[test]
fn the_least_recently_used_go_and_the_files_of_others_stay() {
    for pair in [DENSE, HYBRID] {
        let (mut disk, requests) =
            (Disk::new(), [1, 2, 3].map(|seed| opening(&text(seed, 300), 9)));
        disk.serve(pair, &requests[0]);
        disk.limit =
            disk.files().values().map(|bytes| bytes.len().next_multiple_of(4096)).sum::<usize>()
                * 5
                / 2;
        let crashed =
            disk.files().into_keys().next().unwrap().with_extension("piece.abc.unfinished");
        fs::File::create(&crashed).unwrap().set_len(9).unwrap();
        let foreign = [disk.root.path().join("1-2.piece"), disk.folder().join("1-2.piece")];
        foreign.iter().for_each(|path| fs::write(path, "mine").unwrap());

        let cached = [1, 0, 2, 0, 1].map(|index| {
            let reply = disk.serve(pair, &requests[index]);
            assert!(disk.bytes() <= disk.limit, "{pair:?}");
            reply.prefilled < 32
        });
        assert_eq!(cached, [false, true, false, true, false], "{pair:?}");
        assert!(!crashed.exists() && foreign.iter().all(|path| fs::read(path).unwrap() == b"mine"));

        disk.limit /= 5;
        disk.serve(pair, &requests[2]);
        assert!(disk.bytes() <= disk.limit && disk.take_notes().contains("size limit"), "{pair:?}");
        assert!(
            pair != DENSE || disk.serve(pair, &requests[2]).cached >= 128,
            "a start still fits"
        );
    }
}

#[test]
fn a_session_that_resumes_beyond_its_mark_renews_the_files_there() {
    let (disk, request) = (Disk::new(), opening(&text(1, 100), 2));
    disk.serve(HYBRID, &request);
    let at_mark = |path: &PathBuf| path.file_name().unwrap().to_str().unwrap().starts_with("100-");
    let paths = Vec::from_iter(disk.files().into_keys().filter(at_mark));
    let used = || paths.iter().map(|path| path.metadata().unwrap().modified().unwrap());
    let before = used().max().unwrap();
    assert_eq!(disk.serve(HYBRID, &request).cached, 170);
    assert!(used().all(|time| time > before));
}

#[test]
fn a_turn_rewrites_nothing_and_short_ones_share_a_checkpoint() {
    let (disk, mut history) = (Disk::new(), text(1, 500));
    let mut run = |turns| {
        let mut engine = disk.start(HYBRID, |builder| builder);
        for seed in 0..turns {
            history.extend(text(seed, 3));
            history.extend(engine.generate(&request(&[&history], 2)).unwrap().tokens);
        }
        drop(engine);
        disk.files()
    };
    let (before, mut after) = (run(1), run(12));
    // Each writing has a nonce of its own.
    assert!(before.iter().all(|(path, bytes)| after.remove(path).as_ref() == Some(bytes)));
    let length =
        |path: &PathBuf| path.file_name()?.to_str()?.split('-').next()?.parse::<usize>().ok();
    let mut ends = Vec::from_iter(after.keys().flat_map(length).filter(|len| len % 32 != 0));
    ends.dedup();
    assert!((2..=4).contains(&ends.len()), "24 checkpoints left {ends:?}");
}

#[test]
fn two_busy_engines_share_one_small_folder() {
    for (seed, pair) in (0..).zip([DENSE, PAIRS[3], WINDOWED]) {
        let (disk, requests) = (Disk { limit: 3 << 19, ..Disk::new() }, mixed_requests(seed, 10));
        let expected =
            engine(pair, |builder| builder.without_vision()).generate_batch(&requests).unwrap();
        let expected = Vec::from_iter(expected.into_iter().map(|reply| reply.tokens));
        let serve = |seed| {
            let mut engine = disk.start(pair, |builder| {
                builder.lookup().parallel(3).checkpoints(1).cache_tokens(500)
            });
            let (mut desk, mut rng) = (Desk::new(&mut engine), fastrand::Rng::with_seed(seed));
            let mut clients = Vec::new();
            for _ in 0..20 {
                let index = rng.usize(..requests.len());
                clients.push((index, desk.submit(&requests[index])));
                (0..rng.usize(..20)).for_each(|_| _ = desk.turn());
                clients.last().unwrap().1.has_left.replace(rng.usize(..5) == 0);
            }
            assert_eq!(desk.run_out().pages_running, 0);
            for (index, client) in clients {
                let reply = client.reply.take().unwrap();
                assert!(expected[index].starts_with(&reply.tokens), "{pair:?}");
                assert!(reply.finish == Finish::Cancelled || reply.tokens == expected[index]);
            }
            desk.scheduler.save_cache().unwrap();
        };
        std::thread::scope(|scope| {
            scope.spawn(|| serve(1));
            serve(2);
        });
        assert!((1..=disk.limit).contains(&disk.bytes()), "{pair:?} left {}", disk.bytes());
        assert!(!disk.take_notes().contains("damaged"));
    }
}

#[test]
fn a_request_that_leaves_while_it_is_restored_holds_no_page() {
    for pair in [DENSE, PAIRS[3], PAIRS[4], WINDOWED] {
        let (disk, request) = (Disk::new(), opening(&text(1, 200), 2));
        let expected = disk.serve(pair, &request).tokens;
        let mut engine = disk.start(pair, |builder| builder.parallel(2));
        let mut desk = Desk::new(&mut engine);
        // A turn that has a reply to write does not wait for the disk.
        desk.submit(&self::request(&[&[1, 2]], 30));
        let client = desk.submit(&request);
        desk.turn();
        client.has_left.replace(true);
        assert_eq!(desk.run_out().pages_running, 0);
        assert_eq!(desk.ask(&request).tokens, expected, "{pair:?}");
    }
}

#[test]
fn a_disk_that_fails_is_a_note_and_a_wrong_path_an_error() {
    let (disk, request) = (Disk::new(), opening(&text(1, 100), 2));
    let mut engine = disk.start(DENSE, |builder| builder);
    // Permissions would not stop a test that runs as root.
    fs::remove_dir(disk.folder()).unwrap();
    fs::write(disk.folder(), "in the way").unwrap();
    assert_as_cold(DENSE, &request, &engine.generate(&request).unwrap());
    Scheduler::new(&mut engine).save_cache().unwrap();
    let notes = disk.take_notes();
    assert!(notes.contains("cannot be written") && notes.lines().count() <= 2, "{notes}");
    assert_refused(
        CacheDir::open(disk.folder(), 1, |_| ()),
        &["cannot keep a cache in", "directory"],
    );

    fs::remove_file(disk.folder()).unwrap();
    Scheduler::new(&mut engine).save_cache().unwrap();
    assert_eq!(disk.serve(DENSE, &request).cached, 160, "it writes again once it can");
}

#[cfg(unix)]
#[test]
fn only_the_owner_can_read_it() {
    use std::os::unix::fs::PermissionsExt;
    let disk = Disk::new();
    fs::create_dir(disk.folder()).unwrap();
    fs::set_permissions(disk.folder(), fs::Permissions::from_mode(0o755)).unwrap();
    disk.serve(DENSE, &opening(&text(1, 100), 2));
    let mode = |path: &PathBuf| path.metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!((mode(&disk.folder()), disk.files().keys().map(mode).max()), (0o700, Some(0o600)));
}

#[cfg(feature = "cuda-emulated")]
#[test]
fn the_emulated_card_restarts_from_its_own_files_alone() {
    let (disk, mut request) = (Disk::new(), request(&[&text(1, 66)], 3));
    (request.width, request.logprobs) = (Some(3), Some(5));
    disk.serve(PAIRS[3], &request);
    let on_card =
        || disk.serve_with(PAIRS[3], |builder| builder.device(Device::CudaEmulated), &request);
    let (cold, warm) = (on_card(), on_card());
    assert_eq!((cold.cached, warm.cached), (0, 65));
    assert_eq!((&warm.logprobs, trees(&warm)), (&cold.logprobs, trees(&cold)));
}
