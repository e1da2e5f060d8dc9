//! Telling a model from the files that lie beside it.

use blockdraft_draft::has_mtp;
use blockdraft_formats::Checkpoint;
use blockdraft_models::{ModelConfig, VisionConfig};
use blockdraft_text::{ChatTemplate, Tokenizer};

use crate::error::Result;
use crate::names::{bits, folder_and_file, words};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Model,
    BlockDrafter,
    /// An MTP head without the model.
    Mtp,
    Tower,
    /// Such as an importance matrix, or a drafter of a family that does not run here.
    Other,
}

impl Kind {
    /// A guess, which saves fetching every header. "MTP" later in a name marks a model with its head.
    pub(crate) fn by_name(name: &str) -> Kind {
        let file = folder_and_file(name).1;
        let words = words(file);
        let has = |start: &str| words.iter().any(|word| word.starts_with(start));
        match words.first().map(String::as_str) {
            _ if file.to_lowercase().contains("mmproj") => Kind::Tower,
            Some("mtp") => Kind::Mtp,
            _ if has("dflash") || has("dspark") => Kind::BlockDrafter,
            _ if has("eagle3") || (has("imatrix") && bits(file).is_none()) => Kind::Other,
            _ => Kind::Model,
        }
    }

    pub(crate) fn of(checkpoint: &Checkpoint) -> Kind {
        let setting = |key| checkpoint.config().ok()?.get::<&str>(key).ok()?;
        let is_first_layer =
            |name: &str| name.starts_with("blk.0.") || name.contains("model.layers.0.");
        let has_layers = checkpoint.tensors().any(|tensor| is_first_layer(tensor.name()));
        match (setting("general.architecture"), setting("general.type")) {
            _ if ModelConfig::is_block_drafter(checkpoint) => Kind::BlockDrafter,
            _ if has_mtp(checkpoint) && !has_layers => Kind::Mtp,
            (Some("clip"), _) => Kind::Tower,
            (Some("eagle3"), _) | (_, Some("adapter" | "imatrix")) => Kind::Other,
            _ => Kind::Model,
        }
    }
}

/// Whether `drafter` is a block drafter or an MTP head whose settings fit `target`.
pub(crate) fn drafts_for(drafter: &Checkpoint, target: &Checkpoint) -> bool {
    let sizes = |of| ModelConfig::read(of).ok().map(|all| [all.layers, all.hidden, all.vocab]);
    match Kind::of(drafter) {
        Kind::BlockDrafter => blockdraft_draft::fits(drafter, target),
        Kind::Mtp => sizes(drafter).is_some_and(|own| Some(own) == sizes(target)),
        _ => false,
    }
}

/// What a name is opened as. A drafter and a tower come with their target.
#[derive(Clone, Copy)]
pub(crate) enum Role<'a> {
    Any,
    Target,
    Drafter(&'a Checkpoint),
    Tower(&'a Checkpoint),
}

impl Role<'_> {
    /// The kinds to choose among, best first.
    pub(crate) fn kinds(self) -> &'static [Kind] {
        match self {
            Role::Any | Role::Target => &[Kind::Model],
            Role::Drafter(_) => &[Kind::BlockDrafter, Kind::Mtp, Kind::Model],
            Role::Tower(_) => &[Kind::Tower],
        }
    }

    /// Whether a file is what was wanted, so that the search can end.
    pub(crate) fn is_met_by(self, found: &Checkpoint) -> bool {
        match self {
            Role::Any | Role::Target => Kind::of(found) == Kind::Model,
            Role::Drafter(target) => Kind::of(found) == Kind::Model || drafts_for(found, target),
            Role::Tower(target) => check_tower(found, target).is_ok(),
        }
    }

    /// Refuses what the header alone shows to be unusable.
    pub(crate) fn check(self, found: &Checkpoint) -> Result<()> {
        match self {
            Role::Any => return Ok(()),
            Role::Tower(target) => check_tower(found, target)?,
            Role::Drafter(_) if Kind::of(found) == Kind::BlockDrafter => {}
            Role::Drafter(_) => drop(ModelConfig::read(found)?),
            Role::Target => {
                ModelConfig::read(found)?;
                Tokenizer::load(found)?;
                ChatTemplate::load(found)?;
            }
        }
        // In safetensors it is the settings that say how matrices are stored.
        for matrix in found.tensors().filter(|tensor| found.is_gguf() && tensor.shape().len() == 2)
        {
            matrix.check_type()?;
        }
        Ok(())
    }
}

pub(crate) fn check_tower(tower: &Checkpoint, target: &Checkpoint) -> Result<()> {
    VisionConfig::read(tower, &ModelConfig::read(target)?)?;
    Ok(())
}
