//! Which of a repository's files hold the model.

use std::collections::BTreeSet;
use std::path::{Component, Path};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

/// The files that a safetensors index names.
pub(super) fn shards(index: &Path) -> Result<BTreeSet<String>> {
    let invalid = || format!("{} has no valid weight_map", index.display());
    let json: Value = serde_json::from_slice(&std::fs::read(index)?).with_context(invalid)?;
    let names = json["weight_map"].as_object().with_context(invalid)?.values();
    names
        .map(|name| {
            name.as_str().filter(|name| stays_inside(name)).map(str::to_owned).with_context(invalid)
        })
        .collect()
}

/// The parts, in order, of the GGUF whose name ends in `tag`. With no tag: the only GGUF, else
/// Q4_K_M, else Q8_0.
pub(super) fn gguf_parts(names: &[String], tag: Option<&str>) -> Result<Vec<String>> {
    let is_model = |name: &&String| stays_inside(name) && !name.to_lowercase().contains("mmproj");
    let models: BTreeSet<_> =
        names.iter().filter(is_model).filter_map(|name| stem_and_parts(name)).collect();
    // The shortest match, so that Q4_K_M prefers x-Q4_K_M to x-UD-Q4_K_M.
    let tagged = |tag: &str| {
        models.iter().filter(|(stem, _)| ends_in_tag(stem, tag)).min_by_key(|(stem, _)| stem.len())
    };
    let chosen = match tag {
        Some(tag) => tagged(tag),
        None if models.len() == 1 => models.first(),
        None => tagged("Q4_K_M").or_else(|| tagged("Q8_0")),
    };
    ensure!(
        !models.is_empty(),
        "it holds no {}",
        if tag.is_some() { "GGUF file" } else { "safetensors or GGUF model" }
    );
    match chosen {
        Some((stem, None)) => Ok(vec![format!("{stem}.gguf")]),
        Some((stem, Some(count))) => {
            Ok((1..=*count).map(|part| format!("{stem}-{part:05}-of-{count:05}.gguf")).collect())
        }
        None => bail!(
            "{}; its GGUF files are {}",
            tag.map_or("add a tag such as :Q4_0 to choose a file".to_owned(), |tag| format!(
                "no file's name ends in {tag}"
            )),
            Vec::from_iter(models.iter().map(|model| model.0)).join(", ")
        ),
    }
}

fn stays_inside(name: &str) -> bool {
    Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
}

/// A GGUF's name without its ending, and its number of parts if it is split.
fn stem_and_parts(name: &str) -> Option<(&str, Option<u16>)> {
    let stem = name.strip_suffix(".gguf")?;
    let split = || {
        let (rest, count) = stem.rsplit_once("-of-")?;
        Some((rest.rsplit_once('-')?.0, Some(count.parse().ok().filter(|&count| count > 0)?)))
    };
    split().or(Some((stem, None)))
}

fn ends_in_tag(stem: &str, tag: &str) -> bool {
    let (stem, tag) = (stem.to_lowercase(), tag.to_lowercase());
    let before = stem.strip_suffix(tag.strip_suffix(".gguf").unwrap_or(&tag));
    before.is_some_and(|before| before.is_empty() || before.ends_with(['-', '.', '_', '/']))
}

#[cfg(test)]
mod tests {
    use blockdraft_testkit::assert_refused;

    use super::*;

    #[test]
    fn a_tag_picks_one_model_with_all_its_parts() {
        let names = [
            "m-UD-Q4_K_M.gguf",
            "m-Q4_K_M.gguf",
            "m-BF16.gguf",
            "mmproj-F16.gguf",
            "q8/m-q8_0-00002-of-00002.gguf",
            "../x-F32.gguf",
        ];
        let pick = |tag| gguf_parts(&names.map(str::to_owned), tag);
        assert_eq!(pick(None).unwrap(), ["m-Q4_K_M.gguf"]);
        assert_eq!(pick(Some("ud-q4_k_m")).unwrap(), ["m-UD-Q4_K_M.gguf"]);
        assert_eq!(
            pick(Some("Q8_0")).unwrap(),
            ["q8/m-q8_0-00001-of-00002.gguf", "q8/m-q8_0-00002-of-00002.gguf"]
        );
        for absent in ["F16", "F32", "Q4_K"] {
            assert_refused(pick(Some(absent)), &[absent, "m-BF16"]);
        }
    }
}
