//! `/api/tags`, `/api/ps`, `/api/show` and `/api/version`

use axum::Json;
use axum::body::Body;
use axum::response::Response;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::error::Vendor;
use crate::respond::answer;
use crate::routes::Shared;
use crate::state::State;

/// The release of Ollama whose API this follows. Clients turn features on by it.
const API_VERSION: &str = "0.33.0";

fn architecture(state: &State) -> &str {
    let known = state.settings.origin.architecture.as_str();
    if known.is_empty() { "unknown" } else { known }
}

fn details(state: &State) -> Value {
    let (origin, family) = (&state.settings.origin, architecture(state));
    let size = match origin.parameters as f64 {
        count @ 1e9.. => format!("{:.1}B", count / 1e9),
        count => format!("{:.2}M", count / 1e6),
    };
    json!({
        "parent_model": "", "format": origin.format, "family": family, "families": [family],
        "parameter_size": size, "quantization_level": state.model.weight_format.to_uppercase(),
        "context_length": state.intake.context(), "embedding_length": state.intake.config().hidden,
    })
}

fn capabilities(state: &State) -> Vec<&'static str> {
    let all = [
        ("completion", true),
        ("tools", state.chat().is_ok()),
        ("insert", state.intake.tokenizer().infill_tokens().is_some()),
        ("vision", state.intake.takes_images()),
        ("thinking", state.model.reasons),
    ];
    all.into_iter().filter_map(|(name, has)| has.then_some(name)).collect()
}

fn listed(state: &State) -> Value {
    let (name, details) = (&state.settings.name, details(state));
    // Clients only tell models apart by it, and hashing the weights would take minutes.
    let digest = Sha256::digest(format!("{name} {details}"));
    json!({
        "name": name, "model": name, "modified_at": state.model.loaded.to_string(),
        "digest": String::from_iter(digest.iter().map(|byte| format!("{byte:02x}"))),
        "size": state.model.weight_bytes, "details": details, "capabilities": capabilities(state),
    })
}

pub(crate) async fn tags(state: Shared) -> Json<Value> {
    Json(json!({ "models": [listed(&state)] }))
}

pub(crate) async fn running(state: Shared) -> Json<Value> {
    let mut model = listed(&state);
    model["size_vram"] = state.model.card_bytes.into();
    model["context_length"] = state.intake.context().into();
    model["expires_at"] = "2999-01-01T00:00:00Z".into();
    Json(json!({ "models": [model] }))
}

/// Whatever name was asked for.
pub(crate) async fn show(state: Shared, body: Body) -> Response {
    answer(state, body, Vendor::Ollama, |state, _| {
        let (config, context) = (state.intake.config(), state.intake.context());
        let key = |name: &str| format!("{}.{name}", architecture(state));
        Ok(Json(json!({
            "modified_at": state.model.loaded.to_string(), "template": state.model.template,
            "parameters": format!("num_ctx {context}"),
            "details": details(state), "capabilities": capabilities(state),
            "model_info": {
                "general.architecture": architecture(state),
                "general.basename": state.settings.name,
                "general.parameter_count": state.settings.origin.parameters,
                // Clients size their prompts by it, so it is what is served and not what was trained.
                key("context_length"): context,
                key("block_count"): config.layers,
                key("embedding_length"): config.hidden,
                key("vocab_size"): config.vocab,
            },
        })))
    })
    .await
}

pub(crate) async fn version() -> Json<Value> {
    Json(json!({ "version": API_VERSION, "blockdraft": env!("CARGO_PKG_VERSION") }))
}
