//! The dependency rules of docs/architecture.md.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xshell::{Shell, cmd};

/// A crate may depend only on those before it, so none before `cpu` can name a device.
const ORDER: &[&str] = &[
    "system",
    "parallel",
    "verify",
    "quant",
    "formats",
    "kv",
    "backend",
    "models",
    "draft",
    "conformance",
    "text",
    "bundled-1",
    "bundled-2",
    "hub",
    "decode",
    "cpu",
    "cuda",
    "runtime",
    "server",
    "cli",
];
/// `runtime` only loads and composes. What would take it past this belongs in a crate below.
const MOST_RUNTIME_LINES: usize = 1200;
/// These crates pull in none of `HEAVY`, even indirectly.
const LIGHT: &[&str] = &["system", "parallel", "verify", "quant", "formats", "kv"];
const HEAVY: &[&str] = &[
    "splintr",
    "tokenizers",
    "minijinja",
    "hf-hub",
    "reqwest",
    "hyper",
    "ureq",
    "tokio",
    "cudarc",
];

pub(crate) fn check(sh: &Shell, metadata: &Value) -> Result<()> {
    for package in metadata["packages"]
        .as_array()
        .into_iter()
        .flatten()
        .filter(|package| package["publish"].is_null())
    {
        let name = package["name"].as_str().unwrap_or_default();
        let layer = name.trim_start_matches("blockdraft-");
        let dependencies = package["dependencies"]
            .as_array()
            .into_iter()
            .flatten()
            .filter(|dependency| dependency["kind"] != "dev");
        dependencies
            .filter_map(|dependency| dependency["name"].as_str())
            .try_for_each(|dependency| allow(layer, dependency))?;
        let has_example = package["targets"]
            .as_array()
            .into_iter()
            .flatten()
            .any(|target| target["kind"][0] == "example");
        ensure!(has_example || layer == "cli", "{name} has no example");
        if LIGHT.contains(&layer) {
            let tree = cmd!(sh, "cargo tree --package {name} --edges normal,build --prefix none")
                .read()?;
            for pulled in tree.lines().filter_map(|line| line.split(' ').next()) {
                ensure!(!HEAVY.contains(&pulled), "{name} must not pull in {pulled}");
            }
        }
    }
    let lines = lines_in(sh, Path::new("crates/runtime/src"))?;
    ensure!(
        lines < MOST_RUNTIME_LINES,
        "runtime has {lines} lines; keep it under {MOST_RUNTIME_LINES}"
    );
    Ok(())
}

fn lines_in(sh: &Shell, path: &Path) -> Result<usize> {
    if path.extension().is_some() {
        return Ok(sh.read_file(path)?.lines().count());
    }
    sh.read_dir(path)?.iter().map(|entry| lines_in(sh, entry)).sum()
}

fn allow(layer: &str, dependency: &str) -> Result<()> {
    let place = |layer: &str| {
        ORDER
            .iter()
            .position(|&known| known == layer)
            .with_context(|| format!("{layer} has no place in the order of crates"))
    };
    ensure!(
        dependency != "anyhow" || layer == "cli",
        "{layer} is a library, so it returns typed errors, not anyhow's"
    );
    if let Some(below) = dependency.strip_prefix("blockdraft-") {
        ensure!(
            place(below)? < place(layer)?,
            "{layer} must not depend on {below}, which comes after it"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::allow;

    #[test]
    fn each_rule_refuses_its_breach() {
        assert!(allow("runtime", "blockdraft-cpu").is_ok() && allow("cli", "anyhow").is_ok());
        for (layer, dependency) in [
            ("quant", "blockdraft-formats"),
            ("models", "blockdraft-cpu"),
            ("decode", "blockdraft-cuda"),
            ("kv", "anyhow"),
            ("new", "blockdraft-kv"),
        ] {
            assert!(allow(layer, dependency).is_err(), "{layer} on {dependency}");
        }
    }
}
