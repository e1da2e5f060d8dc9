//! The routes.

use std::sync::Arc;
use std::time::Instant;

use axum::extract::{self, MatchedPath, Request};
use axum::http::{Method, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::json;

use crate::api::llama_cpp::{self, infill::Infill, tokens};
use crate::api::ollama::{self, chat::Chat, generate::Generate};
use crate::api::{chat::ChatCompletion, completions::Completion, messages, models, responses};
use crate::error::{ApiError, Vendor};
use crate::record::Recorder;
use crate::state::State;
use crate::{guard, page, respond};

pub(crate) type Shared = extract::State<Arc<State>>;

pub(crate) fn router(state: Arc<State>) -> Router {
    let mut router = Router::new()
        .route("/v1/chat/completions", post(respond::generate::<ChatCompletion>))
        .route("/v1/completions", post(respond::generate::<Completion>))
        .route("/v1/responses", post(respond::generate::<responses::Response>))
        .route("/v1/messages", post(respond::generate::<messages::Message>))
        .route("/v1/messages/count_tokens", post(messages::count_tokens))
        .route("/apply-template", post(crate::api::template::apply))
        .route("/tokenize", post(tokens::tokenize))
        .route("/detokenize", post(tokens::detokenize))
        .route("/infill", post(respond::generate::<Infill>))
        .route("/props", get(llama_cpp::props))
        .route("/api/chat", post(respond::generate::<ollama::Reply<Chat>>))
        .route("/api/generate", post(respond::generate::<ollama::Reply<Generate>>))
        .route("/api/show", post(ollama::models::show))
        .route("/api/tags", get(ollama::models::tags))
        .route("/api/ps", get(ollama::models::running))
        .route("/api/version", get(ollama::models::version))
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*name}", get(models::one))
        .route("/metrics", get(metrics))
        .fallback(async |request| refuse(StatusCode::NOT_FOUND, request))
        .method_not_allowed_fallback(async |request| {
            refuse(StatusCode::METHOD_NOT_ALLOWED, request)
        })
        .layer(middleware::from_fn_with_state(state.clone(), guard_and_count))
        .route("/health", get(health));
    router = page::add_to(router);
    if !state.settings.origins.is_empty() {
        router = router.layer(guard::cors(state.settings.origins.clone()));
    }
    router
        .layer(middleware::from_fn_with_state(state.clone(), guard_host))
        .layer(middleware::from_fn_with_state(state.clone(), record))
        .with_state(state)
}

fn vendor(request: &Request) -> Vendor {
    match request.uri().path() {
        "/tokenize" | "/detokenize" | "/infill" | "/props" => Vendor::LlamaCpp,
        path if path.starts_with("/api/") => Vendor::Ollama,
        path if path.starts_with("/v1/messages") => Vendor::Anthropic,
        _ if request.headers().contains_key("anthropic-version") => Vendor::Anthropic,
        _ => Vendor::OpenAi,
    }
}

fn refuse(status: StatusCode, request: Request) -> Response {
    let message = format!("there is no route {} {}", request.method(), request.uri().path());
    ApiError::new(status, message).response(vendor(&request))
}

async fn record(state: Shared, mut request: Request, next: Next) -> Response {
    // These are polled all day.
    if matches!(request.uri().path(), "/health" | "/metrics") {
        return next.run(request).await;
    }
    let recorder = Recorder::new(state.0, &request);
    request.extensions_mut().insert(recorder.clone());
    let response = next.run(request).await;
    recorder.responded(&response);
    response
}

async fn guard_host(state: Shared, request: Request, next: Next) -> Response {
    match guard::check_host(&state, request.headers()) {
        Ok(()) => next.run(request).await,
        Err(error) => error.response(vendor(&request)),
    }
}

async fn guard_and_count(state: Shared, mut request: Request, next: Next) -> Response {
    let route =
        request.extensions().get::<MatchedPath>().map_or("other", MatchedPath::as_str).to_owned();
    let mut allowed = guard::check_key(&state, request.headers());
    if request.method() == Method::POST {
        allowed = allowed
            .and_then(|caller| guard::check_origin(&state, request.headers()).map(|()| caller));
    }
    let response = match allowed {
        Ok(caller) => {
            request.extensions_mut().insert(caller);
            next.run(request).await
        }
        Err(error) => error.response(vendor(&request)),
    };
    state.metrics.count_request(route, response.status());
    response
}

async fn health(state: Shared) -> impl IntoResponse {
    match state.health.fault(Instant::now()) {
        None => (StatusCode::OK, Json(json!({ "status": "ok" }))),
        Some(cause) => {
            (StatusCode::SERVICE_UNAVAILABLE, Json(json!({ "status": "error", "cause": cause })))
        }
    }
}

async fn metrics(state: Shared) -> impl IntoResponse {
    let kind = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    ([(header::CONTENT_TYPE, kind)], state.metrics.encode())
}
