//! The speed of a model that shares a capped card with the host, beside llama.cpp's best settings.

use std::path::Path;

use anyhow::{Result, ensure};
use blockdraft_backend::Backend;
use blockdraft_runtime::{Checkpoint, Engine, Pass, Shape};
use blockdraft_testkit::RealModel;

use crate::checks::request;
use crate::peer::{Offload, Passes, Peer};
use crate::{Args, Setting, median};

/// The tokens that both engines have room for.
const CONTEXT: usize = 32_768;

pub(crate) fn time(
    args: &Args,
    setting: &Setting,
    model: RealModel,
    peer: Option<&Peer>,
    path: &Path,
) -> Result<()> {
    let (target, context) = (Checkpoint::open(path)?, setting.shrunk.map_or(CONTEXT, |_| 128));
    let builder = Engine::builder(&target)
        .device(setting.device)
        .kv(args.kv)
        .lookup()
        .context(context)
        .checkpoints(0);
    let needed = builder.plan(0)?.total_bytes(context);
    let caps = match setting.shrunk {
        Some(_) => vec![needed - 1],
        None => args.caps.iter().map(|gib| gib << 30).filter(|&cap| cap < needed).collect(),
    };
    // Each pass reads new tokens, or a cache of experts would have all that it needs.
    let (count, prompt_rows) = (setting.warm_up() + setting.repeats, setting.prompt_rows);
    let mut end = 0;
    let groups = [(prompt_rows, count.min(2)), (1, count), (8, count)].map(|(rows, count)| {
        end += rows * count;
        Passes { depth: end - rows * count, rows, is_prompt: rows == prompt_rows, count }
    });

    for cap in caps {
        let mut engine = builder.memory(cap).build()?;
        let shares = Vec::from_iter(engine.placement().iter().map(ToString::to_string));
        println!("\n{} in {} MiB: {}.", model.name(), cap >> 20, shares.join(", "));
        let ours = groups.map(|group| time_ours(&mut engine, group));
        let [plain, speculative] = [1, 8].map(|width| {
            // Another text first, so that the prompt is read again, with other experts on the card.
            engine.generate(&request(vec![7], 1, 1, Shape::Chain))?;
            engine.generate(&request((0..40).collect(), 2 * setting.repeats, width, Shape::Tree))
        });
        ensure!(plain?.tokens == speculative?.tokens, "moving experts changed the tokens");
        drop(engine);

        println!(
            "\n| Setting | ms for a prompt of {prompt_rows} | for 1 row | for 8 rows |\n|---|---|---|---|"
        );
        let ours = ours.into_iter().map(|times| Ok(settled(times?))).collect::<Result<Vec<_>>>()?;
        println!(
            "| blockdraft | {:.2} | {:.2} | {:.2} |",
            1e3 * ours[0],
            1e3 * ours[1],
            1e3 * ours[2]
        );
        let Some(peer) = peer else { continue };
        // llama.cpp has no cap, so the rest of the card is taken while it runs.
        let mut ballast = setting.open_card()?;
        ballast.claim(
            ballast.memory()?.0.saturating_sub(cap) * usize::from(setting.shrunk.is_none()),
        )?;
        let layers = setting.sizes(model).layers;
        let by_layers = |left| Offload { card_layers: Some(layers + 1 - left), feed_forwards: 0 };
        let by_feed_forwards = |feed_forwards| Offload { card_layers: None, feed_forwards };
        for way in [&by_layers as &dyn Fn(usize) -> Offload, &by_feed_forwards] {
            let run =
                |left, groups: &[Passes]| peer.time(path, (args.kv, context, way(left)), groups);
            let probe = [Passes { count: 1, ..groups[0] }];
            let left =
                Vec::from_iter(0..=layers).partition_point(|&left| run(left, &probe).is_err());
            let Ok(theirs) = run(left, &groups) else {
                println!("| llama.cpp, {} | does not run | | |", way(left.min(layers)));
                continue;
            };
            let cells = theirs.into_iter().map(settled).zip(&ours);
            let cells = cells
                .map(|(theirs, ours)| format!(" {:.2} ({:.2}×) |", 1e3 * theirs, theirs / ours));
            println!("| llama.cpp, {} |{}", way(left), String::from_iter(cells));
        }
    }
    Ok(())
}

fn time_ours(
    engine: &mut Engine,
    Passes { depth, rows, is_prompt, count }: Passes,
) -> Result<Vec<f64>> {
    let pass = if is_prompt { Pass::Prefill(rows) } else { Pass::Verify(rows) };
    (0..count).map(|done| Ok(engine.time(pass, depth + done * rows)?.as_secs_f64())).collect()
}

/// The median of the later half, when graphs have been built.
fn settled(mut seconds: Vec<f64>) -> f64 {
    median(seconds.split_off(seconds.len() / 2))
}
