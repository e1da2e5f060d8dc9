//! `blockdraft fit`

use anyhow::{Context, Result, ensure};
use serde_json::{Map, json};

use crate::model_args::ModelArgs;
use crate::output::{print, size};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The memory to fit in, such as 24GiB or 24GB [default: what the device has free]
    #[arg(long, value_name = "SIZE", value_parser = bytes)]
    memory: Option<usize>,
    /// Count the vision tower and the largest image, as --mmproj also does.
    #[arg(long)]
    vision: bool,
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArgs,
}

fn bytes(text: &str) -> Result<usize> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let (unit, number) = (unit.to_ascii_lowercase(), number.trim().parse::<f64>().ok());
    let power = ["", "k", "m", "g", "t"]
        .iter()
        .position(|&prefix| prefix == unit.trim_end_matches('b').trim_end_matches('i'));
    let (number, power) =
        number.zip(power).context("it must be a number with a unit, such as 24GiB or 900MB")?;
    ensure!(number > 0.0, "it must be above 0");
    let is_decimal = unit.ends_with('b') && !unit.contains('i');
    Ok((number * f64::powi(if is_decimal { 1000.0 } else { 1024.0 }, power as i32)) as usize)
}

pub(crate) fn run(args: Args) -> Result<()> {
    let has_vision = args.vision || args.model.names_mmproj();
    let model = args.model.with_vision(has_vision);
    let files = model.open()?;
    let builder = model.builder(&files);
    let (device, free) = builder.available_memory()?;
    let budget =
        args.memory.or(free).context("there is no card to ask for its memory; give --memory")?;
    let (context, builder) = (builder.wanted_context()?, builder.device(device));
    let plan = builder.plan(budget)?;
    let (parts, total, max_context) =
        (plan.parts(context), plan.total_bytes(context), plan.max_context(budget));
    let drafter_tokens = match files.drafter_name() {
        Some(_) => {
            builder.without_drafter().plan(budget)?.max_context(budget).saturating_sub(max_context)
        }
        None => 0,
    };
    if args.json {
        return print(json!({
            "fits": total <= budget, "total_bytes": total, "max_context": max_context,
            "parts": Map::from_iter(parts.into_iter().map(|(name, bytes)| (name.to_owned(), bytes.into()))),
            "memory_bytes": budget, "context": context, "device": device.name(),
            "drafters": files.drafter_names(), "drafter_cost_tokens": drafter_tokens,
        }));
    }
    for (name, bytes) in parts.into_iter().filter(|&(_, bytes)| bytes > 0).chain([("total", total)])
    {
        print(format_args!("{:<16}{:>12}", name.replace('_', " "), size(bytes).to_string()))?;
    }
    let verdict = if total <= budget { "fits" } else { "does not fit" };
    print(format_args!(
        "A context of {context} tokens {verdict} in {} on {device}.",
        size(budget)
    ))?;
    print(format_args!("The longest that fits is {max_context} tokens."))?;
    files.drafter_name().map_or(Ok(()), |name| {
        print(format_args!("The drafter, {name}, costs {drafter_tokens} tokens of that."))
    })
}

#[cfg(test)]
#[test]
fn sizes_take_binary_and_decimal_units() {
    let sizes = ["24GiB", "24 GB", "1.5g", "900mb", "4096"].map(|text| bytes(text).unwrap());
    assert_eq!(sizes, [24 << 30, 24_000_000_000, 3 << 29, 900_000_000, 4096]);
    assert!(
        ["", "GiB", "0GB", "-1GB", "24 parsecs", "NaN"].iter().all(|text| bytes(text).is_err())
    );
}
