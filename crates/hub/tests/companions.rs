//! Finding a model's drafter and its vision tower.

mod common;

use std::fs;
use std::net::TcpListener;
use std::time::{Duration, UNIX_EPOCH};

use blockdraft_hub::{Companion, Extent, Model, Vision, Wanted, published_drafter};
use blockdraft_testkit::hub::Fault;
use blockdraft_testkit::{assert_refused, copy_of, edit_json, fixture};
use common::{Setup, assert_holds, bytes_of, file_name};

const QWEN: &str = "qwen35/model.gguf";
const GLIMMER: &str = "glimmer/model.gguf";
const DFLASH: &str = "drafters/dflash2/model.gguf";
const OTHERS_DFLASH: &str = "drafters/dflash2-glimmer/model.gguf";
const MTP: &str = "drafters/mtp/model.gguf";
const TOWER: &str = "glimmer/mmproj.gguf";
const PUBLISHED: &str = "z-lab/Qwen3.8-27B-DFlash2";

fn apart(found: Option<Companion>) -> Model {
    found.and_then(Companion::apart).expect("a file of its own")
}

#[test]
fn the_side_file_is_the_drafter_and_is_found_again_offline() {
    for (sides, best) in [
        (&[("mtp-m-Q4_K_M.gguf", MTP)][..], 0),
        (&[("MTP/mtp-m-Q8_0.gguf", MTP)], 0),
        (
            &[
                ("mtp-m-Q4_K_M.gguf", MTP),
                ("dflash-m-BF16.gguf", DFLASH),
                ("dflash-m-Q4_0.gguf", DFLASH),
            ],
            2,
        ),
        (&[("dflash-m-Q4_K_M.gguf", OTHERS_DFLASH), ("m-DSpark-BF16.gguf", DFLASH)], 1),
    ] {
        let setup = Setup::new();
        setup.server.publish("o/m", &[&[("m-KQuant-17GB-Q4_K_M.gguf", QWEN)], sides].concat());
        let find = || apart(setup.hub.find_drafter(&setup.whole("o/m:Q4_K_M").unwrap()));
        let (name, source) = sides[best];
        for drafter in [find(), setup.without_asking(find)] {
            assert!(drafter.name().ends_with(name), "{}", drafter.name());
            assert_holds(&drafter, source);
        }
        let announced = format!("name: \"o/m:{name}\", bytes: {}", bytes_of(source).len());
        assert_eq!(setup.events().matches(&announced).count(), 1);
        assert!(sides.iter().all(|side| side.0 == name || setup.server.sent(side.0) <= 32 << 10));
    }
}

#[test]
fn a_named_repository_gives_its_drafter_before_its_model() {
    let setup = Setup::new();
    setup.server.publish("o/m", &[("m-Q8_0.gguf", QWEN), ("dflash-m-Q8_0.gguf", DFLASH)]);
    let [fitting, other] =
        [QWEN, GLIMMER].map(|name| setup.hub.model(fixture(name), Extent::Whole));
    assert_holds(&setup.hub.drafter("o/m:Q8_0", &fitting.unwrap()).unwrap(), DFLASH);
    assert_holds(&setup.hub.drafter("o/m:Q8_0", &other.unwrap()).unwrap(), QWEN);
}

#[test]
fn a_known_model_brings_its_published_drafter() {
    let setup = Setup::new();
    setup.server.publish("o/Qwen3.8-27B-GGUF", &[("m-Q4_K_M.gguf", QWEN)]);
    let find = || setup.hub.find_drafter(&setup.whole("o/Qwen3.8-27B-GGUF").unwrap());
    let is_passed_over = |cause| {
        let (found, events) = (find(), setup.events());
        assert!(matches!(found, Some(Companion::BuiltIn)));
        assert!(events.contains("DrafterUnavailable") && events.contains(cause), "{events}");
    };
    is_passed_over("not found");
    let misfit = copy_of("drafters/dflash2");
    edit_json(&misfit.path().join("config.json"), |config| config["hidden_size"] = 128.into());
    setup.server.publish(PUBLISHED, &[("", misfit.path().to_str().unwrap())]);
    is_passed_over("do not fit");
    assert!(setup.server.sent("model.safetensors") <= 32 << 10);
    setup.server.publish(PUBLISHED, &[("", "drafters/dflash2")]);
    setup.server.fail(&[Fault::Page(403)]);
    is_passed_over("403");

    for drafter in [find(), setup.without_asking(find)] {
        assert!(apart(drafter).name().contains("models--z-lab--Qwen3.8-27B-DFlash2"));
    }
    let bytes = bytes_of("drafters/dflash2/model.safetensors").len();
    assert!(setup.events().contains(&format!("name: \"{PUBLISHED}\", bytes: {bytes}")));
}

#[test]
fn a_model_is_known_by_its_sizes_unless_it_is_named_as_another() {
    let (setup, folder) = (Setup::new(), copy_of("llama"));
    edit_json(&folder.path().join("config.json"), |config| {
        let sizes = [("num_hidden_layers", 64), ("hidden_size", 5120), ("vocab_size", 248_320)];
        sizes.into_iter().for_each(|(key, size)| config[key] = size.into());
    });
    let local = setup.hub.model(folder.path(), Extent::Whole).unwrap();
    assert_eq!(published_drafter(&local), Some(PUBLISHED));
    assert!(setup.without_asking(|| setup.hub.find_drafter(&local)).is_none());
    for (id, expected) in [("o/fine-tune", Some(PUBLISHED)), ("o/Qwen3.5-27B", None)] {
        setup.server.publish(id, &[("", folder.path().to_str().unwrap())]);
        assert_eq!(published_drafter(&setup.hub.model(id, Extent::Header).unwrap()), expected);
    }
}

#[test]
fn a_folder_with_side_files_opens_as_its_model_and_gives_its_head() {
    for head in ["mtp-m.gguf", "MTP/m-Q8_0.gguf"] {
        let (setup, folder) = (Setup::new(), tempfile::tempdir().unwrap());
        fs::create_dir(folder.path().join("MTP")).unwrap();
        for (name, source) in [("m.gguf", QWEN), (head, MTP), ("dflash-x.gguf", OTHERS_DFLASH)] {
            fs::copy(fixture(source), folder.path().join(name)).unwrap();
        }
        let model = setup.hub.model(folder.path(), Extent::Whole).unwrap();
        assert_holds(&model, QWEN);
        assert_holds(&apart(setup.hub.find_drafter(&model)), MTP);
    }
}

#[test]
fn one_tower_of_several_is_fetched_and_found_again_offline() {
    for is_from_another_client in [false, true] {
        let setup = Setup::new();
        let towers = ["mmproj-F16.gguf", "mmproj-BF16.gguf", "mmproj-F32.gguf"];
        setup.server.publish("o/m", &towers.map(|name| (name, TOWER)));
        setup
            .server
            .publish("o/m", &[("Q4_K_M/m-Q4_K_M.gguf", GLIMMER), ("mmproj-Q4_0.gguf", QWEN)]);
        setup.whole("o/m").unwrap();
        assert_eq!(setup.server.sent(towers[0]), 0);
        if is_from_another_client {
            setup.forget_listings("o/m");
        }
        let find = || apart(setup.hub.find_tower(&setup.whole("o/m").unwrap()).unwrap());
        for tower in [find(), setup.without_asking(find)] {
            assert_eq!(file_name(&tower), towers[0]);
            assert_holds(&tower, TOWER);
        }
        assert_eq!(setup.server.sent(towers[1]) + setup.server.sent(towers[2]), 0);
    }
}

#[test]
fn a_tower_is_fetched_only_if_the_model_can_use_it() {
    let setup = Setup::new();
    setup.server.publish("o/text", &[("m.gguf", "qwen3/model.gguf"), ("mmproj.gguf", TOWER)]);
    assert!(setup.hub.find_tower(&setup.whole("o/text").unwrap()).unwrap().is_none());
    assert_eq!(setup.server.sent("mmproj.gguf"), 0);
    setup.server.publish("o/m", &[("m.gguf", GLIMMER), ("mmproj.gguf", QWEN)]);
    let found = setup.hub.find_tower(&setup.whole("o/m").unwrap());
    assert_refused(found, &["o/m/mmproj.gguf", "no vision tower"]);
}

#[test]
fn each_architecture_gets_its_own_kind_of_tower() {
    const QWENS: &str = "qwen35vision/mmproj.gguf";
    let setup = Setup::new();
    let towers = [("mmproj-F16.gguf", TOWER), ("mmproj-BF16.gguf", QWENS)];
    for (id, model, tower) in [("o/qwen", QWEN, QWENS), ("o/glimmer", GLIMMER, TOWER)] {
        setup.server.publish(id, &[&[("m-Q8_0.gguf", model)], &towers[..]].concat());
        assert_holds(&apart(setup.hub.find_tower(&setup.whole(id).unwrap()).unwrap()), tower);
    }
}

#[test]
fn a_cached_model_waits_for_a_silent_hub_only_once() {
    let setup = Setup::new();
    let sides = [("dflash-m-Q8_0.gguf", DFLASH), ("mtp-m-Q8_0.gguf", MTP)];
    setup.server.publish("o/Qwen3.8-27B", &[&[("m-Q8_0.gguf", QWEN)], &sides[..]].concat());
    let model = setup.whole("o/Qwen3.8-27B").unwrap();
    // It queues connections, and never answers.
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let hub = setup.hub.clone().endpoint(format!("http://{}", silent.local_addr().unwrap()));
    silent.set_nonblocking(true).unwrap();
    let start = |is_remembered: bool| {
        let found = hub.clone().timeout(Duration::from_secs(1)).find_drafter(&model);
        assert!(matches!(found, Some(Companion::BuiltIn)));
        let events = setup.events();
        assert!(events.contains("no answer within") && !events.contains("Retrying"), "{events}");
        assert_eq!(events.contains("not asked again"), is_remembered, "{events}");
        let connections = silent.incoming().map_while(Result::ok).count();
        assert!(connections <= usize::from(!is_remembered), "{connections} connections");
    };
    start(false);
    start(true);
    let mut commits = fs::read_dir(setup.folder("o/Qwen3.8-27B").join("blockdraft/v1")).unwrap();
    let note = commits.next().unwrap().unwrap().path().join("silence");
    fs::File::options().write(true).open(note).unwrap().set_modified(UNIX_EPOCH).unwrap();
    start(false);

    let answering = setup.hub.clone().endpoint(setup.server.endpoint());
    assert_holds(&apart(answering.timeout(Duration::from_secs(600)).find_drafter(&model)), DFLASH);
}

#[test]
fn a_name_gives_the_files_that_are_wanted() {
    let setup = Setup::new();
    let sides = [("dflash-m.gguf", OTHERS_DFLASH), ("mmproj-m.gguf", TOWER)];
    setup.server.publish("o/m", &[&[("m.gguf", GLIMMER)], &sides[..]].concat());
    let named = Wanted::default().draft("bundled+lookup".parse().unwrap());
    let files = setup.hub.files("o/m", &named).unwrap();
    assert_eq!(files.drafters.names(), ["bundled", "lookup"]);
    assert!(!files.drafters.is_optional && !files.has_tower());
    assert_eq!(sides.map(|(name, _)| setup.server.sent(name)), [0, 0]);

    let files = setup.hub.files("o/m", &Wanted::default().vision(Vision::IfAny)).unwrap();
    assert!(files.drafters.is_optional && files.drafters.lookup && files.is_tower_optional);
    assert_holds(&files.drafters.neural.unwrap().checkpoint.unwrap(), OTHERS_DFLASH);
    assert_holds(&apart(files.tower), TOWER);
}
