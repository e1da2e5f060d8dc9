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

#[cfg(not(feature = "cuda-emulated"))]
#[test]
fn the_emulator_names_its_feature() {
    blockdraft(GENERATE).with("--device", "cuda-emulated").fails(1, &["feature `cuda-emulated`"]);
}

#[cfg(feature = "cuda-emulated")]
mod emulated {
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
    fn a_tight_card_shortens_the_default_context_and_refuses_a_longer_one() {
        let planned = blockdraft(
            "fit --model llama --quant none --kv f32 --device cuda --memory 1GB --context 2000",
        )
        .json();
        let memory = (planned["total_bytes"].as_u64().unwrap() - (512 << 20)).to_string();
        let (_, stderr) = emulated(GENERATE).env("BLOCKDRAFT_EMULATED_MEMORY", &memory).succeeds();
        assert!(stderr.contains("which is what fits"), "{stderr}");
        let parts = ["context of 4096 tokens", "would fit with a context of", "a q8_0 cache"];
        emulated(GENERATE)
            .with("--context", "4096")
            .env("BLOCKDRAFT_EMULATED_MEMORY", &memory)
            .fails(1, &parts);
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
    assert!(
        tight["fits"] == false && (4400..5600).contains(&tight["max_context"].as_u64().unwrap()),
        "{tight}"
    );
    let sighted = blockdraft("fit --model glimmer --vision --device cuda --memory 1GiB").json();
    assert!(sighted["parts"]["vision"].as_u64() > Some(0), "{sighted}");
    blockdraft("fit --model qwen35 --device cuda").fails(1, &["--memory"]);
}
