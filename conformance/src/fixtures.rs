//! The tiny models that come with this crate, and their reference implementations' outputs.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use blockdraft_backend::Backend;
use safetensors::{Dtype, SafeTensors};

use crate::abilities::{has_state, has_trails};

/// The fixtures with recurrent layers.
const RECURRENT: &str = "qwen35";
/// Those with sparse attention too.
const SPARSE: &str = "qwen4";
/// As in the `exclude` of this crate's manifest.
const SPARE: [&str; 6] = ["ministral", "qwen3moe", "smollm3", "qwen35vision", "qwen4", "qwen4exp"];

static FOLDER: OnceLock<PathBuf> = OnceLock::new();

/// Reads the tiny models from a copy of this crate's `fixtures` folder, for a program that runs on
/// another machine than built it. Call it before any check.
pub fn use_fixtures_in(folder: &Path) {
    FOLDER.get_or_init(|| folder.to_owned());
}

pub(crate) fn fixture(name: &str) -> PathBuf {
    FOLDER.get_or_init(|| Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures")).join(name)
}

/// Whether a backend has the operations that a target needs.
pub(crate) fn runs_on<B: Backend>(b: &mut B, target: &str) -> bool {
    match target.starts_with(SPARSE) {
        true => has_state(b) && has_trails(b),
        false => !target.starts_with(RECURRENT) || has_state(b),
    }
}

/// The package and gpu-check have no room for the GGUF twins of the models, which differ only in how they
/// load, nor for the models that ask nothing of a backend that another does not.
pub(crate) fn is_at_hand(name: &str) -> bool {
    let is_spare = name.ends_with(".gguf") || SPARE.contains(&name);
    !is_spare || fixture("llama/model.gguf").exists()
}

/// The bytes of a safetensors file.
pub(crate) struct Tensors(Vec<u8>);

impl Tensors {
    pub(crate) fn golden(folder: &str) -> Tensors {
        let path = fixture(folder).join("golden.safetensors");
        let bytes = std::fs::read(&path);
        Tensors(bytes.unwrap_or_else(|cause| panic!("cannot read {}: {cause}", path.display())))
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        SafeTensors::deserialize(&self.0).unwrap().tensor(name).is_ok()
    }

    pub(crate) fn floats(&self, name: &str) -> Vec<f32> {
        self.values(name, Dtype::F32, f32::from_le_bytes)
    }

    pub(crate) fn ids(&self, name: &str) -> Vec<u32> {
        self.values(name, Dtype::I64, |bytes| i64::from_le_bytes(bytes) as u32)
    }

    fn values<T, const N: usize>(&self, name: &str, dtype: Dtype, of: fn([u8; N]) -> T) -> Vec<T> {
        let file = SafeTensors::deserialize(&self.0).unwrap();
        let tensor = file.tensor(name).unwrap();
        assert_eq!(tensor.dtype(), dtype, "{name}");
        tensor.data().as_chunks().0.iter().copied().map(of).collect()
    }
}

#[test]
fn the_checkout_leaves_nothing_out() {
    assert!(is_at_hand("glimmer/mmproj.gguf"));
    assert!(runs_on(&mut blockdraft_backend::Reference, SPARSE));
}
