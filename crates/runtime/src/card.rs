//! NVIDIA cards, real and emulated.

use blockdraft_backend::BackendError;
use blockdraft_cuda::{Cuda, CudaError};
use blockdraft_decode::{Devices, Language, Overhead, Placed, Rehearsal, Setup};
use blockdraft_models::Site;

use crate::device::unavailable;
use crate::spread::Budgets;
use crate::{Arrangement, Device, Engine, Error, MemoryPlan, Result, host};

/// What a CUDA context and its kernels take. Most of it is gone before a model loads.
const CONTEXT_BYTES: usize = 512 << 20;
pub(crate) const DRIVER_BYTES: usize = CONTEXT_BYTES + Cuda::GRAPH_BYTES;
const DRIVER: Overhead = Overhead { name: "driver", bytes: DRIVER_BYTES };

pub(crate) struct Card(Cuda);

impl Card {
    pub(crate) fn open(device: Device, number: usize) -> Result<Card> {
        let opened = match device {
            Device::Auto | Device::Cuda => Cuda::numbered(number),
            #[cfg(feature = "cuda-emulated")]
            Device::CudaEmulated => Cuda::emulated_numbered(number),
            _ => return Err(unavailable(device)),
        };
        opened.map(Card).map_err(fault)
    }

    /// The driver's context, which a plan counts, has been made already.
    pub(crate) fn budget(&self) -> Result<usize> {
        let (free, _) = self.0.memory()?;
        Ok(free + CONTEXT_BYTES)
    }
}

/// `cards` are those that the arrangement uses, in order.
pub(crate) fn load(
    arrangement: Arrangement<'_>,
    cards: Vec<Card>,
    language: &Language,
) -> Result<Engine> {
    let mut names = Vec::from_iter(cards.iter().map(|card| card.0.name().to_owned()));
    let mut arithmetic = Vec::from_iter(cards.iter().map(|card| card.0.identity()));
    let builder = arrangement.builder;
    let mut cards = cards
        .into_iter()
        .map(|card| card.0.with_host(builder.isa, builder.thread_count()).map_err(fault));
    let home = cards.next().expect("a first card")?;
    let mut sites = cards.map(|card| card.map(Site::new)).collect::<Result<Vec<_>>>()?;
    if arrangement.shares.iter().any(|share| share.card.is_none()) {
        let (cpu, description) = builder.open_cpu()?;
        names.push(description);
        arithmetic.push(builder.isa.to_string());
        sites.push(Site::new(cpu));
    }
    arrangement.load((home, sites), names.join("; "), &arithmetic.join("; "), language)
}

/// It needs no card.
pub(crate) fn plan(setup: &Setup<'_>, budget: usize) -> Result<MemoryPlan> {
    Rehearsal::new(setup, dry)?.plan(DRIVER, budget)
}

/// See [`Devices::place`]. It needs no card either.
pub(crate) fn place(
    setup: &Setup<'_>,
    cards: &Budgets,
    tokens: usize,
    may_use_host: bool,
) -> Result<Option<Placed>> {
    let (host, overheads) = (host::budget(), [DRIVER, host::overhead()]);
    Devices { cards, host, overheads, home: &dry, host_site: &host::dry_site }.place(
        setup,
        tokens,
        may_use_host,
    )
}

fn dry() -> Result<Cuda> {
    Cuda::dry().map_err(fault)
}

fn fault(error: CudaError) -> Error {
    BackendError::from(error).into()
}
