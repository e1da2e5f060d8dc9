//! A digest of everything, besides the text, that the bits in a decoder's caches depend on.

use std::hint::black_box;
use std::io::{self, Read};
use std::sync::OnceLock;

use blockdraft_backend::BackendError;
use blockdraft_formats::Checkpoint;
use blockdraft_parallel::{Isa, ThreadPool};

use crate::digest::{Digest, digest};
use crate::error::Result;
use crate::{DrafterSource, Error, Setup};

/// The bytes that one thread hashes at a time.
const RUN: usize = 16 << 20;
const SETTINGS: [&str; 3] = ["config.json", "processor_config.json", "preprocessor_config.json"];

/// `arithmetic` tells the backend from any other whose rounding could differ.
pub(crate) fn of_decoder(setup: &Setup<'_>, arithmetic: &str, threads: usize) -> Result<Digest> {
    let (drafters, shrunk): (Vec<_>, Vec<_>) = setup.drafters().map(DrafterSource::parts).unzip();
    let roles = Vec::from_iter(drafters.iter().chain([&setup.tower]).map(Option::is_some));
    let settings =
        format!("{arithmetic}, {}, {:?}, {roles:?}, {shrunk:?}", Isa::best(), setup.options);
    let files = Vec::from_iter(
        [&[Some(setup.target)], &drafters[..], &[setup.tower]].concat().into_iter().flatten(),
    );
    let pool =
        ThreadPool::new(threads).map_err(|cause| BackendError::Threads { threads, cause })?;
    let mut digests = vec![digest([settings]), of_program()?, of_mathematics()];
    for (index, &own) in files.iter().enumerate() {
        // A target may be its own tower.
        let twin = files[..index].iter().position(|&other| std::ptr::eq(own, other));
        digests.push(match twin {
            Some(twin) => digests[3 + twin],
            None => of_checkpoint(own, &pool)?,
        });
    }
    Ok(digest(digests))
}

/// It reads every weight, since neither a name nor a date shows that a file is the same.
fn of_checkpoint(checkpoint: &Checkpoint, pool: &ThreadPool) -> Result<Digest> {
    let mut runs = Vec::new();
    for tensor in checkpoint.tensors() {
        let len = tensor.byte_len();
        let starts = (0..len).step_by(RUN);
        runs.extend(
            starts.map(|start| (tensor, start..len.min(start + RUN), Ok(Digest::default()))),
        );
    }
    pool.for_each_chunk(&mut runs, 1, |_, runs| {
        for (tensor, range, own) in runs {
            let heading = format!("{} {} {:?}", tensor.name(), tensor.type_name(), tensor.shape());
            *own = tensor.read(range.clone()).map(|bytes| digest([heading.as_bytes(), &bytes]));
        }
    });
    let settings = SETTINGS.map(|file| {
        let entries = checkpoint
            .settings(file)
            .into_iter()
            .flat_map(|fields| Vec::from_iter(fields.entries()));
        digest(entries.flat_map(|(key, value)| [key.to_owned(), value.to_string()]))
    });
    let runs: Result<Vec<Digest>> = runs.into_iter().map(|(_, _, own)| Ok(own?)).collect();
    Ok(digest(settings.into_iter().chain(runs?)))
}

/// Any change to the code or the compiler could change the rounding, and a version number shows neither.
fn of_program() -> Result<Digest> {
    static PROGRAM: OnceLock<io::Result<Digest>> = OnceLock::new();
    let read = || {
        let file = blockdraft_system::open_own_program()?;
        let mut all = digest([env!("CARGO_PKG_VERSION")]);
        let mut run = Vec::with_capacity(RUN);
        while (&file).take(RUN as u64).read_to_end(&mut run)? > 0 {
            all = digest([&all[..], &run]);
            run.clear();
        }
        Ok(all)
    };
    let program = PROGRAM.get_or_init(read).as_ref();
    program.copied().map_err(|cause| Error::UnreadableProgram { cause: cause.to_string() })
}

/// Samples of the functions that come from the system's library, which is upgraded apart.
fn of_mathematics() -> Digest {
    digest((1..1 << 14).map(|step| {
        let (x, angle) = black_box((step as f32 / 800.0, f64::from(step) * 7.3));
        let singles = [(-x).exp(), x.ln_1p(), (x / 4.0).tanh()].map(f64::from);
        let doubles = [angle.sin(), angle.cos(), angle.ln(), angle.powf(-0.37)];
        Vec::from_iter(singles.into_iter().chain(doubles).flat_map(f64::to_le_bytes))
    }))
}
