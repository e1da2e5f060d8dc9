//! Stacks of which only some matrices are in memory. The others are read and packed as they are needed.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use blockdraft_parallel::{LANES, ThreadPool};

use crate::{MatrixSource, Packed, Slots, SourceError, Stacked};

/// A call holds at most one in this many of the slots at a time, so that a prompt, which needs every matrix,
/// leaves those in place that are used most.
const HELD_SHARE: usize = 4;

pub(crate) struct Pager {
    pub(crate) source: Arc<dyn MatrixSource + Send>,
    pub(crate) slots: Slots,
    /// The matrix of each slot in turn.
    pub(crate) resident: Packed,
}

/// A stack, for the length of one call.
pub(crate) struct Held<'a> {
    stack: Stacked<'a>,
    panels_each: usize,
    pager: Option<MutexGuard<'a, Pager>>,
}

impl<'a> Held<'a> {
    /// The arguments are those of [`Slots::note`].
    pub(crate) fn new(stack: Stacked<'a>, uses: &[(usize, usize)], rows: usize) -> Self {
        let lock = |pager: &'a Mutex<Pager>| pager.lock().unwrap_or_else(PoisonError::into_inner);
        let mut pager = stack.packed.pager.as_deref().map(lock);
        if let Some(pager) = &mut pager {
            pager.slots.note(uses, rows);
        }
        Held { stack, panels_each: stack.outputs() / LANES, pager }
    }

    /// The most matrices to [`hold`](Self::hold) together.
    pub(crate) fn at_once(&self) -> usize {
        self.pager.as_ref().map_or(usize::MAX, |pager| pager.slots.count().div_ceil(HELD_SHARE))
    }

    /// Has these in memory, until it is called again.
    pub(crate) fn hold(
        &mut self,
        pool: &ThreadPool,
        matrices: &[usize],
    ) -> Result<(), SourceError> {
        let Some(Pager { source, slots, resident }) = self.pager.as_deref_mut() else {
            return Ok(());
        };
        for &matrix in matrices {
            if slots.slot_of(matrix).is_some() {
                continue;
            }
            let slot = slots.coldest(matrices).expect("there are slots for all that are held");
            // It is empty until it has been read whole.
            slots.put(slot, None);
            let panels = slot * self.panels_each..(slot + 1) * self.panels_each;
            resident.fill(pool, panels, (&**source, matrix * self.panels_each * LANES));
            source.check()?;
            slots.put(slot, Some(matrix));
        }
        Ok(())
    }

    /// What has a matrix that is held, with its factor, and its first panel there.
    pub(crate) fn find(&self, matrix: usize) -> ((&Packed, f32), usize) {
        let (packed, place) = match &self.pager {
            Some(pager) => (&pager.resident, pager.slots.slot_of(matrix).expect("it is held")),
            None => (self.stack.packed, matrix),
        };
        ((packed, self.stack.scales[matrix]), place * self.panels_each)
    }
}
