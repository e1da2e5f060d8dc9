//! `/v1/models`, with the fields of both OpenAI and Anthropic.

use axum::Json;
use serde_json::{Value, json};

use crate::routes::Shared;

/// Whatever name was asked for.
pub(crate) async fn one(state: Shared) -> Json<Value> {
    let (name, context) = (&state.settings.name, state.intake.context());
    Json(json!({
        "id": name, "object": "model", "created": 0, "owned_by": "blockdraft",
        "type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z",
        // Clients look for the context under each of these.
        "context_length": context, "max_model_len": context, "max_input_tokens": context,
        "drafters": state.settings.drafters, "takes_images": state.intake.takes_images(),
    }))
}

pub(crate) async fn list(state: Shared) -> Json<Value> {
    let Json(model) = one(state).await;
    Json(
        json!({ "object": "list", "has_more": false, "first_id": model["id"], "last_id": model["id"], "data": [model] }),
    )
}
