//! A drafter may carry its tokens, as every GGUF does, which tells apart targets of equal sizes.

use std::collections::BTreeMap;

use blockdraft_formats::Checkpoint;
use serde_json::Value;

use crate::DraftError;
use crate::error::Result;

const KEY: &str = "tokenizer.ggml.tokens";

/// Empty if the checkpoint lists none.
fn tokens_of(checkpoint: &Checkpoint) -> Result<BTreeMap<usize, String>> {
    // A damaged tokenizer is for the tokenizer's loader to report.
    let json: Option<Value> = checkpoint
        .text_file("tokenizer.json")?
        .and_then(|(_, text)| serde_json::from_str(&text).ok());
    Ok(match json.as_ref().and_then(|json| json["model"]["vocab"].as_object()) {
        Some(vocab) => vocab
            .iter()
            .filter_map(|(text, id)| Some((id.as_u64()? as usize, text.clone())))
            .collect(),
        None => checkpoint
            .config()?
            .get::<Vec<&str>>(KEY)?
            .into_iter()
            .flatten()
            .map(str::to_owned)
            .enumerate()
            .collect(),
    })
}

pub(crate) fn check(drafter: &Checkpoint, target: &Checkpoint) -> Result<()> {
    let own = tokens_of(drafter)?;
    if own.is_empty() {
        return Ok(());
    }
    let theirs = tokens_of(target)?;
    let differing: Vec<_> =
        theirs.iter().filter(|&(id, text)| own.get(id).is_some_and(|own| own != text)).collect();
    match differing.first() {
        // Fine-tunes rename a few reserved tokens, and keep their base's drafter.
        Some(&(id, text)) if differing.len() * 100 > theirs.len() => Err(DraftError::Misfit {
            drafter: drafter.name().to_owned(),
            target: target.name().to_owned(),
            field: if drafter.is_gguf() { KEY } else { "tokenizer.json" }.into(),
            found: format!("another vocabulary, with {:?} as token {id}", own[id]).into(),
            target_has: format!("has {text:?} there"),
        }),
        _ => Ok(()),
    }
}
