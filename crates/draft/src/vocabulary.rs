//! A GGUF drafter carries a copy of its target's tokens, which tells apart targets of equal sizes.

use blockdraft_formats::Checkpoint;
use serde_json::Value;

use crate::DraftError;
use crate::error::Result;

const KEY: &str = "tokenizer.ggml.tokens";

pub(crate) fn check(drafter: &Checkpoint, target: &Checkpoint) -> Result<()> {
    let Some(own) = drafter.config()?.get::<Vec<&str>>(KEY)? else { return Ok(()) };
    // A damaged tokenizer is for the tokenizer's loader to report.
    let json: Option<Value> =
        target.text_file("tokenizer.json")?.and_then(|(_, text)| serde_json::from_str(&text).ok());
    let theirs: Vec<(usize, &str)> = match json
        .as_ref()
        .and_then(|json| json["model"]["vocab"].as_object())
    {
        Some(vocab) => vocab
            .iter()
            .filter_map(|(text, id)| Some((id.as_u64()? as usize, text.as_str())))
            .collect(),
        None => target.config()?.get::<Vec<&str>>(KEY)?.into_iter().flatten().enumerate().collect(),
    };
    let differing: Vec<_> =
        theirs.iter().filter(|&&(id, text)| own.get(id).is_some_and(|&own| own != text)).collect();
    match differing.iter().min() {
        // Fine-tunes rename a few reserved tokens, and keep their base's drafter.
        Some(&&(id, text)) if differing.len() * 100 > theirs.len() => Err(DraftError::Misfit {
            drafter: drafter.name().to_owned(),
            target: target.name().to_owned(),
            field: KEY.to_owned(),
            found: format!("another vocabulary, with {:?} as token {id}", own[id]),
            target_has: format!("has {text:?} there"),
        }),
        _ => Ok(()),
    }
}
