//! Who may call: the API key, and the origins of web pages.

use std::net::IpAddr;

use axum::http::{HeaderMap, Method, StatusCode, Uri, header};
use sha2::{Digest, Sha256};
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use crate::error::{ApiError, Result};
use crate::state::State;

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn is_listed(origins: &[String], origin: &str) -> bool {
    origins.iter().any(|own| own == "*" || own.trim_end_matches('/').eq_ignore_ascii_case(origin))
}

pub(crate) fn cors(origins: Vec<String>) -> CorsLayer {
    let allowed = AllowOrigin::predicate(move |origin, _| {
        origin.to_str().is_ok_and(|origin| is_listed(&origins, origin))
    });
    CorsLayer::new()
        .allow_origin(allowed)
        .allow_methods([Method::GET, Method::POST])
        .allow_headers(AllowHeaders::mirror_request())
}

pub(crate) fn check_key(state: &State, headers: &HeaderMap) -> Result<()> {
    let Some(key) = &state.settings.api_key else { return Ok(()) };
    let bearer =
        text(headers, header::AUTHORIZATION.as_str()).and_then(|value| value.split_once(' '));
    let bearer =
        bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key);
    // Comparing digests takes a time that says nothing of the key.
    let is_right = |given: &str| Sha256::digest(given.trim()) == Sha256::digest(key);
    let advice = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`";
    let mut given = bearer.into_iter().chain(text(headers, "x-api-key"));
    if given.any(is_right) { Ok(()) } else { Err(ApiError::new(StatusCode::UNAUTHORIZED, advice)) }
}

/// Without CORS a foreign page cannot read a reply, but it could still start one. Desktop programs
/// send origins too, with schemes of their own.
pub(crate) fn check_origin(state: &State, headers: &HeaderMap) -> Result<()> {
    let origin =
        text(headers, "origin").filter(|origin| origin.starts_with("http") || *origin == "null");
    let Some(origin) = origin.filter(|origin| !is_listed(&state.settings.origins, origin)) else {
        return Ok(());
    };
    let is_own =
        origin.parse::<Uri>().ok().and_then(|uri| uri.into_parts().authority).is_some_and(|own| {
            // Anyone can point a name of theirs at the loopback address.
            let is_local = own.host() == "localhost"
                || own.host().trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
            Some(own.as_str()) == text(headers, "host")
                && (is_local || !state.is_loopback || state.settings.api_key.is_some())
        });
    let refusal = || {
        ApiError::new(
            StatusCode::FORBIDDEN,
            format!("pages from {origin} may not call this server; allow them with --cors"),
        )
    };
    if is_own { Ok(()) } else { Err(refusal()) }
}
