//! Downloads that stall, break or arrive damaged, and fetching less than the whole.

mod common;

use std::fs;
use std::time::Duration;

use blockdraft_formats::Checkpoint;
use blockdraft_hub::Extent;
use blockdraft_testkit::hub::Fault;
use blockdraft_testkit::{GgufWriter, Tensors, assert_refused, fixture};
use common::{LLAMA, Setup, assert_holds, bytes_of};
use serde_json::json;

const FILE: &str = "m-Q8_0.gguf";

/// One model, whose header has been fetched already.
fn one_model() -> (Setup, usize) {
    let setup = Setup::new();
    setup.server.publish("o/m", &[(FILE, LLAMA)]);
    setup.hub.model("o/m", Extent::Header).unwrap();
    let header = setup.server.sent(FILE);
    (setup, header)
}

#[test]
fn a_download_goes_on_from_where_it_stalled_or_broke() {
    let (mut setup, header) = one_model();
    setup.hub = setup.hub.timeout(Duration::from_secs(2));
    // More faults than tries, as each brings some bytes.
    setup
        .server
        .fail(&[&[Fault::Stall(1000), Fault::Page(503)][..], &[Fault::Cut(50_000); 6]].concat());
    assert_holds(&setup.whole("o/m").unwrap(), LLAMA);
    assert_eq!(setup.server.sent(FILE) - header, bytes_of(LLAMA).len());
    assert!(setup.events().contains("nothing arrived for 2s"));
}

#[test]
fn the_next_run_resumes_one_that_gave_up() {
    for fault in [Fault::Cut(0), Fault::Page(403), Fault::Page(200)] {
        let (setup, header) = one_model();
        setup.server.fail(&[Fault::Cut(200_000), fault, fault, fault, fault]);
        assert_refused(setup.whole("o/m"), &["o/m", "downloading m-Q8_0.gguf failed"]);
        let offline = setup.hub.clone().offline(true);
        assert_refused(offline.model("o/m", Extent::Whole), &["not in the cache"]);
        setup.server.fail(&[]);
        assert_holds(&setup.whole("o/m").unwrap(), LLAMA);
        assert_eq!(setup.server.sent(FILE) - header, bytes_of(LLAMA).len(), "{fault:?}");
    }
}

#[test]
fn a_server_that_ignores_ranges_still_gives_the_file() {
    let (setup, _) = one_model();
    setup.server.fail(&[Fault::Cut(200_000), Fault::IgnoreRange]);
    assert_holds(&setup.whole("o/m").unwrap(), LLAMA);
}

#[test]
fn a_file_with_the_wrong_checksum_is_not_kept() {
    let (setup, _) = one_model();
    setup.server.fail(&[Fault::Corrupt]);
    assert_refused(setup.whole("o/m"), &[FILE, "checksum"]);
    assert_eq!(setup.folder("o/m").join("blobs").read_dir().unwrap().count(), 0);
    assert_holds(&setup.whole("o/m").unwrap(), LLAMA);
}

#[test]
fn a_damaged_beginning_is_fetched_again() {
    for left in [vec![7; 100], vec![7; 1 << 20]] {
        let (setup, _) = one_model();
        setup.server.fail(&[Fault::Cut(10), Fault::Page(404)]);
        assert_refused(setup.whole("o/m"), &["404"]);
        let partial = setup.folder("o/m").join("blobs").read_dir().unwrap().next().unwrap();
        fs::write(partial.unwrap().path(), left).unwrap();
        assert_holds(&setup.whole("o/m").unwrap(), LLAMA);
    }
}

#[test]
fn two_at_once_download_a_file_once() {
    let (setup, header) = one_model();
    std::thread::scope(|scope| {
        for _ in 0..2 {
            let hub = setup.hub.clone().timeout(Duration::from_secs(60));
            scope.spawn(move || assert_holds(&hub.model("o/m", Extent::Whole).unwrap(), LLAMA));
        }
    });
    // The one that comes second may read the header again.
    assert!(setup.server.sent(FILE) <= 2 * header + bytes_of(LLAMA).len());
}

#[test]
fn reading_a_header_survives_the_removal_of_its_pieces() {
    let (setup, _) = one_model();
    let own = setup.folder("o/m").join("blockdraft/v1");
    let pieces = own.read_dir().unwrap().next().unwrap().unwrap().path().join("pieces");
    let kept = Vec::from_iter(pieces.join(format!("{FILE}.pieces")).read_dir().unwrap());
    assert!(kept.len() > 1);
    std::thread::scope(|scope| {
        let reading = scope
            .spawn(|| (0..20).try_for_each(|_| setup.hub.model("o/m", Extent::Header).map(drop)));
        // As a run does that has finished the download.
        while !reading.is_finished() {
            for piece in kept.iter().flatten() {
                let _ = fs::remove_file(piece.path());
            }
        }
        reading.join().unwrap().unwrap();
    });
}

#[test]
fn an_unsupported_model_is_refused_before_its_weights_are_fetched() {
    let setup = Setup::new();
    let gguf = GgufWriter::default().string("general.architecture", "mamba");
    let gguf = gguf.tensor("w", 0, &[512, 512], &[1; 1 << 20]).finish(3);
    // The type follows a matrix's name, rank and two sizes. 25 is I16, which is as wide as BF16.
    let mut odd_type = bytes_of("qwen3/model.gguf");
    let name = b"blk.0.ffn_up.weight";
    let at = odd_type.windows(name.len()).position(|bytes| bytes == name).unwrap();
    odd_type[at + name.len() + 20] = 25;
    setup.server.publish("o/m", &[("", "llama")]);
    let config = json!({ "model_type": "mamba" }).to_string().into_bytes();
    let files = [("m-F32.gguf", gguf), ("m-I16.gguf", odd_type), ("config.json", config)];
    setup.server.commit("o/m", "main", files.map(|(name, bytes)| (name.to_owned(), bytes)).into());
    for (id, file, parts) in [
        ("o/m", "model.safetensors", ["o/m/config.json", "`mamba`"]),
        ("o/m:F32", "m-F32.gguf", ["o/m/m-F32.gguf", "`mamba`"]),
        ("o/m:I16", "m-I16.gguf", ["o/m/m-I16.gguf", "unsupported type I16"]),
    ] {
        assert_refused(setup.whole(id), &parts);
        assert!(setup.server.sent(file) <= 32 << 10, "{id}");
    }
}

#[test]
fn vectors_come_without_the_matrices_and_are_kept() {
    let setup = Setup::new();
    setup.server.publish("o/m", &[("", "qwen35"), (FILE, "qwen35/model.gguf")]);
    for (id, file, source) in
        [("o/m", "model.safetensors", "qwen35"), ("o/m:Q8_0", FILE, "qwen35/model.gguf")]
    {
        let open = || setup.hub.model(id, Extent::Vectors).unwrap();
        let real = Checkpoint::open(fixture(source)).unwrap();
        for model in [open(), setup.without_asking(open)] {
            for tensor in real.tensors().filter(|tensor| tensor.shape().len() != 2) {
                let found = model.tensor(tensor.name()).unwrap();
                assert_eq!(found.to_bytes().unwrap(), tensor.to_bytes().unwrap());
            }
            assert!(model.label().starts_with("o/m"), "{}", model.label());
        }
        assert!(setup.server.sent(file) < bytes_of("qwen35/model.gguf").len() / 4, "{id}");
    }
    assert_holds(&setup.whole("o/m:Q8_0").unwrap(), "qwen35/model.gguf");
}

#[test]
fn shards_and_parts_are_fetched_together() {
    let (setup, scratch) = (Setup::new(), tempfile::tempdir().unwrap());
    let all = Tensors::open(&fixture("llama/model.safetensors"));
    let shard_of = |name: &str| format!("model-0000{}-of-00002.safetensors", 1 + name.len() % 2);
    let map =
        serde_json::Map::from_iter(all.names().map(|name| (name.into(), shard_of(name).into())));
    let index = json!({ "weight_map": map }).to_string().into_bytes();
    let mut files = vec![("model.safetensors.index.json".to_owned(), index)];
    files.extend(
        ["config.json", "tokenizer.json"].map(|n| (n.into(), bytes_of(&format!("llama/{n}")))),
    );
    for (part, shard) in [shard_of(""), shard_of("a")].into_iter().enumerate() {
        let (mut tensors, path) = (all.clone(), scratch.path().join(&shard));
        tensors.retain(|name| shard_of(name) == shard);
        tensors.save(&path);
        files.push((shard, fs::read(path).unwrap()));
        let gguf = GgufWriter::default().number("split.count", 2);
        let gguf = gguf.tensor(&part.to_string(), 0, &[128, 128], &[1; 1 << 16]).finish(3);
        files.push((format!("F32/m-F32-0000{}-of-00002.gguf", part + 1), gguf));
    }
    setup.server.commit("o/m", "main", files);
    for (id, tensors) in [("o/m", all.names().count()), ("o/m:F32", 2)] {
        for extent in [Extent::Vectors, Extent::Whole] {
            assert_eq!(setup.hub.checkpoint(id, extent).unwrap().tensors().len(), tensors, "{id}");
        }
        setup.without_asking(|| setup.hub.checkpoint(id, Extent::Whole).unwrap());
    }
}
