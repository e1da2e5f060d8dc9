//! The speed of whole passes through the engine, by the wall clock.

use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use blockdraft_runtime::{Checkpoint, Engine, Pass, Shape};
use blockdraft_testkit::RealModel;

use crate::checks::request;
use crate::{Args, Setting};

pub(crate) fn time(args: &Args, setting: &Setting, model: RealModel, folder: &Path) -> Result<()> {
    let (sizes, paths) =
        (setting.sizes(model), ["target.gguf", "drafter.gguf"].map(|name| folder.join(name)));
    let target = model.target(sizes, args.format);
    let weight_bytes = target.pass_bytes();
    target.write(&paths[0])?;
    model.drafter(sizes, args.format).write(&paths[1])?;
    let (target, drafter, started) =
        (Checkpoint::open(&paths[0])?, Checkpoint::open(&paths[1])?, Instant::now());
    let mut engine =
        Engine::builder(&target).drafter(&drafter).device(setting.device).kv(args.kv).build()?;
    println!(
        "\n{}: a pass reads {:.2} GB of {} weights, loaded in {:.1?}.",
        model.name(),
        weight_bytes as f64 / 1e9,
        args.format,
        started.elapsed()
    );

    let prompt = Vec::from_iter(0..100);
    let [plain, speculative] = [1, 16].map(|width| {
        let mut request = request(prompt.clone(), 4 * setting.repeats, width, Shape::Tree);
        request.sampling.temperature = 5.0;
        engine.generate(&request)
    });
    let (plain, speculative) = (plain?, speculative?);
    ensure!(plain.tokens == speculative.tokens, "speculation changed the tokens at full size");
    println!(
        "Trees of 16 rows gave the {} tokens of plain decoding, at τ {:.2}.",
        plain.tokens.len(),
        speculative.tau()
    );

    let mut alone = request(prompt, 8 * setting.repeats, 1, Shape::Chain);
    alone.trace = false;
    let rate = engine.generate(&alone)?.decode_rate();
    let share = setting.percent_of_bandwidth(weight_bytes, 1.0 / rate);
    println!(
        "Plain greedy decoding, keeping the drafter's context too: {rate:.1} tokens/s ({share:.0}% of bandwidth)."
    );

    // A layer in four has full attention. The others have a window of 2,048, or no cache.
    let positions = |depth: usize| {
        sizes.layers / 4
            * (depth + if model == RealModel::Glimmer { 3 * depth.min(2048) } else { 0 })
    };
    let kv_bytes = 2 * sizes.heads[1] * args.kv.head_bytes(sizes.heads[2]);
    let mut seconds = |pass, depth| setting.median(|| Ok(engine.time(pass, depth)?.as_secs_f64()));
    setting.print_header("ms (share of bandwidth; against one row), by rows");
    for &depth in &args.depths {
        let one = seconds(Pass::Verify(1), depth)?;
        setting.print_row(&format!("verify after {depth} tokens"), |rows| {
            let time = seconds(Pass::Verify(rows), depth)?;
            let share =
                setting.percent_of_bandwidth(weight_bytes + positions(depth) * kv_bytes, time);
            Ok(format!("{:.2} ({share:.0}%; {:.2}×)", 1e3 * time, time / one))
        })?;
        setting.print_row(&format!("draft after {depth} tokens"), |rows| {
            Ok(if rows == 1 {
                "-".to_owned()
            } else {
                format!("{:.2}", 1e3 * seconds(Pass::Draft(rows), depth)?)
            })
        })?;
    }
    let (depth, prompt) = (args.depths.first().copied().unwrap_or(0), sizes.hidden / 10);
    println!(
        "\nPrefill of {prompt} tokens after {depth}: {:.0} tokens/s.",
        prompt as f64 / seconds(Pass::Prefill(prompt), depth)?
    );

    println!("\nEach kernel in a pass after {depth} tokens, in ms, timed without overlap:");
    for pass in [Pass::Verify(1), Pass::Verify(16), Pass::Draft(8), Pass::Prefill(prompt)] {
        let rows = engine.profile(pass, depth)?.rows();
        let parts = rows
            .iter()
            .map(|(name, calls, time)| format!("{name} {:.3} ({calls})", 1e3 * time.as_secs_f64()));
        println!("- {pass:?}: {}", Vec::from_iter(parts).join(", "));
    }
    Ok(())
}
