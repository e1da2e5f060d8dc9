//! From an id to an open model: the cache first, and on the hub the small files first.

use std::collections::BTreeSet;
use std::fs;

use blockdraft_formats::Checkpoint;
use serde_json::Value;

use crate::cache::Snapshot;
use crate::choose::{Choice, INDEX, OTHER_FILES, USUAL_FILES, WEIGHTS, choices};
use crate::error::{Result, no_match, on_disk};
use crate::id::Id;
use crate::kind::Role;
use crate::names::stays_inside;
use crate::outline::unsupported;
use crate::{Event, Extent, Hub, HubError, Model};

/// A model whose header has been read, and whose weights may be yet to come.
pub(crate) struct Preview {
    pub(crate) model: Model,
    snapshot: Snapshot,
    entry: String,
    files: Vec<String>,
}

impl Hub {
    pub(crate) fn resolve(&self, id: &Id, role: Role<'_>, extent: Extent) -> Result<Model> {
        self.resolve_with(id, role, extent, |_| Ok(()))
    }

    /// Shows `approve` any model whose weights are about to be fetched.
    pub(crate) fn resolve_with(
        &self,
        id: &Id,
        role: Role<'_>,
        extent: Extent,
        approve: impl Fn(&Preview) -> Result<()>,
    ) -> Result<Model> {
        let cache_only = self.clone().offline(true);
        let snapshots = Snapshot::all_of(&self.cache, id);
        let listed = snapshots.iter().filter(|snapshot| snapshot.is_listed);
        let known = listed.flat_map(|snapshot| choices(&snapshot.files, id, role)).flatten().next();
        let (mut uncertain, mut fault) = (None, None);
        for snapshot in &snapshots {
            let opened =
                cache_only.preview_best(snapshot, id, role).and_then(|(preview, choice)| {
                    let is_certain = match (choice, known) {
                        _ if snapshot.is_listed || choice.is_certain(&snapshot.files, id, role) => {
                            true
                        }
                        (Choice::Gguf(_), Some(known)) if known == choice => true,
                        (Choice::Gguf(_), Some(_)) => {
                            return Err(no_match("another file is meant"));
                        }
                        _ => false,
                    };
                    Ok((cache_only.finish(preview, role, extent)?, is_certain))
                });
            match opened {
                Ok((model, true)) => return Ok(model),
                Ok((model, false)) => uncertain = uncertain.or(Some(model)),
                Err(HubError::Offline { .. }) => {}
                Err(HubError::NoMatch { .. }) if !snapshot.is_listed => {}
                Err(error) => fault = fault.or(Some(error)),
            }
        }
        let listed = self.remote("it").and_then(|remote| remote.list(&id.repository, &id.revision));
        let (commit, files) = match (listed, uncertain, fault) {
            (Ok(listed), ..) => listed,
            (Err(cause), Some(model), _) => {
                let (name, file) = (&id.repository, model.name());
                (self.report)(Event::Unconfirmed { name, file, cause: &cause });
                return Ok(model);
            }
            (Err(HubError::Offline { .. }), _, Some(fault)) => return Err(fault),
            (Err(error), ..) => return Err(error),
        };
        let snapshot = Snapshot::new(&self.cache, id, &commit, files);
        snapshot.remember()?;
        let (preview, _) = self.preview_best(&snapshot, id, role)?;
        approve(&preview)?;
        let model = self.finish(preview, role, extent)?;
        // Other clients would lose the weights that they have from an older commit.
        if model.outline.is_none() {
            snapshot.become_current()?;
        }
        Ok(model)
    }

    /// The first choice whose header suits the role. If none does, the first, so that using it says why.
    fn preview_best<'a>(
        &self,
        snapshot: &'a Snapshot,
        id: &Id,
        role: Role<'_>,
    ) -> Result<(Preview, Choice<'a>)> {
        let mut first = None;
        for choice in choices(&snapshot.files, id, role)? {
            let preview = self.preview(snapshot, choice)?;
            if role.is_met_by(&preview.model) {
                return Ok((preview, choice));
            }
            first = first.or(Some((preview, choice)));
        }
        first.ok_or_else(|| no_match("it holds no model"))
    }

    pub(crate) fn preview(&self, snapshot: &Snapshot, choice: Choice<'_>) -> Result<Preview> {
        let files = match choice {
            Choice::Gguf(gguf) => gguf.files(),
            Choice::Folder(folder) => self.fetch_settings(snapshot, folder)?,
        };
        let entry = choice.entry();
        let model = self.open_files(snapshot, &entry, &files, Extent::Header)?;
        Ok(Preview { model, snapshot: snapshot.clone(), entry, files })
    }

    /// Fetches the rest of what `extent` takes, unless the header shows that to be in vain.
    pub(crate) fn finish(&self, preview: Preview, role: Role<'_>, extent: Extent) -> Result<Model> {
        let Preview { model, snapshot, entry, files } = preview;
        if let Some(scratch) = &model.outline {
            role.check(&model).map_err(|error| unsupported(error, scratch))?;
        }
        if model.outline.is_none() || extent == Extent::Header {
            return Ok(Model { extent, ..model });
        }
        drop(model);
        self.open_files(&snapshot, &entry, &files, extent)
    }

    /// The bytes that are still to be fetched for the whole model.
    pub(crate) fn bytes_to_fetch(&self, preview: &Preview) -> Result<u64> {
        let absent = preview.files.iter().filter(|name| !preview.snapshot.has(name));
        absent.map(|name| self.size_of(&preview.snapshot, name)).sum()
    }

    fn open_files(
        &self,
        snapshot: &Snapshot,
        entry: &str,
        files: &[String],
        extent: Extent,
    ) -> Result<Model> {
        let is_whole = extent == Extent::Whole || files.iter().all(|name| snapshot.has(name));
        let (checkpoint, outline) = if is_whole {
            files.iter().try_for_each(|name| self.download(snapshot, name))?;
            (Checkpoint::open(snapshot.path(entry))?, None)
        } else {
            let (checkpoint, scratch) = self.outline(snapshot, entry, files, extent)?;
            (checkpoint, Some(scratch))
        };
        Ok(Model {
            checkpoint,
            extent,
            origin: Some((snapshot.clone(), entry.to_owned())),
            outline,
            known_tower: None,
        })
    }

    /// Fetches the small files of a safetensors model, and names those and its weights.
    fn fetch_settings(&self, snapshot: &Snapshot, folder: &str) -> Result<Vec<String>> {
        let named = |file: &str| format!("{folder}{file}");
        let is_sharded = !snapshot.files.contains(&named(WEIGHTS));
        let small = USUAL_FILES.into_iter().chain(OTHER_FILES).chain(is_sharded.then_some(INDEX));
        let mut files =
            Vec::from_iter(small.map(named).filter(|name| snapshot.files.contains(name)));
        files.iter().try_for_each(|name| self.download(snapshot, name))?;
        if is_sharded {
            let path = snapshot.path(&named(INDEX));
            let shards = shards(&fs::read(&path).map_err(on_disk(&path))?);
            let invalid = || no_match(format!("its {INDEX} has no valid weight_map"));
            files.extend(shards.ok_or_else(invalid)?.iter().map(|shard| named(shard)));
        } else {
            files.push(named(WEIGHTS));
        }
        Ok(files)
    }
}

/// The files that a safetensors index names.
fn shards(index: &[u8]) -> Option<BTreeSet<String>> {
    let index: Value = serde_json::from_slice(index).ok()?;
    let names = index["weight_map"].as_object()?.values();
    names.map(|name| name.as_str().filter(|name| stays_inside(name)).map(str::to_owned)).collect()
}
