//! One view over the files of a model.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;

use crate::error::{Result, invalid, unreadable};
use crate::file::File;
use crate::tensor::Entry;
use crate::{Fields, FormatError, Tensor, gguf, locate, safetensors};

/// The JSON files of a safetensors folder that are read when it is opened.
const SETTINGS: [&str; 6] = [
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "processor_config.json",
    "preprocessor_config.json",
];

/// A model's tensors and settings.
#[derive(Default)]
pub struct Checkpoint {
    name: String,
    /// Where a safetensors checkpoint's other files are. A GGUF has none.
    folder: Option<PathBuf>,
    files: Vec<Arc<File>>,
    tensors: Vec<(usize, Entry)>,
    by_name: HashMap<String, usize>,
    /// GGUF metadata, or those of `SETTINGS` that exist, each with the file's path.
    settings: HashMap<&'static str, (String, Value)>,
}

impl Checkpoint {
    /// Opens a GGUF file (any part of a split one), a safetensors file, or a folder. A folder that
    /// holds both kinds opens as safetensors.
    ///
    /// Only the headers are read here. The files stay open, and a tensor is read when it is asked
    /// for, which is an error if its file has been cut short meanwhile.
    pub fn open(path: impl AsRef<Path>) -> Result<Checkpoint> {
        let path = path.as_ref();
        let is_folder = path.metadata().map_err(unreadable(path))?.is_dir();
        let folder = if is_folder { path } else { path.parent().unwrap_or(path) };
        let mut paths = if is_folder { locate::weights_in(path)? } else { vec![path.to_owned()] };
        let first = File::open(&paths[0])?;
        let mut checkpoint =
            Checkpoint { name: path.display().to_string(), ..Checkpoint::default() };
        if holds_gguf(&first)? {
            checkpoint.read_gguf(first, &paths[0])?;
        } else {
            if !is_folder {
                paths = locate::with_other_shards(path, folder)?;
            }
            checkpoint.read_safetensors(&paths, folder)?;
        }
        Ok(checkpoint)
    }

    /// Opens a GGUF file that is built into the program. Messages call it `name`.
    pub fn from_static(name: &str, bytes: &'static [u8]) -> Result<Checkpoint> {
        let mut checkpoint = Checkpoint { name: name.to_owned(), ..Checkpoint::default() };
        checkpoint.add_gguf(File::from_static(name, bytes)?)?;
        Ok(checkpoint)
    }

    /// The path that was opened.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether this is a GGUF, not safetensors.
    pub fn is_gguf(&self) -> bool {
        self.folder.is_none()
    }

    /// A GGUF's metadata, or the `config.json` beside safetensors.
    pub fn config(&self) -> Result<Fields<'_>> {
        let missing = || {
            invalid(
                &self.name,
                "safetensors weights need a config.json beside them, and there is none",
            )
        };
        self.settings("config.json").ok_or_else(missing)
    }

    /// A safetensors folder's `generation_config.json`, `tokenizer_config.json`,
    /// `special_tokens_map.json`, `processor_config.json` or `preprocessor_config.json`, if it has
    /// that file.
    pub fn settings(&self, file_name: &str) -> Option<Fields<'_>> {
        self.settings.get(file_name).map(|(file, object)| Fields::new(file, object))
    }

    /// The path and contents of a text file in a safetensors folder, if it has that file.
    pub fn text_file(&self, file_name: &str) -> Result<Option<(String, String)>> {
        self.beside(file_name)?.map(|file| Ok((file.name.clone(), file.text()?))).transpose()
    }

    /// Whether a safetensors folder has a file of this name.
    pub fn has_file(&self, file_name: &str) -> bool {
        self.path_of(file_name).is_some()
    }

    /// Every tensor, in file order.
    pub fn tensors(&self) -> impl ExactSizeIterator<Item = Tensor<'_>> {
        self.tensors.iter().map(|entry| self.view(entry))
    }

    /// The tensor called `name`. A `weight_packed`, as compressed-tensors has, also answers to `weight`.
    pub fn tensor(&self, name: &str) -> Result<Tensor<'_>> {
        let missing =
            || FormatError::MissingTensor { file: self.name.clone(), tensor: name.to_owned() };
        Ok(self.view(&self.tensors[self.index_of(name).ok_or_else(missing)?]))
    }

    /// Whether there is a tensor called `name`.
    pub fn has_tensor(&self, name: &str) -> bool {
        self.index_of(name).is_some()
    }

    fn index_of(&self, name: &str) -> Option<usize> {
        self.by_name.get(name).or_else(|| self.by_name.get(&format!("{name}_packed"))).copied()
    }

    fn view<'a>(&'a self, (file, entry): &'a (usize, Entry)) -> Tensor<'a> {
        Tensor { entry, file: &self.files[*file] }
    }

    /// A dangling link counts as present, so that opening it is an error.
    fn path_of(&self, file_name: &str) -> Option<PathBuf> {
        Some(self.folder.as_ref()?.join(file_name)).filter(|path| path.symlink_metadata().is_ok())
    }

    fn beside(&self, file_name: &str) -> Result<Option<File>> {
        self.path_of(file_name).map(|path| File::open(&path)).transpose()
    }

    fn read_safetensors(&mut self, paths: &[PathBuf], folder: &Path) -> Result<()> {
        self.folder = Some(folder.to_owned());
        for path in paths {
            let file = File::open(path)?;
            if holds_gguf(&file)? {
                return Err(invalid(&file.name, "it is a GGUF file among safetensors shards"));
            }
            self.add(safetensors::parse(&file)?, file)?;
        }
        for file_name in SETTINGS {
            if let Some(file) = self.beside(file_name)? {
                self.settings.insert(file_name, (file.name.clone(), file.json()?));
            }
        }
        Ok(())
    }

    fn read_gguf(&mut self, file: File, path: &Path) -> Result<()> {
        self.add_gguf(file)?;
        let count = self.config()?.get("split.count")?.unwrap_or(1);
        if count > 1 {
            // Start again from the first part, which holds the metadata.
            *self = Checkpoint { name: std::mem::take(&mut self.name), ..Checkpoint::default() };
            for part in locate::parts_of(path, count)? {
                self.add_gguf(File::open(&part)?)?;
            }
            let (config, found) = (self.config()?, self.tensors.len());
            if config.get("split.tensors.count")?.is_some_and(|listed: usize| listed != found) {
                return Err(config
                    .refuse("split.tensors.count", format!("{found}, the number in its parts")));
            }
        }
        Ok(())
    }

    fn add_gguf(&mut self, file: File) -> Result<()> {
        if !holds_gguf(&file)? {
            return Err(invalid(&file.name, "it is not a GGUF file"));
        }
        let (metadata, entries) = gguf::parse(&file)?;
        self.settings.entry("config.json").or_insert((file.name.clone(), metadata));
        self.add(entries, file)
    }

    fn add(&mut self, entries: Vec<Entry>, file: File) -> Result<()> {
        for entry in entries {
            if self.by_name.insert(entry.name.clone(), self.tensors.len()).is_some() {
                return Err(invalid(
                    &file.name,
                    format!("the tensor `{}` occurs twice", entry.name),
                ));
            }
            self.tensors.push((self.files.len(), entry));
        }
        self.files.push(Arc::new(file));
        Ok(())
    }
}

/// Tells GGUF from safetensors by content, and refuses a file whose name says otherwise.
fn holds_gguf(file: &File) -> Result<bool> {
    let cause = match (file.is_gguf(), file.is_safetensors()) {
        (true, _) if file.name.ends_with(".safetensors") => {
            "it holds GGUF data, not safetensors; rename it to end in .gguf"
        }
        (false, true) if file.name.ends_with(".gguf") => {
            "it holds safetensors data, not GGUF; rename it to end in .safetensors"
        }
        (false, false) => "it is neither a GGUF nor a safetensors file",
        (is_gguf, _) => return Ok(is_gguf),
    };
    Err(invalid(&file.name, cause))
}
