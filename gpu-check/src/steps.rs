//! The speed of whole passes through the engine, by the wall clock.

use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use blockdraft_runtime::{Checkpoint, Engine, Format, KvFormat, Pass, Shape};
use blockdraft_testkit::{Mix, RealModel, Sizes};

use crate::checks::request;
use crate::peer::{Offload, Passes, Peer};
use crate::{Args, Setting, median};

/// The sequences of a timed batch.
const BATCH: usize = 4;

/// An engine on a file of random weights.
struct Subject<'a> {
    engine: Engine,
    setting: &'a Setting,
    model: RealModel,
    sizes: Sizes,
    kv: KvFormat,
    weight_bytes: usize,
}

impl Subject<'_> {
    /// What a pass must read, after `depth` tokens.
    fn bytes(&self, depth: usize) -> usize {
        // A layer in four has full attention. The others have a window of 2,048, or no cache.
        let windows = if self.model == RealModel::Glimmer { 3 * depth.min(2048) } else { 0 };
        let [_, kv_heads, head_dim] = self.sizes.heads;
        let each = 2 * kv_heads * self.kv.head_bytes(head_dim);
        let in_layer = match self.model {
            // Its indexer reads 128 halves for every 4 positions, and chooses 2,048 of them.
            RealModel::Qwen4Mixture => depth * 64 + depth.min(2048) * each,
            _ => (depth + windows) * each,
        };
        self.weight_bytes + self.sizes.layers / 4 * in_layer
    }

    fn seconds(&mut self, pass: Pass, depth: usize) -> Result<f64> {
        self.setting.median(|| Ok(self.engine.time(pass, depth)?.as_secs_f64()))
    }

    fn generate(&mut self) -> Result<()> {
        let (prompt, setting) = (Vec::from_iter(0..100), self.setting);
        let [plain, speculative] = [1, 16].map(|width| {
            let mut request = request(prompt.clone(), 4 * setting.repeats, width, Shape::Tree);
            request.sampling.temperature = 5.0;
            self.engine.generate(&request)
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
        let rate = self.engine.generate(&alone)?.decode_rate();
        let share = setting.percent_of_bandwidth(self.weight_bytes, 1.0 / rate);
        println!(
            "Plain greedy decoding, keeping the drafter's context too: {rate:.1} tokens/s ({share:.0}% of bandwidth)."
        );
        Ok(())
    }

    /// Prints the passes after `depth` tokens, and returns the seconds of a chain of each width.
    fn print_passes(&mut self, depth: usize) -> Result<Vec<f64>> {
        let (setting, mut chains) = (self.setting, Vec::new());
        setting.print_header(&format!("After {depth} tokens, ms (against one row), by rows"));
        let one = self.seconds(Pass::Verify(1), depth)?;
        let cell = |seconds: f64| format!("{:.2} ({:.2}×)", 1e3 * seconds, seconds / one);
        setting.print_row("verify a chain", |rows| {
            chains.push(if rows == 1 { one } else { self.seconds(Pass::Verify(rows), depth)? });
            let share = setting.percent_of_bandwidth(self.bytes(depth), one);
            let alone = format!("{:.2} ({share:.0}% of bandwidth)", 1e3 * one);
            Ok(if rows == 1 { alone } else { cell(chains[chains.len() - 1]) })
        })?;
        let mut print_row = |name: &str, least: usize, pass: fn(usize) -> Pass| {
            setting.print_row(name, |rows| {
                if rows < least {
                    Ok("-".to_owned())
                } else {
                    self.seconds(pass(rows), depth).map(cell)
                }
            })
        };
        print_row("verify a tree", 3, Pass::Tree)?;
        print_row(&format!("verify {BATCH} chains, each"), 1, |rows| Pass::Batch {
            sequences: BATCH,
            rows,
        })?;
        print_row("draft", 2, Pass::Draft)?;
        Ok(chains)
    }

    fn print_profile(&mut self, depth: usize) -> Result<()> {
        println!("\nEach kernel, in ms, timed without overlap:");
        for pass in
            [Pass::Verify(1), Pass::Tree(16), Pass::Draft(8), Pass::Prefill(self.sizes.hidden / 10)]
        {
            let rows = self.engine.profile(pass, depth)?.rows();
            let parts = rows.iter().map(|(name, calls, time)| {
                format!("{name} {:.3} ({calls})", 1e3 * time.as_secs_f64())
            });
            let launches: u64 = rows.iter().map(|row| row.1 as u64).sum();
            println!("- {pass:?}, {launches} launches: {}", Vec::from_iter(parts).join(", "));
        }
        Ok(())
    }

    /// Each prompt follows the last, since a recurrent model cannot go back.
    fn prompt_seconds(&mut self, Passes { depth, rows, count, .. }: Passes) -> Result<f64> {
        let times = (0..count).map(|i| self.engine.time(Pass::Prefill(rows), depth + i * rows));
        Ok(median(times.map(|time| Ok(time?.as_secs_f64())).collect::<Result<_>>()?))
    }
}

pub(crate) fn time(
    args: &Args,
    setting: &Setting,
    (model, mix, weight_bytes): (RealModel, Mix, usize),
    peer: Option<&Peer>,
    path: &Path,
) -> Result<()> {
    let (sizes, paths) = (setting.sizes(model), [path, &path.with_file_name("drafter.gguf")]);
    model.drafter(sizes, Format::Q4_K.into()).write(paths[1])?;
    let (target, drafter, started) =
        (Checkpoint::open(paths[0])?, Checkpoint::open(paths[1])?, Instant::now());
    let builder = Engine::builder(&target).drafter(&drafter).device(setting.device).kv(args.kv);
    let engine = builder.parallel(BATCH).build()?;
    println!(
        "\n{}: a pass reads {:.2} GB of {mix} weights, loaded in {:.1?}.",
        model.name(),
        weight_bytes as f64 / 1e9,
        started.elapsed()
    );
    let mut subject = Subject { engine, setting, model, sizes, kv: args.kv, weight_bytes };
    subject.generate()?;

    let mut ours = Vec::new();
    for &depth in &args.depths {
        let count = setting.warm_up() + setting.repeats;
        let chains =
            setting.widths.iter().map(|&rows| Passes { depth, rows, is_prompt: false, count });
        ours.extend(chains.zip(subject.print_passes(depth)?));
        subject.print_profile(depth)?;
        let (rows, count) = (setting.prompt_rows, setting.repeats.min(3));
        // The profile has read some of a prompt.
        let prompts = Passes { depth: depth + sizes.hidden / 10, rows, is_prompt: true, count };
        let seconds = subject.prompt_seconds(prompts)?;
        println!("\nPrefill of {rows} tokens: {:.0} tokens/s.", rows as f64 / seconds);
        ours.push((prompts, seconds));
    }
    // The card may not hold the model twice.
    drop(subject);
    peer.map_or(Ok(()), |peer| {
        print_comparison(
            setting,
            &ours,
            peer.time(
                paths[0],
                (args.kv, 0, Offload::default()),
                &Vec::from_iter(ours.iter().map(|own| own.0)),
            )?,
        )
    })
}

fn print_comparison(
    setting: &Setting,
    ours: &[(Passes, f64)],
    theirs: Vec<Vec<f64>>,
) -> Result<()> {
    println!(
        "\n| Context | Pass | llama.cpp, ms | blockdraft, ms | Ratio |\n|---|---|---|---|---|"
    );
    for (&(Passes { depth, rows, is_prompt, .. }, ours), mut theirs) in ours.iter().zip(theirs) {
        let theirs = median(theirs.split_off(if is_prompt { 0 } else { setting.warm_up() }));
        let kind = if is_prompt { "prefill" } else { "verify" };
        println!(
            "| {depth} | {kind} {rows} | {:.2} | {:.2} | {:.2} |",
            1e3 * theirs,
            1e3 * ours,
            theirs / ours
        );
    }
    Ok(())
}
