//! A choice of drafters becomes their files.

use blockdraft_draft::has_mtp;

use crate::draft_choice::{AUTO, NONE};
use crate::error::Result;
use crate::{Companion, DraftChoice, Hub, Model, bundled};

/// What guesses for a model.
#[non_exhaustive]
pub struct Drafters {
    /// The one with weights.
    pub neural: Option<Drafter>,
    /// A second one, if two were named.
    pub rival: Option<Drafter>,
    /// Whether the lookup guesses too.
    pub lookup: bool,
    /// Whether nobody named them, so that they may give way where the model runs only without them.
    pub is_optional: bool,
}

/// A drafter with weights.
#[non_exhaustive]
pub struct Drafter {
    /// What names it in a [`DraftChoice`].
    pub name: String,
    /// None for the model's own MTP head.
    pub checkpoint: Option<Model>,
}

impl Drafters {
    /// Their names in a [`DraftChoice`], the lookup's last.
    pub fn names(&self) -> Vec<String> {
        let neural = self.neural.iter().chain(&self.rival).map(|drafter| drafter.name.clone());
        neural.chain(self.lookup.then(|| DraftChoice::LOOKUP.to_owned())).collect()
    }
}

impl Hub {
    /// Opens the drafters of `choice` for `target`. `auto` takes the [`bundled`] drafter for the model
    /// that it was trained for, and else what [`find_drafter`](Self::find_drafter) finds.
    pub fn drafters(&self, choice: &DraftChoice, target: &Model) -> Result<Drafters> {
        let mut found = Vec::new();
        for name in [&choice.neural].into_iter().chain(&choice.rival) {
            found.extend(self.neural(name, target)?);
        }
        // `auto` may have found the one that was named.
        found.dedup_by(|one, other| one.name == other.name);
        let mut found = found.into_iter();
        Ok(Drafters {
            neural: found.next(),
            rival: found.next(),
            lookup: choice.lookup,
            is_optional: choice.neural == AUTO && choice.rival.is_none(),
        })
    }

    fn neural(&self, name: &str, target: &Model) -> Result<Option<Drafter>> {
        let checkpoint = match name {
            NONE => return Ok(None),
            AUTO if bundled::was_trained_for(target)? => return self.neural(bundled::NAME, target),
            AUTO => return Ok(self.find_drafter(target).map(found)),
            DraftChoice::MTP if has_mtp(target) => None,
            // With no head anywhere, loading the target's own says what is missing.
            DraftChoice::MTP => self.find_mtp(target).and_then(Companion::apart),
            named => Some(self.drafter(named, target)?),
        };
        Ok(Some(Drafter { name: name.to_owned(), checkpoint }))
    }
}

fn found(drafter: Companion) -> Drafter {
    let checkpoint = drafter.apart();
    let name = checkpoint.as_ref().map_or(DraftChoice::MTP.to_owned(), Model::label);
    Drafter { name, checkpoint }
}
