//! The models on this machine: listing them, and removing those of the cache.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use blockdraft_formats::Checkpoint;
use blockdraft_models::ModelConfig;
use file_id::get_file_id;

use crate::cache::{Snapshot, files_in, repositories, root_of};
use crate::choose::{INDEX, USUAL_FILES, WEIGHTS};
use crate::error::{Result, no_match, on_disk};
use crate::id::Id;
use crate::kind::Kind;
use crate::names::Gguf;
use crate::nearby::entries;
use crate::{DraftChoice, Extent, Hub, HubError, apps};

/// Whose files a model is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Keeper {
    /// The Hugging Face cache, into which a [`Hub`] downloads.
    Cache,
    /// Ollama's.
    Ollama,
    /// LM Studio's.
    LmStudio,
}

impl fmt::Display for Keeper {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["cache", "Ollama", "LM Studio"][*self as usize])
    }
}

/// A model on this machine, or a drafter that has a repository of its own.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Stored {
    /// What opens it.
    pub name: String,
    /// Whose files it is in.
    pub keeper: Keeper,
    /// Those of its own files, without its drafter or tower.
    pub bytes: u64,
    /// The file or folder to open.
    pub path: PathBuf,
    files: Vec<PathBuf>,
}

/// What the header of a [`Stored`] says.
#[non_exhaustive]
pub enum Use {
    /// A model, with the name of the drafter that `auto` finds for it without a download.
    Model(Option<String>),
    /// A drafter.
    Drafter,
    /// Neither runs here, for this reason.
    Unusable(HubError),
}

impl Stored {
    fn new(name: String, keeper: Keeper, path: PathBuf, files: Vec<PathBuf>) -> Stored {
        let bytes = files.iter().filter_map(|file| file.metadata().ok()).map(|own| own.len()).sum();
        Stored { name, keeper, bytes, path, files }
    }
}

impl Hub {
    /// Everything in the cache, and then all that Ollama and LM Studio have. It opens no model.
    pub fn stored(&self) -> Vec<Stored> {
        let cached = repositories(&self.cache).into_iter().flat_map(|own| self.stored_of(&own));
        let theirs = apps::all()
            .into_iter()
            .map(|own| Stored::new(own.name, own.keeper, own.files[0].clone(), own.files));
        cached.chain(theirs).collect()
    }

    /// Reads its header, and those of any drafters.
    pub fn use_of(&self, stored: &Stored) -> Use {
        let quiet = self.clone().offline(true).on_event(|_| ());
        let look = || -> Result<Use> {
            let model = match stored.keeper {
                Keeper::Cache => quiet.checkpoint(&stored.name, Extent::Whole)?,
                _ => Checkpoint::open(&stored.path)?.into(),
            };
            if matches!(Kind::of(&model), Kind::BlockDrafter | Kind::Mtp) {
                return Ok(Use::Drafter);
            }
            ModelConfig::read(&model)?;
            let drafter = quiet.drafters(&DraftChoice::default(), &model)?.neural;
            Ok(Use::Model(drafter.map(|own| self.id_of(Path::new(&own.name)).unwrap_or(own.name))))
        };
        look().unwrap_or_else(Use::Unusable)
    }

    /// Deletes a model from the cache, and returns the bytes that this frees. Its whole repository goes with the
    /// last model there. Another program's model is refused.
    pub fn remove(&self, name: &str) -> Result<u64> {
        let id = self.parse(name)?.filter(|id| root_of(&self.cache, &id.repository).is_dir());
        let Some(id) = id else {
            return Err(no_match(match apps::find(name) {
                Some(own) => format!("{name} belongs to {0}; remove it with {0}", own.keeper),
                None => format!("{name} is not in the cache"),
            }));
        };
        let (root, mut others) =
            (root_of(&self.cache, &id.repository), self.stored_of(&id.repository));
        let mut meant = Vec::from_iter(others.extract_if(.., |own| own.name == name));
        if meant.is_empty() && id != Id::of(&id.repository) {
            let opened =
                self.clone().offline(true).on_event(|_| ()).checkpoint(name, Extent::Whole);
            let path = opened.map(|model| PathBuf::from(model.name())).unwrap_or_default();
            meant.extend(others.extract_if(.., |own| own.path == path));
        } else if meant.is_empty() && others.len() <= 1 {
            meant.append(&mut others);
        }
        if meant.is_empty() && (!others.is_empty() || id != Id::of(&id.repository)) {
            let names = Vec::from_iter(others.iter().map(|own| &*own.name)).join(", ");
            return Err(no_match(format!(
                "{name} names no one model in the cache, which has: {names}"
            )));
        }
        let before = bytes_in(&root);
        if others.is_empty() {
            fs::remove_dir_all(&root).map_err(on_disk(&root))?;
        } else {
            remove_files(&root, &meant[0].files)?;
        }
        Ok(before.saturating_sub(bytes_in(&root)))
    }

    /// The whole models among a repository's cached files. Side files count only where they are alone.
    fn stored_of(&self, repository: &str) -> Vec<Stored> {
        let main = Snapshot::all_of(&self.cache, &Id::of(repository));
        let mut commits =
            Vec::from_iter(main.iter().map(|own| own.path("")).filter(|own| own.is_dir()));
        let reached = commits.len();
        let all = entries(&root_of(&self.cache, repository).join("snapshots"));
        commits.extend(Vec::from_iter(all.into_iter().filter(|own| !commits.contains(own))));
        let (mut models, mut sides) = (Vec::<Stored>::new(), Vec::new());
        for (index, commit) in commits.iter().enumerate() {
            let (names, paths) = (files_in(commit), |names: &[String]| {
                Vec::from_iter(names.iter().map(|own| commit.join(own)))
            });
            let name = |tag: String, known: &[Stored]| {
                let is_latest = index < reached
                    && known.iter().all(|own| own.name != format!("{repository}{tag}"));
                let revision = commit
                    .file_name()
                    .filter(|_| !is_latest)
                    .map(|own| format!("@{}", own.display()));
                format!("{repository}{}{tag}", revision.unwrap_or_default())
            };
            let has = |file: &str| names.iter().any(|own| own == file);
            if has(USUAL_FILES[0]) && (has(WEIGHTS) || has(INDEX)) {
                let own = Vec::from_iter(
                    names
                        .iter()
                        .filter(|own| own.ends_with(".safetensors") && !own.contains('/'))
                        .cloned(),
                );
                let own = [own, Vec::from_iter(has(INDEX).then(|| INDEX.to_owned()))].concat();
                models.push(Stored::new(
                    name(String::new(), &models),
                    Keeper::Cache,
                    commit.clone(),
                    paths(&own),
                ));
            }
            for gguf in Gguf::among(&names)
                .into_iter()
                .filter(|own| own.files().iter().all(|file| has(file)))
            {
                let (list, files) = (
                    if Kind::by_name(gguf.stem) == Kind::Model { &mut models } else { &mut sides },
                    paths(&gguf.files()),
                );
                list.push(Stored::new(
                    name(format!(":{}", gguf.stem), list),
                    Keeper::Cache,
                    files[0].clone(),
                    files,
                ));
            }
        }
        if models.is_empty() { sides } else { models }
    }

    /// The id of a file or folder in the cache.
    fn id_of(&self, path: &Path) -> Option<String> {
        let mut steps =
            path.strip_prefix(&self.cache).ok()?.iter().map(|step| step.to_string_lossy());
        let repository = steps.next()?.strip_prefix("models--")?.replacen("--", "/", 1);
        let file = Vec::from_iter(steps.skip(2)).join("/");
        Some(
            Gguf::of(&file)
                .map_or(repository.clone(), |gguf| format!("{repository}:{}", gguf.stem)),
        )
    }
}

/// What the files below a folder take themselves. A symbolic link counts for nothing, and hard ones once.
fn bytes_in(folder: &Path) -> u64 {
    let sizes = files_in(folder).into_iter().map(|name| folder.join(name)).filter_map(|path| {
        let found = path.symlink_metadata().ok().filter(fs::Metadata::is_file)?;
        Some((get_file_id(path).ok()?, found.len()))
    });
    HashMap::<_, _>::from_iter(sizes).values().sum()
}

/// Removes files of a commit, and the repository's blobs that only they led to, by either kind of link.
fn remove_files(root: &Path, files: &[PathBuf]) -> Result<()> {
    let ends: HashSet<_> = files.iter().filter_map(|file| get_file_id(file).ok()).collect();
    files.iter().try_for_each(|file| fs::remove_file(file).map_err(on_disk(file)))?;
    let snapshots = root.join("snapshots");
    let kept = files_in(&snapshots).into_iter().map(|name| get_file_id(snapshots.join(name)));
    let kept: HashSet<_> = kept.flatten().collect();
    let is_orphan = |blob: &PathBuf| {
        get_file_id(blob).is_ok_and(|end| ends.contains(&end) && !kept.contains(&end))
    };
    entries(&root.join("blobs"))
        .into_iter()
        .filter(is_orphan)
        .try_for_each(|blob| fs::remove_file(&blob).map_err(on_disk(&blob)))
}

#[test]
fn a_blob_goes_with_its_last_hard_link() {
    let root = tempfile::tempdir().unwrap();
    let [blob, first, second] =
        ["blobs/b", "snapshots/1/m", "snapshots/2/m"].map(|name| root.path().join(name));
    crate::cache::write(&blob, &[0; 100]).unwrap();
    for link in [&first, &second] {
        crate::cache::make_folder_for(link).unwrap();
        fs::hard_link(&blob, link).unwrap();
    }
    assert_eq!(bytes_in(root.path()), 100);
    remove_files(root.path(), &[first]).unwrap();
    assert!(blob.exists());
    remove_files(root.path(), &[second]).unwrap();
    assert_eq!(bytes_in(root.path()), 0);
}
