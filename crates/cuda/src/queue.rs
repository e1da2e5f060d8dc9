//! Launches that wait until a result is needed, with the small tables that they read and write.

use std::sync::Arc;

use blockdraft_backend::{Profile, Result};
use bytemuck::{Pod, Zeroable};

use crate::CudaError;
use crate::args::{CopyArgs, ROUNDED_STEP, ROW_THREADS};
use crate::device::Device;
use crate::graphs::Graphs;
use crate::kernels::{Kernel, Kernels};
use crate::launch::{Launch, time_each};
use crate::memory::{Mapped, Memory};
use crate::ownership::AddressTables;

/// Host memory for a step's tables, and for its results. Both grow when they must.
const MAPPED_BYTES: usize = 1 << 20;

const COPY: Kernel = Kernel::new("rows", "copy_bytes");

/// The shape of a launch.
#[derive(Clone, Copy)]
pub(crate) struct Grid {
    pub(crate) blocks: [usize; 3],
    pub(crate) threads: [usize; 3],
    pub(crate) shared_bytes: usize,
}

impl Grid {
    /// Room for `reduce_block` of cuda/common.cuh.
    pub(crate) const REDUCTION_BYTES: usize = 256;

    pub(crate) fn new([x, y]: [usize; 2], threads: usize) -> Grid {
        Grid { blocks: [x, y, 1], threads: [threads, 1, 1], shared_bytes: Self::REDUCTION_BYTES }
    }

    /// A block for each step of a matmul's inputs, and a thread for each four columns.
    pub(crate) fn over_steps(rows: usize, columns: usize) -> Grid {
        Grid::new([rows, columns.div_ceil(ROUNDED_STEP as usize)], ROUNDED_STEP as usize / 4)
    }

    /// For the kernels of cuda/rows.cu.
    pub(crate) fn over_rows(rows: usize, columns: usize) -> Grid {
        Grid::new([rows, columns.div_ceil(4 * ROW_THREADS as usize)], ROW_THREADS as usize)
    }
}

pub(crate) struct Queue {
    // Graphs go before the kernels and the memory that they name.
    pub(crate) graphs: Graphs,
    pub(crate) kernels: Kernels,
    pub(crate) device: Arc<Device>,
    launches: Vec<Launch>,
    names: Vec<&'static str>,
    /// The launches before this one are a list of their own.
    cut: usize,
    uploads: Mapped,
    uploaded: usize,
    results: Mapped,
    pub(crate) launched: u64,
    /// The runs that have failed, each of which may have dropped launches.
    pub(crate) failures: u64,
    pub(crate) profile: Option<Profile>,
}

impl Queue {
    pub(crate) fn new(device: Device) -> std::result::Result<Queue, CudaError> {
        let device = Arc::new(device);
        Ok(Queue {
            graphs: Graphs::new(&device),
            kernels: Kernels::new(&device),
            launches: Vec::new(),
            names: Vec::new(),
            cut: 0,
            uploads: Mapped::new(&device, MAPPED_BYTES)?,
            uploaded: 0,
            results: Mapped::new(&device, MAPPED_BYTES)?,
            launched: 0,
            failures: 0,
            profile: None,
            device,
        })
    }

    /// Queues a launch, unless its grid is empty.
    pub(crate) fn launch<A: Pod>(&mut self, kernel: Kernel, grid: Grid, args: A) -> Result<()> {
        if !grid.blocks.contains(&0) && !self.device.is_dry() {
            // The driver refuses a launch that is too large, unless its size has wrapped round.
            let saturate = |len: usize| u32::try_from(len).unwrap_or(u32::MAX);
            let mut launch = Launch {
                function: self.kernels.function(kernel, size_of::<A>())?,
                grid: grid.blocks.map(saturate),
                block: grid.threads.map(saturate),
                shared_bytes: saturate(grid.shared_bytes),
                // Kernels read tables before they wait, so no copy may still be running.
                is_fenced: (kernel != COPY && self.names.last() == Some(&COPY.name)).into(),
                ..Launch::zeroed()
            };
            bytemuck::bytes_of_mut(&mut launch.args)[..size_of::<A>()]
                .copy_from_slice(bytemuck::bytes_of(&args));
            self.launches.push(launch);
            self.names.push(kernel.name);
        }
        Ok(())
    }

    /// What an uploaded table takes. It is rounded up coarsely, so that it can grow for long under one graph.
    pub(crate) fn room_for(bytes: usize) -> usize {
        bytes.next_power_of_two().max(1024)
    }

    /// Makes room for `parts` in `to`, queues a copy of them, and returns the address of each.
    pub(crate) fn upload<const N: usize>(
        &mut self,
        to: &mut Memory,
        parts: [&[u8]; N],
    ) -> Result<[u64; N]> {
        let sizes = parts.map(|part| Self::room_for(part.len()));
        let bytes = sizes.iter().sum();
        if self.uploaded + bytes > self.uploads.bytes().len() {
            self.finish()?;
            if bytes > self.uploads.bytes().len() {
                self.uploads = Mapped::new(&self.device, 4 * bytes)?;
            }
        }
        let (from, to) =
            (self.uploads.address() + self.uploaded as u64, to.reserve(&self.device, bytes)?);
        let first = self.uploaded;
        let addresses = std::array::from_fn(|i| {
            self.uploads.bytes()[self.uploaded..][..parts[i].len()].copy_from_slice(parts[i]);
            let address = to + (self.uploaded - first) as u64;
            self.uploaded += sizes[i];
            address
        });
        self.copy(from, to, bytes)?;
        Ok(addresses)
    }

    /// The same, for tables that outlast the operation and that kernels take addresses from.
    pub(crate) fn upload_addresses<const N: usize>(
        &mut self,
        to: &mut AddressTables,
        parts: [&[u8]; N],
    ) -> Result<[u64; N]> {
        to.failures = self.failures;
        self.upload(&mut to.memory, parts)
    }

    /// Queues a copy of a multiple of 16 bytes.
    pub(crate) fn copy(&mut self, from: u64, to: u64, bytes: usize) -> Result<()> {
        let grid = Grid::new([bytes.div_ceil(16 * ROW_THREADS as usize), 1], ROW_THREADS as usize);
        self.launch(COPY, grid, CopyArgs { from, to, bytes: bytes as u64 })
    }

    /// Where the last launch before `results` is to write `words` words.
    pub(crate) fn results_address(&mut self, words: usize) -> Result<u64> {
        if 4 * words > self.results.bytes().len() {
            self.finish()?;
            self.results = Mapped::new(&self.device, 8 * words)?;
        }
        Ok(self.results.address())
    }

    /// Runs the queue, and returns those words.
    pub(crate) fn results(&mut self, words: usize) -> Result<&[u32]> {
        self.finish()?;
        Ok(bytemuck::cast_slice(&self.results.bytes()[..4 * words]))
    }

    /// Keeps the launches so far, which differ from step to step, out of the graph of those that follow.
    pub(crate) fn cut(&mut self) {
        self.cut = self.launches.len();
    }

    /// Runs everything that is queued, and waits for it.
    pub(crate) fn finish(&mut self) -> Result<()> {
        self.finish_beside(|| ())
    }

    /// The same, and the host does some `work` while the card runs.
    pub(crate) fn finish_beside<T>(&mut self, work: impl FnOnce() -> T) -> Result<T> {
        let started = match &mut self.profile {
            _ if self.launches.is_empty() => self.device.bind(),
            None => {
                let lists: [_; 2] = self.launches.split_at(self.cut).into();
                let mut lists = lists.into_iter().filter(|list| !list.is_empty());
                lists.try_for_each(|list| self.graphs.start(list))
            }
            Some(profile) => time_each(&self.device, &self.launches).map(|times| {
                self.names.iter().zip(times).for_each(|(name, time)| profile.add(name, time));
            }),
        };
        let ran = started.and_then(|()| {
            let done = work();
            if self.launches.is_empty() {
                Ok(done)
            } else {
                self.device.synchronize().map(|()| done)
            }
        });
        if ran.is_err() {
            self.failures += 1;
            // The launches before the one that failed may still be using memory that is freed below.
            let _ = self.device.synchronize();
        }
        self.launched += self.launches.len() as u64;
        self.launches.clear();
        self.names.clear();
        (self.uploaded, self.cut) = (0, 0);
        self.device.free_dropped();
        Ok(ran?)
    }
}
