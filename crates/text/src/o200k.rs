//! GGUF vocabularies that split text by the o200k pattern, as Muse Glimmer's does. splintr has the
//! pattern but no GGUF name for it, so the vocabulary is restated as a `tokenizer.json`.

use serde_json::{Map, Value, json};
use splintr::{AnyTokenizer, GgufVocab, O200K_BASE_PATTERN};

use crate::tokenizer::{CONTROL, USER_DEFINED};

pub(crate) fn describes(vocab: &GgufVocab) -> bool {
    vocab.model == "gpt2" && matches!(vocab.pre.as_deref(), Some("llama4" | "gpt-4o"))
}

pub(crate) fn load(vocab: GgufVocab) -> Result<AnyTokenizer, String> {
    let merges = vocab.merges.ok_or("it lacks `tokenizer.ggml.merges`")?;
    let kinds = vocab.token_type.iter().flatten();
    let added = (vocab.tokens.iter().zip(kinds).enumerate())
        .filter(|(_, (_, kind))| [CONTROL, USER_DEFINED].contains(kind))
        .map(|(id, (text, &kind))| json!({"id": id, "content": text, "special": kind == CONTROL}));
    let added = Value::from_iter(added);
    let ids = Map::from_iter(vocab.tokens.into_iter().zip((0_u32..).map(Value::from)));
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "use_regex": false});
    let split =
        json!({"type": "Split", "pattern": {"Regex": O200K_BASE_PATTERN}, "behavior": "Isolated"});
    let file = json!({
        "added_tokens": added,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, bytes]},
        "decoder": bytes,
        "model": {"type": "BPE", "vocab": ids, "merges": merges},
    });
    let tokenizer =
        splintr::from_json_bytes(file.to_string().as_bytes()).map_err(|error| error.to_string())?;
    Ok(tokenizer.with_leading_bos(vocab.bos_token_id.filter(|_| vocab.add_bos_token == Some(true))))
}
