//! The settings, and the ways to open a name.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use blockdraft_formats::Checkpoint;

use crate::cache::root_of;
use crate::error::Result;
use crate::id::Id;
use crate::kind::Role;
use crate::probe::Probe;
use crate::remote::Remote;
use crate::{Event, Extent, HubError, Model, apps, bundled, nearby};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) type Report = Arc<dyn Fn(Event<'_>) + Send + Sync>;

/// Finds models on this machine and on the hub.
#[derive(Clone)]
#[must_use]
pub struct Hub {
    pub(crate) cache: PathBuf,
    endpoint: String,
    timeout: Duration,
    /// Why the hub may not be asked.
    offline: Option<&'static str>,
    pub(crate) report: Report,
    remote: Arc<OnceLock<Remote>>,
    /// Set while it fetches what a model can do without.
    probe: Option<Probe>,
}

impl Hub {
    /// Follows the standard variables: `HF_HOME`, `HF_HUB_CACHE`, `HF_ENDPOINT`, `HF_TOKEN`,
    /// `HF_HUB_OFFLINE` and `HF_HUB_DOWNLOAD_TIMEOUT`.
    pub fn from_env() -> Hub {
        let offline = [
            ("HF_HUB_OFFLINE", "HF_HUB_OFFLINE is set"),
            ("TRANSFORMERS_OFFLINE", "TRANSFORMERS_OFFLINE is set"),
        ];
        let timeout = variable("HF_HUB_DOWNLOAD_TIMEOUT")
            .and_then(|seconds| Duration::try_from_secs_f32(seconds.parse().ok()?).ok());
        Hub {
            cache: hf_hub::resolve_cache_dir(),
            endpoint: variable("HF_ENDPOINT").unwrap_or_else(|| DEFAULT_ENDPOINT.to_owned()),
            timeout: timeout.filter(|timeout| !timeout.is_zero()).unwrap_or(DEFAULT_TIMEOUT),
            offline: offline.iter().find(|(name, _)| is_on(name)).map(|&(_, reason)| reason),
            report: Arc::new(|_| ()),
            remote: Arc::default(),
            probe: None,
        }
    }

    /// Keeps downloads in this folder.
    pub fn cache(self, folder: impl Into<PathBuf>) -> Hub {
        Hub { cache: folder.into(), ..self }
    }

    /// Asks the hub or mirror at this address.
    pub fn endpoint(self, address: impl Into<String>) -> Hub {
        Hub { endpoint: address.into(), remote: Arc::default(), ..self }
    }

    /// Takes a request as stalled after this long without a byte. The default is 10 seconds.
    pub fn timeout(self, timeout: Duration) -> Hub {
        Hub { timeout, remote: Arc::default(), ..self }
    }

    /// Whether to use only the cache.
    pub fn offline(self, is_offline: bool) -> Hub {
        Hub { offline: is_offline.then_some("the hub may not be asked"), ..self }
    }

    /// Calls `report` with progress and notes.
    pub fn on_event(self, report: impl Fn(Event<'_>) + Send + Sync + 'static) -> Hub {
        Hub { report: Arc::new(report), remote: Arc::default(), ..self }
    }

    /// Opens a model to run. One whose header shows that it cannot is refused before its weights are
    /// fetched.
    pub fn model(&self, name: impl AsRef<Path>, extent: Extent) -> Result<Model> {
        self.open(name.as_ref(), Role::Target, extent)
    }

    /// Opens any checkpoint, whether or not it could run. `bundled` is the [`bundled`] drafter.
    pub fn checkpoint(&self, name: impl AsRef<Path>, extent: Extent) -> Result<Model> {
        self.open(name.as_ref(), Role::Any, extent)
    }

    /// Opens a drafter for `target`, to the same extent. In a repository that holds both models and
    /// drafters, a drafter that fits comes first. `bundled` is the [`bundled`] drafter.
    pub fn drafter(&self, name: impl AsRef<Path>, target: &Model) -> Result<Model> {
        self.open(name.as_ref(), Role::Drafter(target), target.extent)
    }

    /// Opens a vision tower for `target`, to the same extent.
    pub fn tower(&self, name: impl AsRef<Path>, target: &Model) -> Result<Model> {
        self.open(name.as_ref(), Role::Tower(target), target.extent)
    }

    fn open(&self, name: &Path, role: Role<'_>, extent: Extent) -> Result<Model> {
        if name == bundled::NAME && matches!(role, Role::Any | Role::Drafter(_)) {
            return bundled::open();
        }
        let text = name.to_str().filter(|_| !name.exists()).unwrap_or_default();
        let id = self.parse(text)?;
        let is_cached = id.as_ref().is_some_and(|id| root_of(&self.cache, &id.repository).is_dir());
        if !text.is_empty()
            && !is_cached
            && let Some(theirs) = apps::find(text)
        {
            let model = Checkpoint::open(&theirs.files[0])?.into();
            return Ok(Model { extent, known_tower: theirs.tower, ..model });
        }
        match id {
            None => Ok(Model { extent, ..nearby::open(name, role)?.into() }),
            Some(id) => self.resolve(&id, role, extent).map_err(|cause| match cause {
                HubError::Unsupported { .. } | HubError::Format(_) | HubError::Model(_) => cause,
                _ => HubError::Fetch { name: text.to_owned(), cause: Box::new(cause) },
            }),
        }
    }

    pub(crate) fn parse(&self, name: &str) -> Result<Option<Id>> {
        Id::parse(name, &self.endpoint)
    }

    /// The same hub, for what a model can do without. It gives up at once if one short request gets no
    /// answer.
    pub(crate) fn impatient(&self, probe: Probe) -> Hub {
        Hub { probe: Some(probe), ..self.clone() }
    }

    /// The connection, to fetch `what`.
    pub(crate) fn remote(&self, what: &str) -> Result<&Remote> {
        if let Some(reason) = self.offline {
            return Err(HubError::Offline { what: what.to_owned(), reason });
        }
        let remote = self.connection()?;
        match self.probe.as_ref().and_then(|probe| probe.why_give_up(remote)) {
            Some(cause) => Err(HubError::Hub { cause }),
            None => Ok(remote),
        }
    }

    fn connection(&self) -> Result<&Remote> {
        if let Some(remote) = self.remote.get() {
            return Ok(remote);
        }
        let remote = Remote::connect(&self.endpoint, token(), self.timeout, self.report.clone())?;
        Ok(self.remote.get_or_init(|| remote))
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_on(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

/// Where the hub's client finds it, which keeps its own to itself.
fn token() -> Option<String> {
    let files = variable("HF_TOKEN_PATH").map(PathBuf::from).into_iter();
    let stored = files
        .chain([hf_hub::hf_home().join("token")])
        .filter_map(|file| std::fs::read_to_string(file).ok());
    let mut tokens =
        variable("HF_TOKEN").into_iter().chain(stored).map(|token| token.trim().to_owned());
    tokens.find(|token| !token.is_empty() && variable("HF_HUB_DISABLE_IMPLICIT_TOKEN").is_none())
}
