//! From a name to an engine, as the program does it.

use std::path::Path;

use blockdraft_hub::{Companion, Drafters, Files, HubError};

use crate::{Engine, EngineBuilder, Error, LearnedFile};

/// A name did not become an engine.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OpenError {
    /// Its files could not be found, fetched or opened.
    #[error(transparent)]
    Files(#[from] HubError),
    /// They could not be loaded.
    #[error(transparent)]
    Load(#[from] Error),
}

impl Engine {
    /// Loads the model at a path or a Hugging Face id, with the best drafter that can be found and the
    /// lookup, as `blockdraft generate` does. It blocks while it downloads what is not in the cache,
    /// and [remembers](EngineBuilder::remember_in) what it learns in the user's cache folder.
    pub fn open(name: impl AsRef<Path>) -> Result<Engine, OpenError> {
        let files = Files::open(name)?;
        let folder = LearnedFile::default_folder();
        let builder = Engine::builder_for(&files);
        Ok(folder.as_deref().into_iter().fold(builder, EngineBuilder::remember_in).build()?)
    }

    /// Starts to load a model with the drafters and the vision tower that were opened with it.
    pub fn builder_for(files: &Files) -> EngineBuilder<'_> {
        let builder = Engine::builder(&files.target).drafters(&files.drafters);
        let builder = match &files.tower {
            Some(Companion::Apart(tower)) => builder.vision(tower),
            Some(Companion::BuiltIn) => builder.vision(&files.target),
            None => builder,
        };
        if files.is_tower_optional { builder.optional_vision() } else { builder }
    }
}

impl<'a> EngineBuilder<'a> {
    /// Speculates with the drafters that the hub has opened.
    pub fn drafters(self, drafters: &'a Drafters) -> Self {
        let builder = match drafters.neural.as_ref().map(|drafter| &drafter.checkpoint) {
            Some(Some(checkpoint)) => self.drafter(checkpoint),
            Some(None) => self.mtp(),
            None => self,
        };
        let rival = drafters.rival.iter().map(|rival| rival.checkpoint.as_deref());
        let builder = rival.fold(builder, EngineBuilder::rival);
        let builder = if drafters.lookup { builder.lookup() } else { builder };
        if drafters.is_optional { builder.optional_speculation() } else { builder }
    }
}
