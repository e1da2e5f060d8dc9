//! A fixture in memory, for a test to alter and open. The drafters' tests use it too.

use std::fs;

use blockdraft_formats::Checkpoint;
use blockdraft_testkit::{GgufWriter, fixture};
use serde_json::{Map, Value, json};
use tempfile::TempDir;

#[derive(Clone)]
pub(crate) struct Stored {
    pub(crate) name: String,
    pub(crate) kind: String,
    pub(crate) shape: Vec<usize>,
    pub(crate) bytes: Vec<u8>,
}

#[derive(Clone)]
pub(crate) struct Rewrite {
    is_gguf: bool,
    /// A GGUF's metadata, or a `config.json`.
    pub(crate) keys: Value,
    /// Other JSON files of a safetensors folder.
    pub(crate) beside: Vec<(&'static str, Value)>,
    pub(crate) tensors: Vec<Stored>,
}

impl Rewrite {
    pub(crate) fn of(name: &str) -> Rewrite {
        let checkpoint = Checkpoint::open(fixture(name)).unwrap();
        let config = checkpoint.config().unwrap();
        let keys = config.entries().map(|(key, value)| (key.to_owned(), value.clone()));
        let tensors = checkpoint.tensors().map(|tensor| Stored {
            name: tensor.name().to_owned(),
            kind: tensor.type_name().to_owned(),
            shape: tensor.shape().to_vec(),
            bytes: tensor.to_bytes().unwrap(),
        });
        Rewrite {
            is_gguf: checkpoint.is_gguf(),
            keys: Value::Object(keys.collect()),
            beside: Vec::new(),
            tensors: tensors.collect(),
        }
    }

    /// Sets the key at a path with slashes. A null removes it.
    pub(crate) fn with(mut self, path: &str, value: Value) -> Rewrite {
        *path.split('/').fold(&mut self.keys, |keys, key| &mut keys[key]) = value;
        self
    }

    /// The same, for each entry of an object.
    #[allow(dead_code, reason = "the drafters' tests do without it")]
    pub(crate) fn with_all(self, keys: &Value) -> Rewrite {
        let keys = keys.as_object().unwrap().iter();
        keys.fold(self, |files, (path, value)| files.with(path, value.clone()))
    }

    pub(crate) fn tensor(&mut self, name: &str) -> &mut Stored {
        let found = self.tensors.iter_mut().find(|tensor| tensor.name == name);
        found.unwrap_or_else(|| panic!("no tensor {name}"))
    }

    /// Adds a tensor at the end, in place of any of that name.
    pub(crate) fn put(&mut self, name: &str, kind: &str, shape: &[usize], bytes: Vec<u8>) {
        self.tensors.retain(|tensor| tensor.name != name);
        let (name, kind) = (name.to_owned(), kind.to_owned());
        self.tensors.push(Stored { name, kind, shape: shape.to_vec(), bytes });
    }

    pub(crate) fn put_floats(&mut self, name: &str, shape: &[usize], values: &[f32]) {
        self.put(name, "F32", shape, values.iter().flat_map(|value| value.to_le_bytes()).collect());
    }

    pub(crate) fn open(&self) -> Checkpoint {
        self.open_after(|_| {})
    }

    /// Lets `edit` alter the file's bytes first. A GGUF is named as Ollama names one.
    pub(crate) fn open_after(&self, edit: impl FnOnce(&mut [u8])) -> Checkpoint {
        let folder = TempDir::new().unwrap();
        let (name, mut bytes) = match self.is_gguf {
            true => ("sha256-0123", self.gguf()),
            false => ("model.safetensors", self.safetensors()),
        };
        edit(&mut bytes);
        fs::write(folder.path().join(name), bytes).unwrap();
        for (name, value) in self.beside.iter().chain([&("config.json", self.keys.clone())]) {
            fs::write(folder.path().join(name), value.to_string()).unwrap();
        }
        Checkpoint::open(folder.path().join(name)).unwrap()
    }

    fn safetensors(&self) -> Vec<u8> {
        let (mut header, mut data) = (Map::new(), Vec::new());
        for Stored { name, kind, shape, bytes } in &self.tensors {
            let offsets = [data.len(), data.len() + bytes.len()];
            header.insert(
                name.clone(),
                json!({ "dtype": kind, "shape": shape, "data_offsets": offsets }),
            );
            data.extend_from_slice(bytes);
        }
        let header = Value::Object(header).to_string();
        [&(header.len() as u64).to_le_bytes()[..], header.as_bytes(), &data].concat()
    }

    fn gguf(&self) -> Vec<u8> {
        const TYPES: [(&str, u32); 8] = [
            ("F32", 0),
            ("F16", 1),
            ("Q8_0", 8),
            ("I64", 27),
            ("BF16", 30),
            ("TQ1_0", 34),
            ("TQ2_0", 35),
            ("F8_E4M3", 43),
        ];
        let mut writer = GgufWriter::default();
        for (key, value) in
            self.keys.as_object().unwrap().iter().filter(|(_, value)| !value.is_null())
        {
            let (kind, bytes) = encode(value);
            writer = writer.raw(key, kind, &bytes);
        }
        for Stored { name, kind, shape, bytes } in &self.tensors {
            let kind = TYPES.iter().find(|known| known.0 == kind).unwrap().1;
            let shape = Vec::from_iter(shape.iter().map(|&len| len as u64));
            writer = writer.tensor(name, kind, &shape, bytes);
        }
        writer.finish(3)
    }
}

/// A value's GGUF type and bytes.
fn encode(value: &Value) -> (u32, Vec<u8>) {
    let length = |len: usize| (len as u64).to_le_bytes();
    match value {
        Value::Bool(flag) => (7, vec![u8::from(*flag)]),
        Value::Number(number) => match number.as_i64() {
            Some(whole) if whole > i32::MAX.into() => (11, whole.to_le_bytes().to_vec()),
            Some(whole) => (5, (whole as i32).to_le_bytes().to_vec()),
            None => (6, (number.as_f64().unwrap() as f32).to_le_bytes().to_vec()),
        },
        Value::String(text) => (8, [&length(text.len()), text.as_bytes()].concat()),
        Value::Array(items) => {
            let (kinds, items): (Vec<u32>, Vec<_>) = items.iter().map(encode).unzip();
            let kind = kinds.first().unwrap_or(&5).to_le_bytes();
            (9, [&kind[..], &length(items.len()), &items.concat()].concat())
        }
        _ => panic!("a GGUF cannot hold {value}"),
    }
}
