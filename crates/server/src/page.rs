//! The chat page's files.

use axum::Router;
use axum::http::header;
use axum::routing::get;

/// The page may run only its own scripts, and reach only its own server. Where a browser knows the last
/// rule, no string can become HTML.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
                      img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
                      require-trusted-types-for 'script'";

macro_rules! assets {
    ($($name:literal),+) => { [$(($name, include_str!(concat!("../assets/", $name)))),+] };
}

const ASSETS: [(&str, &str); 12] = assets![
    "index.html",
    "page.css",
    "page.js",
    "api.js",
    "chat.js",
    "dom.js",
    "log.js",
    "markdown.js",
    "race.js",
    "store.js",
    "vendor/markdown-it.js",
    "vendor/highlight.js"
];

pub(crate) fn add_to<S: Clone + Send + Sync + 'static>(router: Router<S>) -> Router<S> {
    ASSETS.into_iter().fold(router, |router, (name, text)| {
        let (path, kind) = match name.rsplit_once('.') {
            Some((_, "html")) => ("", "html"),
            Some((_, "css")) => (name, "css"),
            _ => (name, "javascript"),
        };
        let kind = format!("text/{kind}; charset=utf-8");
        let headers =
            [(header::CONTENT_TYPE, kind), (header::CONTENT_SECURITY_POLICY, POLICY.to_owned())];
        router.route(&format!("/{path}"), get((headers, text)))
    })
}
