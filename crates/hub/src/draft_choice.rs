//! The ways to name drafters.

use std::str::FromStr;

use crate::HubError;
use crate::error::Result;

pub(crate) const AUTO: &str = "auto";
pub(crate) const NONE: &str = "none";

/// Which drafters to use, as `--draft` names them: `auto`, `none`, `lookup`, `mtp`, `bundled`, a path
/// or a hub id, and any of those with `+mtp`, `+lookup` or both. The default is `auto`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DraftChoice {
    /// `auto`, `none`, or the name of a drafter with weights.
    pub(crate) neural: String,
    /// The name of a second.
    pub(crate) rival: Option<String>,
    pub(crate) lookup: bool,
}

impl DraftChoice {
    /// The name of the lookup, which guesses from the text so far.
    pub const LOOKUP: &str = "lookup";
    /// The name of a model's MTP head.
    pub const MTP: &str = "mtp";

    /// What several names come to together. No name at all is `auto`.
    pub fn of(names: &[impl AsRef<str>]) -> Result<DraftChoice> {
        if names.is_empty() {
            return Ok(DraftChoice::default());
        }
        let names = Vec::from_iter(names.iter().flat_map(|name| parts(name.as_ref())));
        if names.contains(&NONE) && names.iter().any(|&name| name != NONE) {
            return Err(HubError::NoneWithDrafter);
        }
        let mut neurals = Vec::new();
        for &name in &names {
            if name != Self::LOOKUP && !neurals.contains(&name) {
                neurals.push(name);
            }
        }
        if neurals.len() > 2 {
            return Err(HubError::TooManyDrafters { names: neurals.join(", ") });
        }
        Ok(DraftChoice {
            neural: neurals.first().copied().unwrap_or(NONE).to_owned(),
            rival: neurals.get(1).copied().map(str::to_owned),
            lookup: names.contains(&AUTO) || names.contains(&Self::LOOKUP),
        })
    }
}

fn parts(name: &str) -> Vec<&str> {
    match name.rsplit_once('+') {
        Some((rest, last @ (DraftChoice::LOOKUP | DraftChoice::MTP))) => {
            [parts(rest), vec![last]].concat()
        }
        _ => vec![name],
    }
}

impl Default for DraftChoice {
    fn default() -> Self {
        DraftChoice { neural: AUTO.to_owned(), rival: None, lookup: true }
    }
}

impl FromStr for DraftChoice {
    type Err = HubError;

    fn from_str(name: &str) -> Result<DraftChoice> {
        DraftChoice::of(&[name])
    }
}
