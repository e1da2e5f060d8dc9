//! Finding the vision tower of a GGUF model.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use blockdraft_runtime::{Checkpoint, ModelConfig, has_vision};

/// Opens the file that was named, or else the only one beside a GGUF model. With `None`, the tower
/// can only be in the model itself.
pub(crate) fn open(target: &Checkpoint, named: Option<&Path>) -> Result<Option<Checkpoint>> {
    let path = match named {
        Some(path) => Some(path.to_owned()),
        None if target.is_gguf() => beside(Path::new(target.config()?.file()))?,
        None => None,
    };
    Ok(path.map(Checkpoint::open).transpose()?)
}

/// The same without a name, or None if the model has no tower that can be used.
pub(crate) fn find(target: &Checkpoint) -> Result<Option<Option<Checkpoint>>> {
    if !ModelConfig::read(target)?.takes_images() {
        return Ok(None);
    }
    Ok(Some(open(target, None)?)
        .filter(|tower| has_vision(tower.as_ref().unwrap_or(target), target)))
}

fn beside(model: &Path) -> Result<Option<PathBuf>> {
    let folder = model.parent().filter(|&folder| folder != "").unwrap_or(Path::new("."));
    let entries = folder.read_dir().with_context(|| {
        format!("cannot look for an mmproj file in {}; name it with --mmproj", folder.display())
    })?;
    let is_tower = |name: &String| {
        let name = name.to_lowercase();
        name.contains("mmproj") && name.ends_with(".gguf") && !name.starts_with('.')
    };
    let names = entries.flatten().filter_map(|entry| entry.file_name().into_string().ok());
    let mut names = Vec::from_iter(names.filter(is_tower));
    names.sort();
    if names.len() > 1 {
        let (model, names) = (model.display(), names.join(", "));
        bail!("several vision towers lie beside {model}; choose one of {names} with --mmproj");
    }
    Ok(names.pop().map(|name| folder.join(name)))
}
