//! The ways of decoding that are compared.

use anyhow::Result;
use blockdraft_hub::{DraftChoice, Files};
use blockdraft_runtime::{DrafterId, Engine, EngineBuilder, Shape, has_mtp};
use blockdraft_system::quoted;

use super::Args;
use super::peer::Peer;
use crate::drafters::choice;
use crate::hub::hub;
use crate::request_args::Width;

pub(super) const PLAIN: &str = "plain";
pub(super) const MTP: &str = DraftChoice::MTP;
/// The context at which a drafter's memory is counted.
const MEMORY_CONTEXT: usize = 4096;

pub(super) struct Contender {
    pub(super) name: String,
    pub(super) way: Way,
}

pub(super) enum Way {
    Own(Setting),
    Peer(Peer),
}

#[derive(Clone, Default)]
pub(super) struct Setting {
    pub(super) neural: [Option<DrafterId>; 2],
    pub(super) lookup: bool,
    pub(super) width: Option<usize>,
    pub(super) shape: Shape,
    /// What selects it in `generate`.
    pub(super) flags: String,
    /// What it takes beyond plain decoding.
    pub(super) bytes: usize,
}

/// Plain decoding, then MTP if the model has it, each drafter at each shape and width, and the peers.
/// They share `engine`'s one copy of the target.
pub(super) fn load(
    args: &Args,
    files: &Files,
    engine: &mut Engine,
    peers: Vec<Peer>,
) -> Result<Vec<Contender>> {
    let named = args.model.drafters();
    let names = if named.is_empty() { &["auto".to_owned(), "lookup".to_owned()] } else { named };
    let baseline = has_mtp(&files.target).then_some((MTP, &[Shape::Tree][..], &[Width(None)][..]));
    let plain = Setting { flags: "--draft none".to_owned(), ..Setting::default() };
    let mut contenders = vec![Contender { name: PLAIN.to_owned(), way: Way::Own(plain) }];
    let (builder, mut loaded) = (args.model.builder(files).device(engine.device()), Vec::new());
    let plain_bytes = planned_bytes(builder)?;

    let asked = names.iter().map(|name| (name.as_str(), &args.shape[..], &args.width[..]));
    for (name, shapes, widths) in baseline.into_iter().chain(asked) {
        let mut drafters = hub().drafters(&choice(&[name.to_owned()])?, &files.target)?;
        // A contender runs as it is, or not at all.
        drafters.is_optional = false;
        let label = drafters.names().join("+");
        if label.is_empty() {
            continue;
        }
        let mut neural = [None; 2];
        for (neural, drafter) in
            neural.iter_mut().zip(drafters.neural.iter().chain(&drafters.rival))
        {
            *neural = loaded.iter().find(|(name, _)| *name == drafter.name).map(|&(_, id)| id);
            if neural.is_none() {
                *neural = Some(engine.load_drafter(&files.target, drafter.checkpoint.as_deref())?);
                loaded.extend(neural.map(|id| (drafter.name.clone(), id)));
            }
        }
        let bytes = planned_bytes(builder.drafters(&drafters))?.saturating_sub(plain_bytes);
        for (&shape, &Width(width)) in
            shapes.iter().flat_map(|s| widths.iter().map(move |w| (s, w)))
        {
            let chain = (shape == Shape::Chain).then(|| " --shape chain".to_owned());
            let rest =
                String::from_iter(chain.into_iter().chain(width.map(|w| format!(" --width {w}"))));
            let name = label.clone() + &rest.replace(" --shape", "").replace(" --width", "");
            let flags = format!("--draft {}{rest}", quoted(&label));
            if contenders.iter().all(|known| known.name != name) {
                let setting =
                    Setting { neural, lookup: drafters.lookup, width, shape, flags, bytes };
                contenders.push(Contender { name, way: Way::Own(setting) });
            }
        }
    }
    let peers = peers
        .into_iter()
        .map(|peer| Contender { name: peer.name().to_owned(), way: Way::Peer(peer) });
    Ok(contenders.into_iter().chain(peers).collect())
}

fn planned_bytes(builder: EngineBuilder<'_>) -> Result<usize> {
    let parts = builder.context(MEMORY_CONTEXT).plan(0)?.parts(MEMORY_CONTEXT);
    // The program's own memory is measured, and has grown in between.
    Ok(parts.iter().filter(|part| part.0 != "program").map(|part| part.1).sum())
}
