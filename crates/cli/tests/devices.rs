//! Choosing a device, and what is said when one cannot be used.

mod common;

use common::{Expect, blockdraft};

const GENERATE: &str =
    "generate --model llama --prompt-ids 1,2,3 --max-tokens 8 --quant none --kv f32";

#[test]
fn without_a_card_auto_says_why_and_cuda_fails() {
    let (_, stderr) = blockdraft(GENERATE).succeeds();
    assert!(
        stderr.contains("on cpu (")
            && (stderr.contains("no NVIDIA driver") || stderr.contains("find a card")),
        "{stderr}"
    );
    blockdraft(GENERATE).with("--device", "cuda").fails(1, &["error: "]);
}

#[test]
fn memory_caps_the_host_only_if_the_cpu_is_named() {
    let capped = || blockdraft(&format!("{GENERATE} --memory 1MB"));
    capped().with("--device", "cpu").fails(1, &["MiB on cpu, which has"]);
    assert!(capped().json()["placement"]["cpu"].as_u64() > Some(0));
}

#[cfg(not(feature = "cuda-emulated"))]
#[test]
fn the_emulator_names_its_feature() {
    blockdraft(GENERATE).with("--device", "cuda-emulated").fails(1, &["feature `cuda-emulated`"]);
}

#[cfg(feature = "cuda-emulated")]
mod emulated {
    use blockdraft_testkit::fixture;
    use serde_json::json;

    use super::*;

    fn emulated(line: &str) -> std::process::Command {
        blockdraft(&format!("{line} --device cuda-emulated"))
    }

    #[test]
    fn the_card_gives_the_cpus_tokens() {
        let (card, cpu) = (
            emulated(GENERATE).with("--draft", "drafters/dflash2-speculators").json(),
            blockdraft(GENERATE).json(),
        );
        assert_eq!(card["token_ids"], cpu["token_ids"]);
        assert_eq!([&card["device"], &cpu["device"]], ["cuda-emulated", "cpu"]);
        assert!(card["kernel_launches"].as_u64() > Some(0) && cpu["kernel_launches"] == 0);
    }

    #[test]
    fn a_tight_card_shortens_the_default_context_and_leaves_the_host_a_layer_for_a_longer_one() {
        let with_room_for = |context: usize| {
            let flags = format!("--quant none --kv f32 --context {context}");
            let mut command = emulated(GENERATE);
            command
                .env("BLOCKDRAFT_EMULATED_MEMORY", needed(&flags, &fixture("llama")).to_string());
            command
        };
        let (_, stderr) = with_room_for(2000).succeeds();
        assert!(stderr.contains("which is what fits"), "{stderr}");
        // Only this far on does a model so small have more cache than attention has scratch.
        let (_, stderr) = with_room_for(80_000).with("--context", "100000").succeeds();
        assert!(
            stderr.contains("placement: cuda:0 has ") && stderr.contains("cpu has "),
            "{stderr}"
        );
        // A card keeps a cache of one layer even if it has none, for the sake of its page numbers.
        let parts = ["context of 1000000 tokens", "would fit with a context of"];
        with_room_for(2000).with("--context", "1000000").fails(1, &parts);
    }

    #[test]
    fn a_cap_and_a_second_card_change_the_placement_and_no_token() {
        let flags = "--quant none --kv f32 --context 200 --draft none";
        let whole = emulated(GENERATE).with("--context", "200").with("--draft", "none").json();
        let cap = (needed(flags, &fixture("llama")) + (512 << 20) - 1).to_string();
        for (device, names) in
            [("cuda-emulated", ["cuda:0", "cpu"]), ("cuda-emulated:1,0", ["cuda:1", "cuda:0"])]
        {
            let flags = format!("--device {device} --memory {cap}");
            let reply =
                blockdraft(&format!("{GENERATE} --context 200 --draft none {flags}")).json();
            assert_eq!(reply["token_ids"], whole["token_ids"]);
            let placement = reply["placement"].as_object().unwrap();
            assert_eq!(Vec::from_iter(placement.keys()), names);
            let all: u64 = placement.values().filter_map(|bytes| bytes.as_u64()).sum();
            let fit = format!(
                "fit --model llama --quant none --kv f32 --context 200 --draft none {flags}"
            );
            let fit = blockdraft(&fit).json();
            assert_eq!(fit["placement"], reply["placement"]);
            let [layers, lent] =
                ["layers", "lent_layers"].map(|key| fit["devices"][1][key].as_u64().unwrap());
            // Only a card pads a feed-forward to its steps, a lent one has three scales, and each stage has
            // RoPE's frequencies.
            let padding = if names[1] == "cpu" { 4096 * (layers + lent) } else { 0 };
            let more = 12 * lent + 64 * layers.min(1);
            assert_eq!(all + padding, whole["placement"]["cuda:0"].as_u64().unwrap() + more);
        }
        let mut small_second = blockdraft(&format!(
            "{GENERATE} --context 200 --draft none --memory {cap} --device cuda-emulated:0,1"
        ));
        let reply = small_second.env("BLOCKDRAFT_EMULATED_SECOND_MEMORY", "1000").json();
        assert_eq!(
            Vec::from_iter(reply["placement"].as_object().unwrap().keys()),
            ["cuda:0", "cpu"]
        );
        blockdraft(GENERATE)
            .with("--device", "cuda-emulated:0,2")
            .fails(1, &["number 2", "shows 2"]);
    }

    /// The free memory that an emulated card needs for a plan, less the driver's own.
    fn needed(flags: &str, model: &std::path::Path) -> u64 {
        let mut fit = blockdraft(&format!("fit --device cuda --memory 1GB {flags}"));
        fit.with("--model", model).json()["total_bytes"].as_u64().unwrap() - (512 << 20)
    }

    #[test]
    fn a_drafter_that_nobody_named_gives_way_to_the_model() {
        let (folder, flags) = (tempfile::tempdir().unwrap(), "--context 200");
        let [model, drafter] = ["m.gguf", "dflash-m.gguf"].map(|name| folder.path().join(name));
        std::fs::copy(fixture("qwen3/model.gguf"), &model).unwrap();
        std::fs::copy(fixture("drafters/dflash1/model.gguf"), &drafter).unwrap();
        let needed = |draft| needed(&format!("{flags} --draft {draft}"), &model);
        let generate = |memory: u64| {
            let mut command =
                emulated(&format!("generate --prompt-ids 1,2,3 --max-tokens 4 {flags}"));
            command.with("--model", &model).env("BLOCKDRAFT_EMULATED_MEMORY", memory.to_string());
            command
        };
        let plain = generate(needed("none")).with("--draft", "none").json();
        for (memory, drafters, saving) in [
            (needed("auto"), json!([drafter, "lookup"]), None),
            (needed("auto") - 1, json!([drafter, "lookup"]), Some("drafter is quantized to Q4_K")),
            (needed("lookup"), json!(["lookup"]), Some("drafter is left out")),
        ] {
            let (stdout, stderr) = generate(memory).arg("--json").succeeds();
            let reply: serde_json::Value = serde_json::from_str(&stdout).unwrap();
            assert_eq!(reply["speculation"]["drafters"], drafters, "{stderr}");
            assert_eq!(reply["token_ids"], plain["token_ids"]);
            assert!(
                saving.map_or(!stderr.contains("note:"), |note| stderr.contains(note)),
                "{stderr}"
            );
        }
        // One that was named stays, and layers give way.
        let reply = generate(needed("auto") - 1).with("--draft", &drafter).json();
        assert!(reply["placement"]["cpu"].as_u64() > Some(0), "{reply}");
        assert_eq!(reply["speculation"]["drafters"], json!([drafter]));
    }

    #[test]
    fn a_tower_that_nobody_named_gives_way_to_the_model() {
        let (model, flags) = (fixture("glimmer/model.gguf"), "--context 200 --parallel 1");
        let serve = || {
            let mut command = emulated(&format!("serve {flags}"));
            let memory = needed(flags, &model).to_string();
            command.with("--model", &model).env("BLOCKDRAFT_EMULATED_MEMORY", memory);
            command
        };
        let stderr = serve().listens();
        assert!(stderr.contains("the vision tower is left out"), "{stderr}");
        serve()
            .args(["--port", "0", "--mmproj", "glimmer/mmproj.gguf"])
            .fails(1, &["no vision tower"]);
    }

    #[test]
    fn a_profile_names_kernels() {
        let report =
            emulated("bench cost --model llama --widths 2 --depth 3 --repeats 1 --profile").json();
        assert!(report["profile_ms"]["verify"]["2"]["matmul_8"].as_f64() > Some(0.0), "{report}");
    }

    #[test]
    fn a_card_that_cannot_serve_is_refused_with_the_figures() {
        for (setting, value, parts) in [
            ("DRIVER", "11080", ["supports CUDA 11.8", "12.0 is needed"]),
            ("CAPABILITY", "75", ["capability 7.5", "8.0"]),
            ("MEMORY", "300000", ["MiB on cuda-emulated, which has", "smaller file"]),
        ] {
            emulated(GENERATE)
                .env(format!("BLOCKDRAFT_EMULATED_{setting}"), value)
                .fails(1, &parts);
        }
    }
}

#[test]
fn a_plan_puts_the_mtp_head_in_place_of_a_drafter_that_has_no_room() {
    let folder = blockdraft_testkit::copy_of("qwen35");
    let drafter = blockdraft_testkit::fixture("drafters/dflash2/model.gguf");
    std::fs::copy(drafter, folder.path().join("dflash.gguf")).unwrap();
    // At longer contexts the head's cache outgrows this drafter, which has a window.
    let fit = |flags: &str| {
        let mut command = blockdraft(&format!("fit --device cuda --context 4000 {flags}"));
        command.with("--model", folder.path()).json()
    };
    let with_head = fit("--memory 1GB --draft mtp+lookup");
    let tight = fit(&format!("--memory {}", with_head["total_bytes"]));
    assert_eq!((&tight["fits"], &tight["drafters"]), (&true.into(), &with_head["drafters"]));
    assert!(tight["savings"][0].as_str().unwrap().contains("MTP head takes the drafter's place"));
}

#[test]
fn fit_plans_for_a_card_that_is_not_there() {
    let fit = |flags: &str| blockdraft(&format!("fit --model qwen35 --device cuda {flags}")).json();
    let roomy = fit("--memory 1GiB --context 5000");
    let parts = roomy["parts"].as_object().unwrap();
    assert_eq!(
        parts.values().filter_map(|bytes| bytes.as_u64()).sum::<u64>(),
        roomy["total_bytes"]
    );
    assert!(
        ["weights", "drafter", "kv", "recurrent_state", "scratch"]
            .iter()
            .all(|&part| parts[part].as_u64() > Some(0))
    );
    assert!(roomy["fits"] == true && roomy["drafter_cost_tokens"].as_u64() > Some(0), "{roomy}");

    let tight = fit(&format!("--memory {} --context 9000", roomy["total_bytes"]));
    let alone = tight["max_context_on_one_device"].as_u64().unwrap();
    assert!((4400..5600).contains(&alone), "{tight}");
    assert!(tight["fits"] == true && tight["max_context"].as_u64() >= Some(9000), "{tight}");
    assert!(tight["total_bytes"].as_u64() <= roomy["total_bytes"].as_u64(), "{tight}");
    assert!(tight["placement"]["cpu"].as_u64() > Some(0), "{tight}");
    let hopeless = fit("--memory 600MiB --context 9000");
    assert!(hopeless["fits"] == false && hopeless["max_context"] == 0, "{hopeless}");
    let sighted = blockdraft("fit --model glimmer --vision --device cuda --memory 1GiB").json();
    assert!(sighted["parts"]["vision"].as_u64() > Some(0), "{sighted}");
    blockdraft("fit --model qwen35 --device cuda").fails(1, &["--memory"]);
}
