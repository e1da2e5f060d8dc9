//! What the pool synchronises with. tests/memory_order.rs puts loom's in its place.

pub(crate) use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, fence};
pub(crate) use std::thread;

/// Idle polls before a thread starts to yield its core, and before a worker sleeps.
pub(crate) const SPINS: u32 = 1 << 10;
pub(crate) const POLLS_BEFORE_SLEEP: u32 = SPINS + (1 << 11);
