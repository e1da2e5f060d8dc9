//! No crate asks which architecture a model is.

use std::fs;
use std::path::{Path, PathBuf};

/// Every architecture's name holds one of these.
const FAMILIES: [&str; 7] =
    ["llama", "smollm3", "mistral", "ministral", "qwen", "glimmer", "granite"];
/// Other programs, and a type of RoPE scaling that any architecture may have.
const OTHER_THINGS: [&str; 6] =
    ["ollama", "llama.cpp", "llama_cpp", "llamacpp", "llama-server", "\"llama3\""];

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path())
}

fn sources(path: PathBuf) -> Vec<PathBuf> {
    match path.file_name().and_then(|name| name.to_str()).unwrap() {
        "architectures" | "tests" | "tests.rs" => Vec::new(),
        // GGUF names its kinds of tokenizer after the models that first had them.
        "gguf" if path.ends_with("text/src/gguf") => Vec::new(),
        name if name.ends_with(".rs") => vec![path],
        _ => entries(&path).flat_map(sources).collect(),
    }
}

/// The lines of code that name an architecture. Comments and tests may, and so may the hub ids in the
/// table of published drafters.
fn mentions(source: &str) -> Vec<&str> {
    let mut code = source.split("#[cfg(test)]\nmod tests {").next().unwrap().lines();
    let mut found = Vec::new();
    while let Some(line) = code.next() {
        if line.contains("const PUBLISHED") {
            code.find(|line| *line == "];");
            continue;
        }
        let text = line.split("// ").next().unwrap().split("//!").next().unwrap();
        // A message has its quotes escaped.
        let text = text.to_lowercase().replace('\\', "");
        let text = OTHER_THINGS.iter().fold(text, |text, other| text.replace(other, ""));
        if FAMILIES.iter().any(|family| text.contains(family)) {
            found.push(line.trim());
        }
    }
    found
}

#[test]
fn an_architecture_is_named_only_in_its_own_folder() {
    let own = Path::new(env!("CARGO_MANIFEST_DIR"));
    let crates = entries(own.parent().unwrap());
    let files = Vec::from_iter(crates.flat_map(|path| sources(path.join("src"))));
    assert!(files.contains(&own.join("src/model.rs")));
    let mut found = Vec::new();
    for file in files {
        let source = fs::read_to_string(&file).unwrap().replace('\r', "");
        found.extend(mentions(&source).iter().map(|line| format!("{}: {line}", file.display())));
    }
    assert!(found.is_empty(), "describe these in the architecture's file:\n{}", found.join("\n"));
}

#[test]
fn the_scan_knows_every_architecture() {
    const SHARED: [&str; 5] = ["hybrid", "mixture", "mod", "pattern", "settings"];
    for file in entries(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src/architectures")) {
        let stem = file.file_stem().unwrap().to_str().unwrap();
        let is_found = !mentions(&format!("if kind == {stem:?} {{}}")).is_empty();
        assert_eq!(is_found, !SHARED.contains(&stem), "add {stem} to FAMILIES");
    }
}
