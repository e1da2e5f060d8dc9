//! Finding a model's vision tower.

use blockdraft_formats::Checkpoint;
use blockdraft_models::{ModelConfig, VisionConfig};
use blockdraft_text::Tokenizer;

use crate::cache::Snapshot;
use crate::choose::Choice;
use crate::error::Result;
use crate::kind::{Kind, Role, check_tower};
use crate::nearby::{beside, is_gguf, kind_by_name, yet_to_fetch};
use crate::{Companion, Hub, HubError, Model};

impl Hub {
    /// The tower in the model, or else the first that fits of the `*mmproj*.gguf` files beside it and
    /// in its repository. Those whose names and precisions are nearest to the model's come first.
    ///
    /// It is None if the model takes no images or there is no tower, and an error if there are only
    /// towers that cannot be used.
    pub fn find_tower(&self, target: &Model) -> Result<Option<Companion>> {
        if !ModelConfig::read(target)?.takes_images() {
            return Ok(None);
        }
        if check_tower(target, target).is_ok() {
            return Ok(Some(Companion::BuiltIn));
        }
        if !target.is_gguf() {
            return Ok(None);
        }
        let mut fault = None;
        let nearby =
            beside(target).into_iter().filter(|p| is_gguf(p) && kind_by_name(p) == Kind::Tower);
        for path in target.known_tower.clone().into_iter().chain(nearby) {
            let opened = Checkpoint::open(path).map_err(HubError::from);
            match opened.and_then(|tower| check_tower(&tower, target).map(|()| tower)) {
                Ok(tower) => return Ok(Some(Model::from(tower).into())),
                Err(error) => fault = fault.or(Some(error)),
            }
        }
        match (self.fetch_tower(target), fault) {
            (Ok(Some(tower)), _) => Ok(Some(tower.into())),
            (_, Some(error)) | (Err(error), _) => Err(error),
            (Ok(None), None) => Ok(None),
        }
    }

    /// The same, and an error too if the model's tokenizer cannot write an image, as after its vocabulary
    /// was cut down for text.
    pub(crate) fn find_usable_tower(&self, target: &Model) -> Result<Option<Companion>> {
        let found = self.find_tower(target)?;
        let tower = match &found {
            None => return Ok(None),
            Some(Companion::BuiltIn) => target,
            Some(Companion::Apart(tower)) => tower,
        };
        let markers = VisionConfig::read(tower, &ModelConfig::read(target)?)?.markers();
        let tokenizer = Tokenizer::load(target)?;
        match markers.into_iter().find(|marker| tokenizer.encode(marker).len() != 1) {
            Some(token) => Err(HubError::NoImageToken { model: target.name().to_owned(), token }),
            None => Ok(found),
        }
    }

    fn fetch_tower(&self, target: &Model) -> Result<Option<Model>> {
        let Some((snapshot, entry)) = &target.origin else { return Ok(None) };
        let origin = (self.listed(snapshot)?, entry.clone());
        let (role, mut fault) = (Role::Tower(target), None);
        for tower in yet_to_fetch(&origin, |name| Kind::by_name(name) == Kind::Tower) {
            let preview = self.preview(&origin.0, Choice::Gguf(tower));
            match preview.and_then(|preview| self.finish(preview, role, target.extent)) {
                Err(error @ HubError::Unsupported { .. }) => fault = fault.or(Some(error)),
                fetched => return fetched.map(Some),
            }
        }
        fault.map_or(Ok(None), Err)
    }

    /// A commit with all its files named, which one that another client cached is not.
    fn listed(&self, snapshot: &Snapshot) -> Result<Snapshot> {
        if snapshot.is_listed {
            return Ok(snapshot.clone());
        }
        let Snapshot { repository, commit, .. } = snapshot;
        let (_, files) = self.remote("the vision tower")?.list(repository, commit)?;
        let listed = snapshot.with_listing(files);
        listed.remember()?;
        Ok(listed)
    }
}
