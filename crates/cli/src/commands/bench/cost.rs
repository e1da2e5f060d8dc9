//! `blockdraft bench cost`

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use blockdraft_hub::DraftChoice;
use blockdraft_runtime::{Pass, Request};
use serde_json::json;

use crate::input::read_text;
use crate::model_args::{ModelArgs, within};
use crate::output::print;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Rows per pass, separated by commas.
    #[arg(long, value_name = "N,..", value_delimiter = ',', default_value = "1,2,4,8,16", value_parser = within(1, Request::MAX_WIDTH as u64))]
    widths: Vec<usize>,
    /// Tokens of context before each pass.
    #[arg(long, value_name = "N", default_value_t = 256)]
    depth: usize,
    /// Also time prompts of these lengths.
    #[arg(long, value_name = "N,..", value_delimiter = ',', value_parser = within(1, u32::MAX.into()))]
    prefill: Vec<usize>,
    /// The text that the passes read, on which the cost of experts depends [default: unrelated tokens]
    #[arg(long, value_name = "FILE")]
    prompt_file: Option<PathBuf>,
    /// Report the median of this many runs of each pass.
    #[arg(long, value_name = "N", default_value_t = 15, value_parser = within(1, 1 << 20))]
    repeats: usize,
    /// Also report the time in each kind of operation.
    #[arg(long)]
    profile: bool,
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArgs,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let loaded = args.model.plain_by_default().load()?;
    let mut engine = loaded.engine;
    if let Some(path) = &args.prompt_file {
        let mut read = || anyhow::Ok(engine.time_on(&read_text(path)?)?);
        read().with_context(|| format!("cannot time passes over {}", path.display()))?;
    }
    let mut passes: Vec<_> =
        args.widths.iter().map(|&rows| ("verify", rows, Pass::Verify(rows))).collect();
    let drafted = args.widths.iter().filter(|&&rows| {
        rows > 1 && loaded.drafters.iter().any(|name| name != DraftChoice::LOOKUP)
    });
    passes.extend(drafted.map(|&rows| ("draft", rows, Pass::Draft(rows))));
    passes.extend(args.prefill.iter().map(|&rows| ("prefill", rows, Pass::Prefill(rows))));

    // Passes take turns, so that a slow spell of the machine falls on all. The first round warms up.
    let mut times = vec![Vec::new(); passes.len()];
    for _ in 0..=args.repeats {
        for (times, &(_, _, pass)) in times.iter_mut().zip(&passes) {
            times.push(engine.time(pass, args.depth)?);
        }
    }

    let (mut report, mut lines) = (json!({ "depth": args.depth }), Vec::new());
    for (times, (kind, rows, pass)) in times.iter_mut().zip(passes) {
        let time = median_ms(&mut times[1..]);
        report[format!("{kind}_ms")][rows.to_string()] = time.into();
        lines.push(format!("{kind:<7} {rows:>4} rows {time:>9.2} ms"));
        if args.profile {
            let runs = (0..args.repeats)
                .map(|_| Ok(engine.profile(pass, args.depth)?.rows()))
                .collect::<Result<Vec<_>>>()?;
            for &(operation, calls, _) in &runs[0] {
                let time = median_ms(&mut Vec::from_iter(
                    runs.iter().flatten().filter(|row| row.0 == operation).map(|row| row.2),
                ));
                report["profile_ms"][kind][rows.to_string()][operation] = time.into();
                lines.push(format!("    {operation:<14} {time:>8.3} ms in {calls} calls"));
            }
        }
    }
    if args.json { print(report) } else { print(lines.join("\n")) }
}

fn median_ms(times: &mut [Duration]) -> f64 {
    times.sort();
    1e3 * times[times.len() / 2].as_secs_f64()
}
