//! Guessing what a mistyped word or path was meant to be.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use clap::builder::{PossibleValue, TypedValueParser};

use crate::hub::hub;

/// The words of `--draft` that name no file.
const DRAFTERS: [&str; 5] = ["auto", "none", "lookup", "mtp", "bundled"];

/// The candidate that is a few slips from `typed`, or else the only one that starts with it.
pub(crate) fn closest<T: AsRef<str>>(
    typed: &str,
    candidates: impl IntoIterator<Item = T>,
) -> Option<T> {
    let typed = typed.to_lowercase();
    let most_slips = (typed.chars().count() / 4).clamp(1, 3);
    let slips = |own: &T| strsim::osa_distance(&typed, &own.as_ref().to_lowercase());
    let (near, mut far): (Vec<_>, Vec<_>) =
        candidates.into_iter().partition(|own| slips(own) <= most_slips);
    far.retain(|own| own.as_ref().to_lowercase().starts_with(&typed));
    near.into_iter().min_by_key(slips).or(far.pop().filter(|_| far.is_empty()))
}

/// The path that exists, and whose every step is the closest to that of `typed`.
pub(crate) fn closest_path(typed: &Path) -> Option<PathBuf> {
    typed.components().try_fold(PathBuf::new(), |found, step| {
        if found.join(step).exists() {
            return Some(found.join(step));
        }
        let entries = Path::new(".").join(&found).read_dir().ok()?.flatten();
        let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
        Some(found.join(closest(step.as_os_str().to_str()?, names)?))
    })
}

/// For an error that names one of the program's arguments, or its default model, as something that is not there.
pub(crate) fn after(message: &str) -> Option<String> {
    let arguments = std::env::args_os().skip(2).chain(std::env::var_os("BLOCKDRAFT_MODEL"));
    let arguments = Vec::from_iter(arguments.filter_map(|own| own.into_string().ok()));
    let values = arguments.iter().map(|own| {
        own.strip_prefix("--").map_or(&own[..], |flag| flag.split_once('=').map_or("", |own| own.1))
    });
    let words = Vec::from_iter(message.split([' ', ';']).map(|word| word.trim_end_matches(':')));
    let is_named = |value: &&str| {
        value.len() > 2 && (words.contains(value) || value.contains(' ') && message.contains(value))
    };
    let is_missing = ["No such file", "cannot find", "is not a path", "is not in the cache"]
        .iter()
        .any(|own| message.contains(own));
    let mut typed = values
        .flat_map(|value| value.split('+'))
        .filter(is_named)
        .filter(|own| is_missing && !Path::new(own).exists());
    typed.find_map(|typed| {
        let names =
            hub().stored().into_iter().map(|own| own.name).chain(DRAFTERS.map(String::from));
        let path = closest_path(Path::new(typed)).map(|path| path.display().to_string());
        path.or_else(|| closest(typed, names)).filter(|meant| meant != typed)
    })
}

/// A flag's parser, whose usual `names` are suggested after a slip and offered by completions.
#[derive(Clone)]
pub(crate) struct OneOf<T> {
    pub(crate) names: &'static [&'static str],
    pub(crate) parse: fn(&str) -> Result<T>,
}

impl<T: Clone + Send + Sync + 'static> TypedValueParser for OneOf<T> {
    type Value = T;

    fn parse_ref(
        &self,
        command: &clap::Command,
        arg: Option<&clap::Arg>,
        value: &OsStr,
    ) -> Result<T, clap::Error> {
        let OneOf { names, parse } = self.clone();
        let parse = move |text: &str| {
            parse(text).map_err(|error| {
                match closest(text, names).filter(|&&meant| meant != text) {
                    Some(meant) => anyhow!("{error}; did you mean {meant}?"),
                    None => error,
                }
            })
        };
        parse.parse_ref(command, arg, value)
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(self.names.iter().map(PossibleValue::new)))
    }
}

#[cfg(test)]
#[test]
fn only_a_near_miss_or_a_clear_start_is_suggested() {
    let names = ["lookup", "model-Q4_K_M.gguf", "model-Q8_0.gguf", "cuda"];
    for (typed, meant) in [
        ("lokup", Some("lookup")),
        ("CUAD", Some("cuda")),
        ("model-q4km.gguf", Some("model-Q4_K_M.gguf")),
        ("model-Q8", Some("model-Q8_0.gguf")),
        ("model", None),
        ("tpu", None),
    ] {
        assert_eq!(closest(typed, names), meant, "{typed}");
    }
}
