//! An HTTP server for an [`Engine`], with the APIs of OpenAI, Anthropic, Ollama and llama-server.
//!
//! The engine keeps the calling thread, and batches whatever requests there are. Another thread speaks
//! HTTP, and never makes the engine wait.
//!
//! ```no_run
#![doc = include_str!("../examples/serve.rs")]
//! ```

mod activity;
mod api;
mod body;
mod connections;
mod error;
mod generation;
mod guard;
mod health;
mod json;
mod lane;
mod limits;
mod lines;
mod metrics;
mod model;
mod page;
mod record;
mod relay;
mod respond;
mod routes;
mod state;
mod surrogates;
mod upload;
mod worker;

use std::net::TcpListener;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use blockdraft_runtime::{Engine, Request};

pub use crate::model::ModelOrigin;
pub use crate::record::{RequestRecord, Work};
use crate::state::State;

/// The server could not start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum ServerError {
    #[error("cannot serve: {0}")]
    Io(#[from] std::io::Error),
    #[error(transparent)]
    Engine(#[from] blockdraft_runtime::Error),
}

/// A server's settings.
#[must_use]
pub struct Server {
    name: String,
    origin: ModelOrigin,
    drafters: Vec<String>,
    defaults: Option<Request>,
    api_keys: Vec<String>,
    origins: Vec<String>,
    queue: usize,
    body_bytes: usize,
    drain: Duration,
    on_error: Box<dyn Fn(&blockdraft_runtime::Error) + Send + Sync>,
    on_request: Box<dyn Fn(&RequestRecord) + Send + Sync>,
    records_texts: bool,
}

impl Server {
    /// A server that lists its model as `name`, and accepts any other name for it.
    pub fn new(name: impl Into<String>) -> Self {
        Server {
            name: name.into(),
            origin: ModelOrigin::default(),
            drafters: Vec::new(),
            defaults: None,
            api_keys: Vec::new(),
            origins: Vec::new(),
            queue: 256,
            body_bytes: 32 << 20,
            drain: Duration::from_secs(30),
            on_error: Box::new(|_| ()),
            on_request: Box::new(|_| ()),
            records_texts: false,
        }
    }

    /// The model's format, architecture and size, which Ollama's clients are shown.
    pub fn origin(self, origin: ModelOrigin) -> Self {
        Server { origin, ..self }
    }

    /// The names of the engine's drafters, which replies report.
    pub fn drafters(self, drafters: Vec<String>) -> Self {
        Server { drafters, ..self }
    }

    /// What a request gets for the settings that it leaves out, but for a seed, which is random. The
    /// default is the model's own sampling.
    pub fn defaults(self, request: Request) -> Self {
        Server { defaults: Some(request), ..self }
    }

    /// Asks for a key on every route but the page and `/health`, and accepts this one. Each key that
    /// is added has its own prefix cache.
    pub fn api_key(mut self, key: impl Into<String>) -> Self {
        self.api_keys.push(key.into());
        self
    }

    /// Lets pages from this origin, or with `*` from any, call it, and answers to the origin's host name.
    pub fn allow_origin(mut self, origin: impl Into<String>) -> Self {
        self.origins.push(origin.into());
        self
    }

    /// The requests that may wait besides those that run. The default is 256.
    pub fn queue(self, requests: usize) -> Self {
        Server { queue: requests, ..self }
    }

    /// The largest body of a request. The default is 32 MiB.
    pub fn body_bytes(self, bytes: usize) -> Self {
        Server { body_bytes: bytes, ..self }
    }

    /// How long replies may go on after a shutdown begins. The default is 30 seconds.
    pub fn drain(self, time: Duration) -> Self {
        Server { drain: time, ..self }
    }

    /// Calls `report` when a pass or the device fails. Its requests get an error, and the server goes on.
    pub fn on_error(
        self,
        report: impl Fn(&blockdraft_runtime::Error) + Send + Sync + 'static,
    ) -> Self {
        Server { on_error: Box::new(report), ..self }
    }

    /// Calls `report` once for each request when it is over, except for `/health` and `/metrics`. It may
    /// run on the engine's thread, so it must not wait, as a write to a full pipe would.
    pub fn on_request(self, report: impl Fn(&RequestRecord) + Send + Sync + 'static) -> Self {
        Server { on_request: Box::new(report), ..self }
    }

    /// Whether those records hold what was said. By default they do not.
    pub fn record_texts(self, records_texts: bool) -> Self {
        Server { records_texts, ..self }
    }

    /// Serves until `shutdown`, which runs in a Tokio runtime, has ended and the replies have drained.
    /// It blocks, so call it outside any runtime.
    pub fn serve(
        self,
        engine: &mut Engine,
        listener: TcpListener,
        shutdown: impl Future<Output = ()> + Send,
    ) -> Result<(), ServerError> {
        let (submissions, inbox) = mpsc::channel();
        let state = Arc::new(State::new(self, engine, listener.local_addr()?, submissions)?);
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(limits::PREPARING_THREADS)
            .build()?;
        // Should the engine panic, dropping `alive` stops the other thread.
        let (alive, dead) = tokio::sync::oneshot::channel::<()>();
        std::thread::scope(|scope| {
            let http = scope.spawn(|| {
                let stop = async {
                    tokio::select! { () = shutdown => (), _ = dead => () }
                };
                let router = routes::router(state.clone());
                let served = runtime.block_on(connections::serve(
                    listener,
                    router,
                    state.places.1 + limits::SPARE_CONNECTIONS,
                    stop,
                    state.settings.drain,
                ));
                runtime.shutdown_background();
                let _ = state.submissions.send(None);
                served
            });
            let _alive = alive;
            worker::run(engine, inbox, &state);
            Ok(http.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?)
        })
    }
}
