//! `blockdraft serve`

use std::net::{SocketAddr, TcpListener};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use blockdraft_runtime::Engine;
use blockdraft_server::{ModelOrigin, Server};
use clap::builder::NonEmptyStringValueParser;
use jiff::Timestamp;

use crate::cache_args::CacheArgs;
use crate::capacity_args::CapacityArgs;
use crate::log::Log;
use crate::model_args::{Loaded, ModelArgs, within};
use crate::output::{note, size};
use crate::request_args::RequestArgs;
use crate::vision::{Vision, WITHOUT_TOWER};
use crate::{Usage, input};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The address to listen on. 0.0.0.0 opens it to other machines.
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1")]
    pub(super) host: String,
    /// 0 takes any that is free.
    #[arg(long, default_value_t = 8080)]
    pub(super) port: u16,
    /// Ask for this key on every route but the page and /health. Repeatable: any of the keys will do,
    /// and each has its own prefix cache.
    #[arg(long, value_name = "KEY", env = "BLOCKDRAFT_API_KEY", hide_env_values = true, value_parser = key)]
    pub(super) api_key: Vec<String>,
    /// Let web pages from this origin, such as `https://example.org`, or with * from any, call the
    /// server. Repeatable.
    #[arg(long, value_name = "ORIGIN", value_parser = NonEmptyStringValueParser::new())]
    cors: Vec<String>,
    /// Requests that may wait besides those that run. More get 503.
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = within(0, 1 << 20))]
    queue: usize,
    /// The largest body of a request.
    #[arg(long, value_name = "SIZE", default_value = "32MiB", value_parser = input::bytes)]
    max_body: usize,
    /// How long replies may go on after SIGTERM or Ctrl-C. A second signal ends them at once.
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    drain: u32,
    /// Add each request's prompt and reply, or the cause of its failure, to its line on stderr.
    #[arg(long)]
    log_text: bool,
    /// Leave out the model's vision tower, to save its memory.
    #[arg(long, conflicts_with = "mmproj")]
    pub(super) no_vision: bool,
    #[command(flatten)]
    pub(super) model: ModelArgs,
    #[command(flatten)]
    pub(super) capacity: CapacityArgs,
    #[command(flatten)]
    cache: CacheArgs,
    #[command(flatten)]
    request: RequestArgs,
}

fn key(text: &str) -> Result<String> {
    let is_sendable = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic());
    ensure!(is_sendable, "it must be printable ASCII without spaces, and not empty");
    Ok(text.to_owned())
}

/// A hub id as it is, and of a path only the last part.
fn public_name(model: &str) -> String {
    let path = Path::new(model);
    let Some(whole) = std::path::absolute(path).ok().filter(|_| path.exists()) else {
        return model.to_owned();
    };
    let name = if path.is_dir() { whole.file_name() } else { whole.file_stem() };
    name.map_or("model".into(), |name| name.to_string_lossy()).into_owned()
}

pub(crate) fn run(args: Args) -> Result<()> {
    run_with(args, |_, _| Ok(()))
}

pub(super) fn run_with(
    args: Args,
    on_listening: impl FnOnce(&Engine, SocketAddr) -> Result<()>,
) -> Result<()> {
    if let Some(flag) = args.request.only_for_one_reply() {
        bail!(Usage(format!("{flag} cannot be a default for every request")));
    }
    let bind = || {
        let listener = TcpListener::bind((args.host.trim_matches(['[', ']']), args.port));
        listener.with_context(|| format!("cannot listen on {}:{}", args.host, args.port))
    };
    // A taken port shows before the long load, during which clients are refused and not kept waiting.
    bind()?;
    let vision = if args.no_vision { Vision::No } else { Vision::IfAny };
    let model = args.model.with_vision(vision).with_cache_dir(args.cache.open()?);
    let mut origin = ModelOrigin::default();
    let (Loaded { mut engine, drafters, .. }, defaults) = args.request.prepare(|| {
        let files = model.open()?;
        origin = ModelOrigin::of(&files.target);
        let model = model.clone().with_capacity(args.capacity.for_serving(&files.target));
        model.load_files(&files).map_err(|error| {
            let text_only = || model.builder(&files).without_vision().plan(0).is_ok();
            if files.has_tower() && text_only() {
                anyhow!("{error:#}; {WITHOUT_TOWER}")
            } else {
                error
            }
        })
    })?;
    engine.claim_memory()?;
    engine.on_prefill(|_, _| ());
    let capacity = engine.capacity();
    note(format_args!(
        "capacity: {} requests at once, {} checkpoints, {} tokens of cache, {} of context",
        capacity.parallel,
        capacity.checkpoints,
        capacity.tokens,
        engine.context()
    ));
    for share in engine.placement() {
        let parts = share.plan.parts(capacity.tokens).into_iter().filter(|&(_, bytes)| bytes > 0);
        let parts =
            parts.map(|(name, bytes)| format!("{} {}", name.replace('_', " "), size(bytes)));
        let of = if engine.placement().len() > 1 {
            format!(" on {}", share.name())
        } else {
            String::new()
        };
        note(format_args!("memory{of} at most: {}", Vec::from_iter(parts).join(", ")));
    }

    let log = Log::start()?;
    let (errors, requests) = (log.clone(), log.clone());
    let mut server = Server::new(public_name(model.name()))
        .origin(origin)
        .drafters(drafters)
        .defaults(defaults)
        .queue(args.queue)
        .body_bytes(args.max_body)
        .drain(Duration::from_secs(args.drain.into()))
        .record_texts(args.log_text)
        .on_request(move |record| requests.write(format_args!("{:.0} {record}", Timestamp::now())))
        .on_error(move |error| errors.write(format_args!("error: {error}")));
    server = args.cors.into_iter().fold(server, Server::allow_origin);
    let listener = bind()?;
    let address = listener.local_addr()?;
    if args.api_key.is_empty() && !address.ip().is_loopback() {
        note("warning: other machines can reach the server, and it has no --api-key");
    }
    server = args.api_key.into_iter().fold(server, Server::api_key);
    note(format_args!("listening on http://{address}"));
    on_listening(&engine, address)?;
    let served = server.serve(&mut engine, listener, async {
        signal().await;
        log.write("finishing the replies in progress; signal again to stop at once");
        tokio::spawn(async {
            signal().await;
            std::process::exit(1);
        });
    });
    log.flush();
    Ok(served?)
}

async fn signal() {
    if blockdraft_system::stop_signal().await.is_err() {
        std::future::pending().await
    }
}
