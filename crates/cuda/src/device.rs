//! The driver, the card, and the one stream that all work goes to.

use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use blockdraft_backend::Usage;
use cudarc::driver::result::{self, stream::StreamKind};
use cudarc::driver::sys::{self, CUdevice_attribute::*};

use crate::CudaError;
use crate::claim::Claim;
use crate::error::Attempt;

/// Whether the driver of this process is the emulated one. cudarc binds its symbols only once.
static IS_EMULATED: OnceLock<bool> = OnceLock::new();

/// What launch shapes depend on.
#[derive(Clone, Debug)]
pub(crate) struct Card {
    pub(crate) name: String,
    pub(crate) multiprocessors: usize,
    /// The most shared memory of a block, which is also nearly all of a multiprocessor's.
    pub(crate) shared_bytes: usize,
    /// Whether a kernel may start while the one before it runs.
    pub(crate) overlaps_launches: bool,
}

#[cfg(test)]
impl Card {
    /// Cards from the smallest to the largest, which every launch plan must suit.
    pub(crate) fn samples() -> [Card; 5] {
        [(28, 99), (82, 99), (108, 163), (132, 227), (188, 99)].map(|(multiprocessors, kib)| Card {
            name: String::new(),
            multiprocessors,
            shared_bytes: kib << 10,
            overlaps_launches: true,
        })
    }
}

pub(crate) struct Device {
    pub(crate) card: Card,
    pub(crate) stream: sys::CUstream,
    /// The CUDA that the driver supports: 12040 is 12.4.
    pub(crate) driver_version: i32,
    ordinal: sys::CUdevice,
    /// Null in a dry run, which makes no driver call.
    context: sys::CUcontext,
    usage: Mutex<Usage>,
    /// Dropped memory, which queued launches may still name.
    dropped: Mutex<Vec<sys::CUdeviceptr>>,
    claim: Mutex<Claim>,
}

// SAFETY: the driver's handles may be used from any thread on which their context is current, and
// every use follows `bind`.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

impl Device {
    /// Opens a card of the driver that is installed, or already loaded if `emulated`.
    pub(crate) fn open(number: usize, emulated: bool) -> Result<Device, CudaError> {
        // SAFETY: loading the driver's library runs only its own initialisers.
        if !unsafe { sys::is_culib_present() } {
            return Err(CudaError::NoDriver);
        }
        Self::claim_driver(emulated)?;
        let mut version = 0;
        // SAFETY: the call writes one integer. It comes first because cudarc panics on a symbol that
        // an old driver lacks.
        unsafe { sys::cuDriverGetVersion(&mut version) }.to("read the driver's version")?;
        if version < 12_000 {
            return Err(CudaError::OldDriver { version });
        }
        result::init().to("find a card")?;
        let count = result::device::get_count().to("find a card")? as usize;
        if number >= count {
            return Err(CudaError::NoSuchCard { number, count });
        }
        let ordinal = result::device::get(number as i32).to("find a card")?;
        let attribute = |which| {
            // SAFETY: the driver has just given this device.
            let value = unsafe { result::device::get_attribute(ordinal, which) };
            value.to("read the card's limits").map(|value| value as usize)
        };
        let name = result::device::get_name(ordinal).to("read the card's name")?;
        let major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        if major < 8 {
            let minor = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
            return Err(CudaError::OldCard { name, major, minor });
        }
        let card = Card {
            name,
            multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes: attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            overlaps_launches: major >= 9,
        };
        // SAFETY: as above. The context is released on drop.
        let context = unsafe { result::primary_ctx::retain(ordinal) }.to("open the card")?;
        let mut device = Device::dry();
        (device.card, device.ordinal, device.context) = (card, ordinal, context);
        device.driver_version = version;
        device.bind()?;
        device.stream = result::stream::create(StreamKind::NonBlocking).to("create a stream")?;
        Ok(device)
    }

    /// No allocation depends on the card, so any will do.
    pub(crate) fn dry() -> Device {
        let card = Card {
            name: "planned card".to_owned(),
            multiprocessors: 82,
            shared_bytes: 99 << 10,
            overlaps_launches: false,
        };
        let (stream, context) = (std::ptr::null_mut(), std::ptr::null_mut());
        Device {
            card,
            stream,
            driver_version: 0,
            ordinal: 0,
            context,
            usage: Mutex::default(),
            dropped: Mutex::default(),
            claim: Mutex::default(),
        }
    }

    pub(crate) fn is_dry(&self) -> bool {
        self.context.is_null()
    }

    pub(crate) fn usage(&self) -> MutexGuard<'_, Usage> {
        self.usage.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn claim(&self) -> MutexGuard<'_, Claim> {
        self.claim.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn claim_driver(emulated: bool) -> Result<(), CudaError> {
        let agrees = *IS_EMULATED.get_or_init(|| emulated) == emulated;
        agrees.then_some(()).ok_or(CudaError::MixedDrivers)
    }

    /// Makes this thread's driver calls go to the card.
    pub(crate) fn bind(&self) -> Result<(), CudaError> {
        if self.is_dry() {
            return Ok(());
        }
        // SAFETY: the context lives as long as `self`.
        unsafe { result::ctx::set_current(self.context) }.to("select the card")
    }

    pub(crate) fn synchronize(&self) -> Result<(), CudaError> {
        // SAFETY: the stream lives as long as `self`.
        unsafe { result::stream::synchronize(self.stream) }.to("finish its work")
    }

    /// Free and total bytes.
    pub(crate) fn memory(&self) -> Result<(usize, usize), CudaError> {
        if self.is_dry() {
            return Ok((0, 0));
        }
        self.bind()?;
        result::mem_get_info().to("read the card's free memory")
    }

    pub(crate) fn free_later(&self, address: sys::CUdeviceptr) {
        self.dropped.lock().unwrap_or_else(PoisonError::into_inner).push(address);
    }

    /// Call only when no launch is queued or running.
    pub(crate) fn free_dropped(&self) {
        let mut dropped = self.dropped.lock().unwrap_or_else(PoisonError::into_inner);
        for address in dropped.drain(..) {
            // SAFETY: its owner is gone, and no work is left that names it. A failure only leaks.
            let _ = unsafe { result::free_sync(address) };
        }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        if self.is_dry() {
            return;
        }
        let _ = self
            .bind()
            .and_then(|()| if self.stream.is_null() { Ok(()) } else { self.synchronize() });
        self.free_dropped();
        self.claim().give_way_to(usize::MAX);
        // SAFETY: everything that uses these holds the device alive.
        unsafe {
            if !self.stream.is_null() {
                let _ = result::stream::destroy(self.stream);
            }
            let _ = result::primary_ctx::release(self.ordinal);
        }
    }
}
