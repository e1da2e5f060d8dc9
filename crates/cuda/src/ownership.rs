//! Keeps kernels from memory that their backend does not own.
//!
//! A launch names memory by its address, and a card checks none. An address is good until the
//! queue of its own device has run, since dropped memory is freed only then. So every operation
//! first checks that its operands are on this device, and that any table of addresses is current.

use std::sync::Arc;

use blockdraft_backend::{Norm, Result, Stack};

use crate::batch::Batch;
use crate::device::Device;
use crate::memory::Memory;
use crate::{Cuda, CudaError};

/// Something that may hold memory on a card.
pub(crate) trait Resident {
    /// Whether all the memory that it holds, if any, is `device`'s.
    fn is_on(&self, device: &Arc<Device>) -> bool;
}

impl<T: Resident> Resident for Option<&T> {
    fn is_on(&self, device: &Arc<Device>) -> bool {
        self.is_none_or(|value| value.is_on(device))
    }
}

impl Resident for Norm<Cuda> {
    fn is_on(&self, device: &Arc<Device>) -> bool {
        self.gain.is_on(device)
    }
}

impl Resident for Stack<Cuda> {
    fn is_on(&self, device: &Arc<Device>) -> bool {
        let lent = self.matrix.lent.as_ref().map(|(lent, _)| &**lent);
        self.matrix.records.is_on(device) && lent.is_on(device) && self.scales.is_on(device)
    }
}

/// Memory that a queued copy fills with addresses, which are garbage if that copy never ran.
#[derive(Default)]
pub(crate) struct AddressTables {
    pub(crate) memory: Memory,
    /// How often the queue had failed when the copy was queued.
    pub(crate) failures: u64,
}

impl Cuda {
    #[track_caller]
    pub(crate) fn assert_owns(&self, operands: &[&dyn Resident]) {
        assert!(
            operands.iter().all(|operand| operand.is_on(&self.queue.device)),
            "an operand belongs to another `Cuda`; use it only with the one that made it"
        );
    }

    /// [`assert_owns`](Self::assert_owns), for an operation that reads a batch.
    #[track_caller]
    pub(crate) fn check_pass(&self, batch: &Batch, operands: &[&dyn Resident]) -> Result<()> {
        self.assert_owns(&[batch]);
        self.assert_owns(operands);
        if batch.rows == 0 { Ok(()) } else { self.check_current(&batch.store) }
    }

    pub(crate) fn check_current(&self, tables: &AddressTables) -> Result<()> {
        if tables.failures == self.queue.failures {
            Ok(())
        } else {
            Err(CudaError::LostPass.into())
        }
    }
}

#[cfg(all(test, feature = "emulated"))]
mod tests {
    use blockdraft_backend::{Backend, KvFormat, KvShape, Layout, Paged};
    use blockdraft_testkit::assert_refused;
    use blockdraft_verify::Tree;

    use crate::Cuda;
    use crate::queue::Grid;

    #[test]
    fn a_pass_that_a_failure_dropped_must_be_prepared_again() {
        let mut cuda = Cuda::emulated().unwrap();
        let mut cache = Paged::new(&mut cuda, KvShape::new(1, 1, 16, KvFormat::F16)).unwrap();
        let mut layout = Layout::new();
        cache.place(&mut layout, 0, Tree::new(0));
        let mut x = Default::default();
        cuda.write(&mut x, &[1.0; 16], 16).unwrap();

        // No card takes this grid, so the batch's tables, which are queued behind it, never arrive.
        let args: crate::args::ScaleArgs = bytemuck::Zeroable::zeroed();
        let kernel = crate::kernels::Kernel::new("rows", "scale_logits");
        cuda.queue.launch(kernel, Grid::new([1, 1 << 16], 32), args).unwrap();
        let mut batch = Default::default();
        cache.prepare(&mut cuda, &mut batch, &layout).unwrap();
        assert_refused(cuda.finish(), &["grid"]);

        let stored = cuda.store_kv(&mut cache.storage, 0, [&x, &x], &batch);
        assert_refused(stored, &["prepare it again"]);
        cache.prepare(&mut cuda, &mut batch, &layout).unwrap();
        cuda.store_kv(&mut cache.storage, 0, [&x, &x], &batch).unwrap();
    }
}
