//! What `--draft` names, and what `--draft auto` finds.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use blockdraft_runtime::{Checkpoint, EngineBuilder, ModelConfig, drafter_fits, has_mtp};

use crate::{Usage, bundled, hub};

pub(crate) const LOOKUP: &str = "lookup";

/// The published DFlash2 drafters, by their targets' layers, hidden size and vocabulary.
const PUBLISHED: [([usize; 3], &str); 2] = [
    ([64, 5120, 248_320], "z-lab/Qwen3.8-27B-DFlash2"),
    ([52, 6656, 202_048], "z-lab/Muse-Glimmer-30B-DFlash2"),
];

/// What all of `--draft` comes to.
#[derive(Clone, Copy)]
pub(crate) struct Choice<'a> {
    /// `auto`, `none`, or the name of a drafter with weights.
    pub(crate) neural: &'a str,
    pub(crate) lookup: bool,
}

impl<'a> Choice<'a> {
    pub(crate) fn of(names: &'a [String]) -> Result<Self> {
        let parts = |name: &'a String| match name.strip_suffix("+lookup") {
            Some(neural) => vec![neural, LOOKUP],
            None => vec![name.as_str()],
        };
        let names =
            if names.is_empty() { vec!["auto"] } else { names.iter().flat_map(parts).collect() };
        if names.contains(&"none") && names.iter().any(|&name| name != "none") {
            bail!(Usage("--draft none cannot be combined with a drafter".to_owned()));
        }
        let mut neurals = names.iter().filter(|&&name| name != LOOKUP);
        let neural = *neurals.next().unwrap_or(&"none");
        if let Some(other) = neurals.find(|&&other| other != neural) {
            bail!(
                "only one drafter can run beside lookup, but both {neural} and {other} were given"
            );
        }
        Ok(Choice { neural, lookup: neural == "auto" || names.contains(&LOOKUP) })
    }
}

/// The drafters in use, as `--draft` would name them.
pub(crate) fn names(drafter: Option<&Drafter>, lookup: bool) -> Vec<String> {
    let neural = drafter.map(|drafter| drafter.name.clone());
    neural.into_iter().chain(lookup.then(|| LOOKUP.to_owned())).collect()
}

pub(crate) fn add_to<'a>(
    builder: EngineBuilder<'a>,
    drafter: Option<&'a Drafter>,
    lookup: bool,
) -> EngineBuilder<'a> {
    let builder = if lookup { builder.lookup() } else { builder };
    match drafter.map(|drafter| &drafter.checkpoint) {
        Some(Some(checkpoint)) => builder.drafter(checkpoint),
        Some(None) => builder.mtp(),
        None => builder,
    }
}

pub(crate) struct Drafter {
    pub(crate) name: String,
    /// None for the target's own MTP head.
    pub(crate) checkpoint: Option<Checkpoint>,
}

pub(crate) fn open(choice: &str, target: &Checkpoint) -> Result<Option<Drafter>> {
    let checkpoint = match choice {
        "none" => return Ok(None),
        "auto" if bundled::was_trained_for(target)? => return open(bundled::NAME, target),
        "auto" => {
            return match nearby(target) {
                None if has_mtp(target) => open("mtp", target),
                found => Ok(found),
            };
        }
        "mtp" => None,
        named => Some(open_checkpoint(named)?),
    };
    Ok(Some(Drafter { name: choice.to_owned(), checkpoint }))
}

/// Opens the bundled drafter, a path or a hub id.
pub(crate) fn open_checkpoint(name: &str) -> Result<Checkpoint> {
    if name == bundled::NAME { bundled::open() } else { hub::open(name) }
}

/// The hub id of the drafter that was published for a model of these sizes.
pub(crate) fn published_for(config: &ModelConfig) -> Option<&'static str> {
    let sizes = [config.layers, config.hidden, config.vocab];
    PUBLISHED.iter().find(|published| published.0 == sizes).map(|published| published.1)
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths =
        Vec::from_iter(folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()));
    paths.sort();
    paths
}

/// A block drafter that fits, from the model's folder or else from the download cache. DFlash2 comes
/// first among those, as it drafts best.
fn nearby(target: &Checkpoint) -> Option<Drafter> {
    let path = Path::new(target.name());
    let folder = if path.is_dir() {
        path
    } else {
        path.parent().filter(|parent| *parent != "").unwrap_or(Path::new("."))
    };
    // Opening every model in the cache would be slow, and drafters are named for what they are.
    let is_named_so = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        ["dflash", "dspark", "assistant", "draft", "speculator"]
            .iter()
            .any(|word| name.contains(word))
    };
    let is_model = |path: &PathBuf| {
        path.extension().is_some_and(|kind| kind == "gguf") || path.join("config.json").exists()
    };
    let snapshots = entries(&hf_hub::resolve_cache_dir()).into_iter().filter(is_named_so);
    let snapshots = snapshots.flat_map(|repository| entries(&repository.join("snapshots")));
    let cached =
        snapshots.flat_map(|snapshot| [vec![snapshot.clone()], entries(&snapshot)].concat());

    [entries(folder), cached.collect()].into_iter().find_map(|paths| {
        let opened =
            paths.into_iter().filter(is_model).filter_map(|path| Checkpoint::open(path).ok());
        let is_dflash2 = |drafter: &Checkpoint| {
            drafter.tensors().any(|tensor| tensor.name().contains("selector"))
        };
        let best = opened
            .filter(|drafter| drafter_fits(drafter, target))
            .min_by_key(|drafter| !is_dflash2(drafter))?;
        Some(Drafter { name: best.name().to_owned(), checkpoint: Some(best) })
    })
}
