//! Models by path or by Hugging Face id.

mod choose;
mod download;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use blockdraft_runtime::Checkpoint;

use crate::output::note;
use download::Hub;

/// The small files that any complete model has. With these and its weights, a cached model is used
/// without asking the hub.
const USUAL_FILES: [&str; 4] =
    ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"];
const OTHER_FILES: [&str; 3] =
    ["special_tokens_map.json", "chat_template.jinja", "processor_config.json"];

/// A repository's files, on the hub or in the cache.
trait Repository {
    /// Where a file is on this machine, if the repository has it.
    fn file(&self, name: &str) -> Result<Option<PathBuf>>;
    fn file_names(&self) -> Result<Vec<String>>;

    fn needed_file(&self, name: &str) -> Result<PathBuf> {
        self.file(name)?.with_context(|| format!("{name} is missing"))
    }
}

/// Opens a path, or else downloads a hub id into the cache and opens that.
pub(crate) fn open(name: &str) -> Result<Checkpoint> {
    let path = match Id::parse(name).filter(|_| !Path::new(name).exists()) {
        Some(id) => id
            .fetch()
            .with_context(|| format!("{name} is not a path, and cannot be fetched as a hub id"))?,
        None => name.into(),
    };
    Ok(Checkpoint::open(path)?)
}

/// `owner/name` or `owner/name:tag`.
#[derive(Debug, PartialEq)]
struct Id<'a> {
    owner: &'a str,
    name: &'a str,
    tag: Option<&'a str>,
}

impl<'a> Id<'a> {
    fn parse(text: &'a str) -> Option<Id<'a>> {
        let (repository, tag) =
            text.split_once(':').map_or((text, None), |(repository, tag)| (repository, Some(tag)));
        let (owner, name) = repository.split_once('/')?;
        let is_word = |word: &str| {
            word.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let is_file = name.ends_with(".gguf") || name.ends_with(".safetensors");
        (is_word(owner) && is_word(name) && !is_file).then_some(Id { owner, name, tag })
    }

    fn fetch(&self) -> Result<PathBuf> {
        let snapshot = Snapshot::of(self);
        let cached = snapshot.as_ref().and_then(|snapshot| self.locate(snapshot).ok());
        let offline = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().find(|variable| {
            std::env::var(variable)
                .is_ok_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
        });
        let is_complete = |path: &Path| {
            self.tag.is_some() || USUAL_FILES.iter().all(|name| path.join(name).exists())
        };
        match (cached, offline) {
            (Some(path), _) if offline.is_some() || is_complete(&path) => Ok(path),
            (_, Some(variable)) => bail!("it is not in the cache, and {variable} is set"),
            (cached, None) => {
                Hub::connect(self).and_then(|hub| self.locate(&hub)).or_else(|error| {
                    let Some(path) = cached else { return Err(error) };
                    note(format_args!(
                        "warning: using the cached {}/{}: {error:#}",
                        self.owner, self.name
                    ));
                    Ok(path)
                })
            }
        }
    }

    /// The folder or GGUF file to open. Weights are fetched last, so that an interrupted download
    /// never looks complete.
    fn locate(&self, repository: &dyn Repository) -> Result<PathBuf> {
        if self.tag.is_none()
            && let Some(config) = repository.file(USUAL_FILES[0])?
        {
            for name in USUAL_FILES[1..].iter().chain(&OTHER_FILES) {
                repository.file(name)?;
            }
            let shards = repository
                .file("model.safetensors.index.json")?
                .map(|index| choose::shards(&index))
                .transpose()?;
            shards
                .iter()
                .flatten()
                .try_for_each(|shard| repository.needed_file(shard).map(drop))?;
            if shards.is_some() || repository.file("model.safetensors")?.is_some() {
                return Ok(config.parent().unwrap_or(&config).to_owned());
            }
        }
        let parts = choose::gguf_parts(&repository.file_names()?, self.tag)?;
        Ok(parts
            .iter()
            .map(|part| repository.needed_file(part))
            .collect::<Result<Vec<_>>>()?
            .remove(0))
    }
}

/// The cached files of a repository's main branch.
struct Snapshot(PathBuf);

impl Snapshot {
    fn of(id: &Id<'_>) -> Option<Snapshot> {
        let folder = hf_hub::resolve_cache_dir().join(format!("models--{}--{}", id.owner, id.name));
        let commit = std::fs::read_to_string(folder.join("refs/main")).ok()?;
        Some(Snapshot(folder.join("snapshots").join(commit.trim())))
    }
}

impl Repository for Snapshot {
    fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        Ok(Some(self.0.join(name)).filter(|path| path.exists()))
    }

    fn file_names(&self) -> Result<Vec<String>> {
        let (mut names, mut folders) = (Vec::new(), vec![String::new()]);
        while let Some(folder) = folders.pop() {
            for entry in self.0.join(&folder).read_dir()? {
                let entry = entry?;
                let name = format!("{folder}{}", entry.file_name().to_string_lossy());
                if entry.file_type()?.is_dir() {
                    folders.push(name + "/")
                } else {
                    names.push(name)
                }
            }
        }
        Ok(names)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_are_told_from_paths() {
        assert_eq!(
            Id::parse("a-b/c.1:Q4_K_M"),
            Some(Id { owner: "a-b", name: "c.1", tag: Some("Q4_K_M") })
        );
        for path in ["model", "./a", "../a", "/a", "a/b/c", "a/b.gguf", "a/", "~/a", "C:/a"] {
            assert_eq!(Id::parse(path), None, "{path}");
        }
    }
}
