//! What an agent must know of its server.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};

use anyhow::{Context, Result};
use blockdraft_hub::Extent;
use blockdraft_runtime::{Engine, Saving};
use serde::{Deserialize, Serialize};

use crate::commands::serve;
use crate::vision::Vision;

/// Where `serve` listens unless it is told otherwise.
const USUAL_PORT: u16 = 8080;
/// Neither Claude Code nor opencode asks for a longer reply by itself.
const MOST_REPLY_TOKENS: usize = 32_000;

#[derive(Serialize, Deserialize)]
pub(super) struct Endpoint {
    pub(super) address: SocketAddr,
    pub(super) context: usize,
    pub(super) takes_images: bool,
}

impl Endpoint {
    pub(super) fn of(engine: &Engine, address: SocketAddr) -> Self {
        let takes_images = engine.intake().takes_images();
        Endpoint { address: reachable(address), context: engine.context(), takes_images }
    }

    /// What `serve` would offer with these flags. It reads no weights.
    pub(super) fn planned(args: serve::Args) -> Result<Self> {
        let port = if args.port == 0 { USUAL_PORT } else { args.port };
        let found = (args.host.trim_matches(['[', ']']), port).to_socket_addrs().ok();
        let address = found
            .and_then(|mut all| all.next())
            .with_context(|| format!("--host {} is not an address", args.host))?;
        let model = args.model.with_vision(if args.no_vision { Vision::No } else { Vision::IfAny });
        let files = model.open_to(Extent::Vectors)?;
        let model = model.with_capacity(args.capacity.for_serving(&files.target));
        let builder = model.builder(&files);
        let (mut context, mut takes_images) = (builder.wanted_context()?, files.has_tower());
        if let Some(arranged) = builder.arrange(None)? {
            takes_images &= !arranged.savings.contains(&Saving::NoVision);
            if !model.names_context() {
                context = context.min(arranged.max_context());
                anyhow::ensure!(
                    context > 0,
                    "the model does not fit on {}; see `blockdraft fit`",
                    arranged.device()
                );
            }
        }
        Ok(Endpoint { address: reachable(address), context, takes_images })
    }

    pub(super) fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// The part of the context that an agent keeps free, for a reply or for the summary of its history.
    pub(super) fn reply_tokens(&self) -> usize {
        self.context.div_ceil(4).min(MOST_REPLY_TOKENS)
    }

    pub(super) fn prompt_tokens(&self) -> usize {
        self.context - self.reply_tokens()
    }
}

/// A server that listens on every address is called on loopback.
fn reachable(mut address: SocketAddr) -> SocketAddr {
    match address.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
        _ => {}
    }
    address
}
