//! The models that Ollama and LM Studio have downloaded. Their files are only ever read.

use std::path::{Path, PathBuf};
use std::{env, fs};

use serde_json::Value;

use crate::Keeper;
use crate::cache::files_in;
use crate::kind::Kind;
use crate::names::{Gguf, stays_inside};
use crate::nearby::entries;

/// Where Ollama's service keeps its models on Linux, under a user of its own.
const OLLAMA_SERVICE: &str = "/usr/share/ollama/.ollama/models";
/// Ollama leaves these out of a name: its own registry, and then its own library.
const OLLAMA_DEFAULTS: [&str; 2] = ["registry.ollama.ai/", "library/"];

pub(crate) struct AppModel {
    pub(crate) name: String,
    pub(crate) keeper: Keeper,
    /// The first is the one to open.
    pub(crate) files: Vec<PathBuf>,
    /// Ollama names no file, so its tower cannot be found beside the model.
    pub(crate) tower: Option<PathBuf>,
}

pub(crate) fn all() -> Vec<AppModel> {
    let home = env::home_dir();
    let ollama = match env::var_os("OLLAMA_MODELS").filter(|folder| !folder.is_empty()) {
        Some(folder) => vec![folder.into()],
        None => home
            .iter()
            .map(|home| home.join(".ollama/models"))
            .chain([OLLAMA_SERVICE.into()])
            .collect(),
    };
    let studio = home.into_iter().flat_map(|home| of_lm_studio(&lm_studio_folder(&home)));
    ollama.iter().flat_map(|folder| of_ollama(folder)).chain(studio).collect()
}

/// As Ollama does, it ignores case and takes a missing tag for `latest`.
pub(crate) fn find(name: &str) -> Option<AppModel> {
    let is_meant = |own: &str| {
        [name, &format!("{name}:latest")].iter().any(|name| own.eq_ignore_ascii_case(name))
    };
    all().into_iter().find(|model| is_meant(&model.name))
}

fn json_at(path: &Path) -> Option<Value> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

/// A manifest lies at `host/namespace/model/tag`, and lists layers that lie in `blobs` by their digests.
fn of_ollama(folder: &Path) -> Vec<AppModel> {
    let manifests = folder.join("manifests");
    let read = |place: String| {
        let manifest = json_at(&manifests.join(&place))?;
        let blob = |kind: &str| {
            let kind = format!("application/vnd.ollama.image.{kind}");
            let layer =
                manifest["layers"].as_array()?.iter().find(|own| own["mediaType"] == kind)?;
            let file = Some(layer["digest"].as_str()?.replace(':', "-"))
                .filter(|own| stays_inside(own))?;
            Some(folder.join("blobs").join(file)).filter(|path| path.is_file())
        };
        let (model, tag) = place.rsplit_once('/')?;
        let [registry, library] = OLLAMA_DEFAULTS;
        let short =
            model.strip_prefix(registry).map(|rest| rest.strip_prefix(library).unwrap_or(rest));
        let name = format!("{}:{tag}", short.unwrap_or(model));
        Some(AppModel {
            name,
            keeper: Keeper::Ollama,
            files: vec![blob("model")?],
            tower: blob("projector"),
        })
    };
    files_in(&manifests).into_iter().filter_map(read).collect()
}

/// A file in the user's home may move LM Studio's own, and its settings may move the models.
fn lm_studio_folder(home: &Path) -> PathBuf {
    let pointed =
        fs::read_to_string(home.join(".lmstudio-home-pointer")).map(|text| text.trim().into());
    let mut places =
        pointed.into_iter().chain([".lmstudio", ".cache/lm-studio"].map(|own| home.join(own)));
    let own =
        places.find(|place: &PathBuf| place.is_dir()).unwrap_or_else(|| home.join(".lmstudio"));
    let settings = json_at(&own.join("settings.json")).unwrap_or_default();
    settings["downloadsFolder"].as_str().map_or_else(|| own.join("models"), PathBuf::from)
}

/// A model is named by its place: `publisher/repository/file.gguf`.
fn of_lm_studio(folder: &Path) -> Vec<AppModel> {
    let in_repository = |repository: &PathBuf| {
        let steps = repository.strip_prefix(folder).unwrap_or(repository).iter();
        let place = String::from_iter(steps.map(|step| format!("{}/", step.display())));
        Vec::from_iter(files_in(repository).iter().map(|file| format!("{place}{file}")))
    };
    let repositories =
        Vec::from_iter(entries(folder).iter().flat_map(|publisher| entries(publisher)));
    let names = Vec::from_iter(repositories.iter().flat_map(in_repository));
    let models =
        Gguf::among(&names).into_iter().filter(|gguf| Kind::by_name(gguf.stem) == Kind::Model);
    let describe = |files: Vec<String>| AppModel {
        files: files.iter().map(|file| folder.join(file)).collect(),
        name: files[0].clone(),
        keeper: Keeper::LmStudio,
        tower: None,
    };
    models.map(Gguf::files).map(describe).collect()
}
