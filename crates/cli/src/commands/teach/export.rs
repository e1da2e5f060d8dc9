//! What the trainer needs of checkpoints and prompt files, so that only the engine parses them.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use blockdraft_hub::Extent;
use blockdraft_runtime::{Checkpoint, ModelConfig, Tokenizer, fingerprint};
use serde_json::{Map, Value, json};

use super::shard::{self, Array};
use crate::commands::bench::workloads;
use crate::hub::hub;
use crate::model_args::ModelArgs;
use crate::output::print;

const EMBEDDINGS: [&str; 3] =
    ["token_embd.weight", "model.embed_tokens.weight", "model.language_model.embed_tokens.weight"];
const HEADS: [&str; 2] = ["output.weight", "lm_head.weight"];

pub(super) fn describe(model: &ModelArgs) -> Result<()> {
    let files = model.open()?;
    // A plan reads no matrix, but refuses all that loading would.
    model.builder(&files).plan(1 << 30)?;
    let (target, config) = (&files.target, ModelConfig::read(&files.target)?);
    let (logit_scale, logit_cap) = config.logit_scaling().unwrap_or((1.0, None));
    let settings = target.config()?;
    let architecture =
        settings.get::<&str>("general.architecture")?.or(settings.get("model_type")?);
    // The drafter takes its mask and its own end from these, so guesses by a token's text are left out.
    let mut end_tokens = Tokenizer::load(target)?.end_tokens().to_vec();
    if target.is_gguf() {
        let named = |role| settings.get::<i64>(&format!("tokenizer.ggml.{role}_token_id"));
        let named = [named("eos")?, named("eot")?];
        end_tokens.retain(|&token| named.contains(&Some(token.into())));
    }
    let widths = config.spec.layers.iter().map(|layer| layer.feed_forward.active_width());
    print(json!({
        "fingerprint": format!("{:016x}", fingerprint(target)?),
        "bytes": target.tensors().map(|tensor| tensor.byte_len()).sum::<usize>(),
        "architecture": architecture,
        "layers": config.layers, "hidden": config.hidden, "vocab": config.vocab, "context": config.context,
        "mlp": widths.max(), "heads": config.layer.heads, "kv_heads": config.layer.kv_heads,
        "head_dim": config.layer.head_dim,
        "logit_scale": logit_scale, "logit_cap": logit_cap,
        "end_tokens": end_tokens,
    }))
}

pub(super) fn prompts(files: &[PathBuf]) -> Result<()> {
    let named = workloads::read(files)?.into_iter().map(|own| (own.name, own.prompts));
    print(json!(Vec::from_iter(named)))
}

pub(super) fn target(target: &Checkpoint, out: &Path) -> Result<()> {
    let find = |names: &[&'static str]| names.iter().copied().find(|name| target.has_tensor(name));
    let embedding = find(&EMBEDDINGS).context("the model has no embedding")?;
    let mut arrays = vec![decode(target, embedding, "embedding", false)?];
    arrays.extend(find(&HEADS).map(|head| decode(target, head, "head", false)).transpose()?);
    let vocabulary = match target.text_file("tokenizer.json")? {
        Some((_, text)) => text,
        None => settings(target, |key| key.starts_with("tokenizer.ggml."))?,
    };
    shard::save(out, "target", vocabulary, &arrays)
}

pub(super) fn drafter(name: &str, out: &Path) -> Result<()> {
    let drafter = hub().checkpoint(name, Extent::Whole)?;
    let unneeded = |name: &str| {
        ["d2t", "t2d", "embed_tokens.weight"]
            .iter()
            .chain(&EMBEDDINGS)
            .chain(&HEADS)
            .any(|own| *own == name)
    };
    let names = drafter.tensors().map(|tensor| tensor.name()).filter(|name| !unneeded(name));
    let arrays =
        names.map(|name| decode(&drafter, name, name, true)).collect::<Result<Vec<_>>>()?;
    let notes = settings(&drafter, |key| !key.starts_with("tokenizer.") || key.contains("mask"))?;
    shard::save(out, "drafter", notes, &arrays)
}

fn settings(checkpoint: &Checkpoint, is_wanted: impl Fn(&str) -> bool) -> Result<String> {
    let config = checkpoint.config()?;
    let wanted = config.entries().filter(|(key, _)| is_wanted(key));
    let object = Map::from_iter(wanted.map(|(key, value)| (key.to_owned(), value.clone())));
    Ok(Value::Object(object).to_string())
}

/// A row at a time, since a large table in single precision would take gigabytes.
fn decode(checkpoint: &Checkpoint, name: &str, new_name: &str, is_exact: bool) -> Result<Array> {
    let tensor = checkpoint.tensor(name)?;
    // An NVFP4 file keeps a factor beside each matrix.
    let scale = checkpoint.tensor(&format!("{}.scale", name.trim_end_matches(".weight"))).ok();
    let scale: f32 = scale.map(|own| own.to_floats()).transpose()?.iter().flatten().product();
    let (format, mut array) =
        (tensor.format()?, Array::of_floats(new_name, tensor.shape(), is_exact));
    let mut row = vec![0.0; tensor.shape().last().map_or(1, |&len| len.max(1))];
    let mut bytes = vec![0; format.bytes_for(row.len())];
    for start in (0..tensor.byte_len()).step_by(bytes.len()) {
        tensor.read_at(start, &mut bytes)?;
        format.decode(&bytes, &mut row);
        row.iter_mut().for_each(|value| *value *= scale);
        array.extend(&row);
    }
    Ok(array)
}
