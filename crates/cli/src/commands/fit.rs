//! `blockdraft fit`

use anyhow::{Context, Result};
use blockdraft_hub::{DraftChoice, Extent};
use blockdraft_runtime::Share;
use serde_json::{Map, Value, json};

use crate::capacity_args::CapacityArgs;
use crate::devices::placement_json;
use crate::drafters::names_after;
use crate::model_args::ModelArgs;
use crate::output::{print, size};
use crate::vision;

/// In GB/s: what a card of 12 GB such as an RTX 3060 reads, and a desktop with two channels of DDR4.
const CARD_BANDWIDTH: f64 = 360.0;
const HOST_BANDWIDTH: f64 = 50.0;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Count the vision tower and the largest image, as --mmproj also does.
    #[arg(long)]
    vision: bool,
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    capacity: CapacityArgs,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let has_vision = args.vision || args.model.names_mmproj();
    let model = args.model.with_vision(vision::needed_if(has_vision)).with_capacity(args.capacity);
    let files = model.open_to(Extent::Vectors)?;
    let arranged = model.builder(&files).arrange(model.memory())?;
    let arranged = arranged.context("there is no card to ask for its memory; give --memory")?;
    let (builder, savings, shares) = (arranged.builder, &arranged.savings, &arranged.shares[..]);
    let (context, device) = (builder.wanted_context()?, arranged.device());
    let drafters = names_after(&files.drafters, savings);
    let drafter = drafters.iter().find(|&name| name != DraftChoice::LOOKUP);
    let (tokens, max_context) =
        (args.capacity.cache_tokens.unwrap_or(context), arranged.max_context());
    let (budget, is_spread) = (shares[0].budget, shares.len() > 1);
    let fits = shares.iter().all(|share| share.plan.total_bytes(tokens) <= share.budget);
    let unspread = if is_spread { builder.plan(budget)?.max_context(budget) } else { max_context };
    let drafter_tokens = match drafter {
        Some(_) => {
            builder.without_drafter().plan(budget)?.max_context(budget).saturating_sub(unspread)
        }
        None => 0,
    };
    if args.json {
        let each = shares.iter().map(|share| {
            json!({
                "name": share.name(), "layers": share.layers, "lent_layers": share.lent_layers,
                "experts_in_memory": share.experts_in_memory,
                "parts": parts_json(share, tokens), "total_bytes": share.plan.total_bytes(tokens),
                "memory_bytes": share.budget, "bytes_per_token": share.plan.bytes_per_token(),
            })
        });
        return print(json!({
            "fits": fits, "total_bytes": shares[0].plan.total_bytes(tokens), "max_context": max_context,
            "parts": parts_json(&shares[0], tokens),
            "memory_bytes": budget, "context": context, "device": device.name(),
            "drafters": drafters, "drafter_cost_tokens": drafter_tokens,
            "savings": Vec::from_iter(savings.iter().map(ToString::to_string)),
            "placement": placement_json(shares), "devices": Vec::from_iter(each),
            "max_context_on_one_device": unspread,
        }));
    }
    for share in shares {
        if is_spread || share.experts_in_memory.is_some() {
            print(format_args!("{share}, in {}:", size(share.budget)))?;
        }
        let parts = share.plan.parts(tokens).into_iter().filter(|&(_, bytes)| bytes > 0);
        for (name, bytes) in parts.chain([("total", share.plan.total_bytes(tokens))]) {
            print(format_args!("{:<16}{:>12}", name.replace('_', " "), size(bytes).to_string()))?;
        }
    }
    let verdict = if fits { "fits" } else { "does not fit" };
    let what = if args.capacity.cache_tokens.is_some() { "cache" } else { "context" };
    if is_spread {
        print(format_args!("A {what} of {tokens} tokens {verdict} on these."))?;
        print(format_args!(
            "The longest that fits is {max_context} tokens, or {unspread} on {} alone.",
            shares[0].name()
        ))?;
        print(format_args!(
            "If a card reads {CARD_BANDWIDTH} GB/s and the host {HOST_BANDWIDTH}, plain decoding gives at most {:.1} tokens/s.",
            most_tokens_per_second(shares)
        ))?;
    } else {
        print(format_args!(
            "A {what} of {tokens} tokens {verdict} in {} on {device}.",
            size(budget)
        ))?;
        print(format_args!("The longest that fits is {max_context} tokens."))?;
    }
    savings.iter().try_for_each(|saving| print(format_args!("Note: {saving}.")))?;
    drafter.filter(|_| !is_spread).map_or(Ok(()), |name| {
        print(format_args!("The drafter, {name}, costs {drafter_tokens} tokens of that."))
    })
}

fn parts_json(share: &Share, tokens: usize) -> Value {
    let parts = share.plan.parts(tokens).into_iter();
    Map::from_iter(parts.map(|(name, bytes)| (name.to_owned(), bytes.into()))).into()
}

/// The devices take turns, each reading its weights.
fn most_tokens_per_second(shares: &[Share]) -> f64 {
    let bandwidth = |share: &Share| 1e9 * share.card.map_or(HOST_BANDWIDTH, |_| CARD_BANDWIDTH);
    1.0 / shares.iter().map(|own| own.plan.bytes_per_token() as f64 / bandwidth(own)).sum::<f64>()
}
