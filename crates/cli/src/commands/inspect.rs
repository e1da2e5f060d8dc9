//! `blockdraft inspect`

use std::collections::BTreeMap;

use anyhow::Result;
use blockdraft_hub::{Extent, bundled};
use blockdraft_runtime::{ModelConfig, fingerprint};
use serde_json::{Map, Value, json};

use crate::hub::hub;
use crate::output::{print, size};

/// Longer values, such as vocabularies and templates, are summarised.
const LONGEST_SHOWN: usize = 100;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A GGUF file, a checkpoint folder, a hub id, or `bundled` for the built-in drafter.
    model: String,
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let checkpoint = hub().checkpoint(&args.model, Extent::Vectors)?;
    let config = checkpoint.config().ok();
    let settings: Map<_, _> = config
        .iter()
        .flat_map(|config| config.entries())
        .map(|(key, value)| (key.to_owned(), shorten(value)))
        .collect();
    let architecture = ["general.architecture", "speculators_model_type", "model_type"]
        .iter()
        .find_map(|&key| settings.get(key)?.as_str());
    let format = if checkpoint.is_gguf() { "gguf" } else { "safetensors" };
    let fingerprint = fingerprint(&checkpoint).ok().map(|hash| format!("{hash:016x}"));
    let card = (args.model == bundled::NAME).then_some(bundled::MODEL_CARD);
    let (mut types, mut parameters) = (BTreeMap::<&str, usize>::new(), 0);
    for tensor in checkpoint.tensors() {
        *types.entry(tensor.type_name()).or_default() += tensor.byte_len();
        parameters += tensor.shape().iter().product::<usize>();
    }
    let bytes: usize = types.values().sum();
    let experts = ModelConfig::read(&checkpoint).ok().and_then(|config| {
        let own = config.spec.layers.iter().find_map(|layer| layer.feed_forward.experts())?;
        Some((own.routing.experts, own.routing.chosen, config.expert_weights()))
    });

    if args.json {
        let tensors = checkpoint.tensors().map(
            |tensor| json!({ "name": tensor.name(), "type": tensor.type_name(), "shape": tensor.shape(), "bytes": tensor.byte_len() }),
        );
        return print(json!({
            "architecture": architecture, "format": format, "parameters": parameters, "bytes": bytes, "types": types,
            "experts": experts.map(|(count, chosen, [all, active])| json!({ "count": count, "chosen": chosen, "parameters": all, "active_parameters": active })),
            "fingerprint": fingerprint, "model_card": card, "settings": settings, "tensors": Vec::from_iter(tensors),
        }));
    }
    card.map(print).transpose()?;
    print(format_args!("architecture: {}\nformat: {format}", architecture.unwrap_or("unknown")))?;
    print(format_args!(
        "parameters: {parameters}, in {} tensors and {}",
        checkpoint.tensors().len(),
        size(bytes)
    ))?;
    types.iter().try_for_each(|(name, &bytes)| print(format_args!("  {name}: {}", size(bytes))))?;
    if let Some((count, chosen, [all, active])) = experts {
        print(format_args!(
            "experts: {chosen} of {count} for each token, or {active} of their {all} parameters"
        ))?;
    }
    fingerprint.map(|hash| print(format_args!("fingerprint: {hash}"))).transpose()?;
    print("settings:")?;
    settings.iter().try_for_each(|(key, value)| print(format_args!("  {key}: {value}")))?;
    print("tensors:")?;
    checkpoint.tensors().try_for_each(|tensor| {
        let shape = format!("{:?}", tensor.shape());
        print(format_args!(
            "  {:<52} {:<7} {shape:<16} {}",
            tensor.name(),
            tensor.type_name(),
            size(tensor.byte_len())
        ))
    })
}

fn shorten(value: &Value) -> Value {
    match value {
        Value::Array(items) if items.len() > LONGEST_SHOWN => {
            format!("({} entries)", items.len()).into()
        }
        Value::String(text) if text.len() > LONGEST_SHOWN => {
            format!("({} bytes of text)", text.len()).into()
        }
        _ => value.clone(),
    }
}
