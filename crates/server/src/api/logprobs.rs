//! Tokens with their logprobs, as OpenAI writes them.

use blockdraft_runtime::{Logprobs, Tokenizer};
use serde_json::{Value, json};

/// One entry of a chat's or a response's list.
pub(super) fn entry(tokenizer: &Tokenizer, (token, logprobs): &(u32, Logprobs)) -> Value {
    let describe = |&(token, logprob): &(u32, f32)| {
        let bytes = tokenizer.token_bytes(token);
        json!({ "id": token, "token": String::from_utf8_lossy(&bytes), "logprob": logprob, "bytes": bytes })
    };
    let mut entry = describe(&(*token, logprobs.chosen));
    entry["top_logprobs"] = logprobs.top.iter().map(describe).collect();
    entry
}

/// The older API's name for a token. It keys a map, so no two may be alike.
pub(super) fn name(tokenizer: &Tokenizer, token: u32) -> String {
    match String::from_utf8(tokenizer.token_bytes(token)) {
        Ok(text) if text.is_empty() => format!("token_id:{token}"),
        Ok(text) => text,
        Err(error) => error
            .as_bytes()
            .iter()
            .fold("bytes:".to_owned(), |name, byte| format!("{name}\\x{byte:02x}")),
    }
}
