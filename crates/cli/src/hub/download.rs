//! Downloads into the Hugging Face cache.

use std::fs;
use std::io::IsTerminal;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError, HFRepositorySync, RepoTypeModel};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use super::{Id, Repository};
use crate::output::{note, size};

/// Smaller files arrive too quickly to be worth a line in a log.
const LOGGED_BYTES: u64 = 1 << 20;

pub(super) struct Hub(HFRepositorySync<RepoTypeModel>);

impl Hub {
    pub(super) fn connect(id: &Id<'_>) -> Result<Hub> {
        Ok(Hub(HFClient::builder().retry_max_attempts(3).build_sync()?.model(id.owner, id.name)))
    }
}

impl Repository for Hub {
    fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        let style = ProgressStyle::with_template(
            "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}",
        )?;
        let bar = ProgressBar::with_draw_target(None, ProgressDrawTarget::stderr())
            .with_style(style)
            .with_message(name.to_owned());
        let result = self.0.download_file().filename(name).progress(Bar(bar.clone())).send();
        let expected = bar.length().filter(|&bytes| bytes > 0);
        bar.finish_and_clear();
        let path = match result {
            Err(HFError::EntryNotFound { .. }) => return Ok(None),
            result => {
                result.map_err(explain).with_context(|| format!("downloading {name} failed"))?
            }
        };
        // The client stores whatever body it gets, an error page included.
        let found = path.metadata()?.len();
        if let Some(expected) = expected.filter(|&expected| expected != found) {
            let blob = path.canonicalize()?;
            fs::remove_file(&path)?;
            if blob.exists() {
                fs::remove_file(blob)?;
            }
            bail!("downloading {name} gave {found} bytes, not {expected}; try again");
        }
        Ok(Some(path))
    }

    fn file_names(&self) -> Result<Vec<String>> {
        let files = self.0.info().send().map_err(explain)?.siblings.unwrap_or_default();
        Ok(files.into_iter().map(|file| file.rfilename).collect())
    }
}

fn explain(error: HFError) -> anyhow::Error {
    match error {
        HFError::AuthRequired { .. } | HFError::Forbidden { .. } => {
            anyhow::anyhow!(
                "{error}; the repository does not exist, or needs an HF_TOKEN with access to it"
            )
        }
        // Its own message repeats its source's.
        HFError::Request { source, .. } => source.into(),
        other => other.into(),
    }
}

struct Bar(ProgressBar);

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } => {
                self.0.set_length(*total_bytes);
                if *total_bytes > LOGGED_BYTES && !std::io::stderr().is_terminal() {
                    note(format_args!(
                        "downloading {} ({})",
                        self.0.message(),
                        size(*total_bytes as usize)
                    ));
                }
            }
            DownloadEvent::Progress { files } => {
                files.iter().for_each(|file| self.0.set_position(file.bytes_completed))
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => {
                self.0.set_position(*bytes_completed)
            }
            _ => {}
        }
    }
}
