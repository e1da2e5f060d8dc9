//! Memory on the card, and host memory that kernels can reach.

use std::ptr::null_mut;
use std::sync::Arc;

use blockdraft_backend::{BackendError, Result, Usage};
use bytemuck::Pod;
use cudarc::driver::{DriverError, result, sys};

use crate::device::Device;
use crate::error::Attempt;
use crate::ownership::Resident;

/// The driver rounds an allocation of half of this, or more, up to a multiple of it.
pub(crate) const DRIVER_PAGE: usize = 2 << 20;
/// Any aligned address but 0 serves in a dry run.
const DRY_ADDRESS: u64 = 1 << 40;

#[derive(Clone, Copy, Default)]
pub(crate) enum Purpose {
    Weights,
    Experts,
    Cache,
    State,
    #[default]
    Scratch,
}

impl Purpose {
    fn name(self) -> &'static str {
        ["the weights", "the expert cache", "the KV cache", "recurrent state", "scratch"]
            [self as usize]
    }
}

/// The address of `len` new bytes on a device that is bound.
pub(crate) fn allocate(device: &Device, len: usize, purpose: &'static str) -> Result<u64> {
    if device.is_dry() {
        return Ok(DRY_ADDRESS);
    }
    // SAFETY: the host never reads the fresh memory in place.
    let allocated = unsafe { result::malloc_sync(len) };
    if allocated == Err(DriverError(sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY)) {
        let (free, total) = device.memory()?;
        let [len, free, total] = [len, free, total].map(|bytes| bytes as f64 / f64::from(1 << 20));
        let cause = format!(
            "{len:.1} MiB more are needed, and the {} has {free:.1} of its {total:.1} MiB free",
            device.card.name
        );
        return Err(BackendError::Memory { purpose, cause });
    }
    Ok(allocated.to("allocate memory")?)
}

/// Memory on the card. The default holds none, at address 0.
#[derive(Default)]
pub(crate) struct Memory {
    device: Option<Arc<Device>>,
    address: u64,
    len: usize,
    purpose: Purpose,
}

impl Resident for Memory {
    fn is_on(&self, device: &Arc<Device>) -> bool {
        self.device.as_ref().is_none_or(|own| Arc::ptr_eq(own, device))
    }
}

impl Memory {
    pub(crate) fn new(device: &Arc<Device>, len: usize, purpose: Purpose) -> Result<Memory> {
        if len == 0 {
            return Ok(Memory::default());
        }
        device.bind()?;
        let used = device.usage().total() + len.next_multiple_of(DRIVER_PAGE);
        device.claim().give_way_to(used);
        let address = allocate(device, len, purpose.name())?;
        let memory = Memory { address, device: Some(device.clone()), len, purpose };
        memory.count(device, |total, bytes| *total += bytes);
        Ok(memory)
    }

    fn count(&self, device: &Device, change: fn(&mut usize, usize)) {
        let usage = &mut *device.usage();
        let Usage { weights, experts, cache, state, scratch, .. } = usage;
        let totals = [weights, experts, cache, state, scratch];
        change(totals[self.purpose as usize], self.len);
        if 2 * self.len >= DRIVER_PAGE {
            change(&mut usage.rounding, self.len.next_multiple_of(DRIVER_PAGE) - self.len);
        }
        usage.peak = usage.peak.max(usage.total());
    }

    /// None if there is nothing to copy to or from.
    fn on_card(&self) -> Option<&Device> {
        self.device.as_deref().filter(|device| !device.is_dry())
    }

    pub(crate) fn address(&self) -> u64 {
        self.address
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Makes room for `len` bytes and returns their address. Growing loses the contents. It rounds
    /// up by at most an eighth, so that it is rare and the size depends on no earlier one.
    pub(crate) fn reserve(&mut self, device: &Arc<Device>, len: usize) -> Result<u64> {
        if len > self.len {
            *self = Memory::new(
                device,
                len.next_multiple_of((len.next_power_of_two() / 16).max(256)),
                Purpose::Scratch,
            )?;
        }
        Ok(self.address)
    }

    /// The same, for counters that start at 0 and that every kernel leaves so.
    pub(crate) fn reserve_counters(&mut self, device: &Arc<Device>, count: usize) -> Result<u64> {
        if 4 * count > self.len {
            let mut grown = Memory::default();
            grown.reserve(device, 4 * count)?;
            grown.write(0, &vec![0_u8; grown.len])?;
            *self = grown;
        }
        Ok(self.address)
    }

    /// Copies from the host at once, ahead of any queued launch.
    pub(crate) fn write<T: Pod>(&mut self, offset: usize, values: &[T]) -> Result<()> {
        let end = offset.saturating_add(size_of_val(values));
        assert!(end <= self.len, "a write past {} bytes", self.len);
        let Some(device) = self.on_card().filter(|_| !values.is_empty()) else {
            return Ok(());
        };
        device.bind()?;
        // SAFETY: the range was checked, and `values` outlives the wait.
        let started = unsafe {
            result::memcpy_htod_async(self.address + offset as u64, values, device.stream)
        };
        Ok(started.to("copy to the card").and(device.synchronize())?)
    }

    /// Starts to copy rows of `row_bytes` from the host to `offset`, where they lie `pitch` bytes apart. That is
    /// ahead of any queued launch.
    ///
    /// # Safety
    /// `rows` must stay as they are until the device has been synchronized.
    pub(crate) unsafe fn start_writing(
        &self,
        (offset, pitch): (usize, usize),
        (rows, row_bytes): (&[u8], usize),
    ) -> Result<()> {
        let count = rows.len() / row_bytes;
        assert!(
            row_bytes <= pitch && offset + count * pitch <= self.len,
            "a write past {} bytes",
            self.len
        );
        let Some(device) = self.on_card() else { return Ok(()) };
        device.bind()?;
        let to = self.address + offset as u64;
        let pitched = sys::CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_HOST,
            srcHost: rows.as_ptr().cast(),
            srcDevice: 0,
            srcArray: null_mut(),
            srcPitch: row_bytes,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_DEVICE,
            dstHost: null_mut(),
            dstDevice: to,
            dstArray: null_mut(),
            dstPitch: pitch,
            WidthInBytes: row_bytes,
            Height: count,
        };
        // SAFETY: the range was checked, and the caller keeps `rows`.
        let started = unsafe {
            match row_bytes == pitch {
                true => result::memcpy_htod_async(to, rows, device.stream),
                false => sys::cuMemcpy2DAsync_v2(&pitched, device.stream).result(),
            }
        };
        Ok(started.to("copy to the card")?)
    }

    /// Copies to the host at once, ahead of any queued launch.
    pub(crate) fn read<T: Pod>(&self, first: usize, count: usize) -> Result<Vec<T>> {
        let end = first.saturating_add(count).saturating_mul(size_of::<T>());
        assert!(end <= self.len, "a read past {} bytes", self.len);
        let mut values = vec![T::zeroed(); count];
        if let Some(device) = self.on_card().filter(|_| count > 0) {
            device.bind()?;
            let address = self.address + (first * size_of::<T>()) as u64;
            // SAFETY: the range was checked, and `values` outlives the wait.
            let started = unsafe { result::memcpy_dtoh_async(&mut values, address, device.stream) };
            started.to("copy from the card").and(device.synchronize())?;
        }
        Ok(values)
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if let Some(device) = &self.device {
            self.count(device, |total, bytes| *total -= bytes);
        }
        if let Some(device) = self.on_card() {
            device.free_later(self.address);
        }
    }
}

/// Page-locked host memory with an address on the card. Its owner touches it only while no launch
/// that names it is running, and drops it only while none is queued.
pub(crate) struct Mapped {
    device: Arc<Device>,
    host: *mut u8,
    /// What `host` points into, in a dry run.
    stand_in: Vec<u32>,
    address: u64,
    len: usize,
}

// SAFETY: it owns its allocation, like a `Box`.
unsafe impl Send for Mapped {}

impl Mapped {
    pub(crate) fn new(
        device: &Arc<Device>,
        len: usize,
    ) -> std::result::Result<Mapped, crate::CudaError> {
        if device.is_dry() {
            let mut stand_in = vec![0; len.div_ceil(4)];
            return Ok(Mapped {
                device: device.clone(),
                host: stand_in.as_mut_ptr().cast(),
                stand_in,
                address: DRY_ADDRESS,
                len,
            });
        }
        device.bind()?;
        // SAFETY: the memory is zeroed below, before anything reads it.
        let host = unsafe { result::malloc_host(len, sys::CU_MEMHOSTALLOC_DEVICEMAP) }
            .to("lock host memory")?;
        let mut mapped = Mapped {
            device: device.clone(),
            host: host.cast(),
            stand_in: Vec::new(),
            address: 0,
            len,
        };
        // SAFETY: `host` is a mapped allocation of `len` bytes.
        unsafe {
            mapped.host.write_bytes(0, len);
            sys::cuMemHostGetDevicePointer_v2(&mut mapped.address, host, 0)
                .to("map host memory")?;
        }
        Ok(mapped)
    }

    pub(crate) fn address(&self) -> u64 {
        self.address
    }

    pub(crate) fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the allocation is initialised, and no kernel that names it runs while its owner calls this.
        unsafe { std::slice::from_raw_parts_mut(self.host, self.len) }
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        if self.stand_in.is_empty() && self.device.bind().is_ok() {
            // SAFETY: this is the only owner. A failure only leaks.
            let _ = unsafe { result::free_host(self.host.cast()) };
        }
    }
}
