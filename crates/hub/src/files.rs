//! All that an engine loads for one name.

use std::path::{Path, PathBuf};

use crate::error::Result;
use crate::probe::Probe;
use crate::{Companion, DraftChoice, Drafters, Event, Extent, Hub, HubError, Model};

/// Whether to open a vision tower.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Vision {
    /// There will be no images.
    #[default]
    No,
    /// If one can be had, as for a server, which may never see an image.
    IfAny,
    /// There will be images.
    Needed,
}

/// What to open with a model. The default is what `blockdraft generate` opens for a text.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Wanted {
    draft: DraftChoice,
    vision: Vision,
    tower: Option<PathBuf>,
    extent: Extent,
}

impl Wanted {
    /// The drafters. The default is the best that can be found, with the lookup.
    pub fn draft(self, draft: DraftChoice) -> Wanted {
        Wanted { draft, ..self }
    }

    /// Whether to open a vision tower. The default is not to.
    pub fn vision(self, vision: Vision) -> Wanted {
        Wanted { vision, ..self }
    }

    /// The path or hub id of the tower that [`vision`](Self::vision) opens. By default one is found.
    pub fn tower(self, name: impl Into<PathBuf>) -> Wanted {
        Wanted { tower: Some(name.into()), ..self }
    }

    /// How much to fetch. The default is everything, and finding drafters needs [`Extent::Vectors`].
    pub fn extent(self, extent: Extent) -> Wanted {
        Wanted { extent, ..self }
    }
}

/// A model with its drafters and its vision tower, open but not loaded.
#[non_exhaustive]
pub struct Files {
    /// The model.
    pub target: Model,
    /// What guesses for it.
    pub drafters: Drafters,
    /// What reads its images.
    pub tower: Option<Companion>,
    /// Whether the tower may give way, where the model runs only without it.
    pub is_tower_optional: bool,
}

impl Files {
    /// Opens a path or a hub id with [`Hub::from_env`] and the default [`Wanted`]. It blocks, but unlike
    /// a [`Hub`] it may be called inside an async runtime.
    pub fn open(name: impl AsRef<Path>) -> Result<Files> {
        let name = name.as_ref();
        // Requests have a runtime of their own, which cannot start on another runtime's thread.
        let open = || Hub::from_env().files(name, &Wanted::default());
        std::thread::scope(|scope| scope.spawn(open).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// Whether a vision tower is among them.
    pub fn has_tower(&self) -> bool {
        self.tower.is_some()
    }
}

impl Hub {
    /// Opens a model, and what is wanted with it.
    pub fn files(&self, name: impl AsRef<Path>, wanted: &Wanted) -> Result<Files> {
        let target = self.model(name, wanted.extent)?;
        let tower = self.wanted_tower(wanted, &target)?;
        let drafters = self.drafters(&wanted.draft, &target)?;
        let is_tower_optional = wanted.vision == Vision::IfAny && wanted.tower.is_none();
        Ok(Files { target, drafters, tower, is_tower_optional })
    }

    fn wanted_tower(&self, wanted: &Wanted, target: &Model) -> Result<Option<Companion>> {
        match (wanted.vision, &wanted.tower) {
            (Vision::No, _) => Ok(None),
            (_, Some(name)) => Ok(Some(self.tower(name, target)?.into())),
            // With none, loading the model's own says what is missing.
            (Vision::Needed, None) => Ok(self.find_tower(target)?.or(Some(Companion::BuiltIn))),
            (Vision::IfAny, None) => {
                match self.impatient(Probe::default()).find_usable_tower(target) {
                    Err(HubError::Format(cause)) => Err(HubError::DamagedTower { cause }),
                    Err(cause) => {
                        (self.report)(Event::TowerUnavailable { cause: &cause });
                        Ok(None)
                    }
                    found => found,
                }
            }
        }
    }
}
