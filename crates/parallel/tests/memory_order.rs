//! The pool under loom, which tries the orders of loads and stores that a CPU such as ARM's may show.

#[path = "../src/pool.rs"]
#[allow(dead_code, unreachable_pub, reason = "the library uses the rest")]
mod pool;

mod sync {
    pub(crate) use loom::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, fence};
    pub(crate) use loom::thread;

    // Workers go to sleep at once, so that every wake-up is tried.
    pub(crate) const SPINS: u32 = 1;
    pub(crate) const POLLS_BEFORE_SLEEP: u32 = 0;
}

use loom::cell::UnsafeCell;
use pool::ThreadPool;

/// Plain memory, on which loom reports any access that is not ordered after the last.
#[derive(Default)]
struct Counter(UnsafeCell<usize>);

// SAFETY: loom's threads take turns, and it stops at a race before the access is made.
unsafe impl Sync for Counter {}

impl Counter {
    fn raise(&self) -> usize {
        // SAFETY: as above.
        self.0.with_mut(|count| unsafe { count.replace(*count + 1) })
    }
}

/// A lost wake-up would show as a deadlock when the pool is dropped.
#[test]
fn tasks_see_their_callers_writes_and_it_sees_theirs() {
    for (threads, jobs, preemptions) in [(2, 1, 2), (2, 2, 1)] {
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(preemptions);
        model.check(move || {
            let (pool, counters) = (ThreadPool::new(threads).unwrap(), <[Counter; 2]>::default());
            for job in 0..jobs {
                counters.iter().for_each(|own| assert_eq!(own.raise(), 2 * job));
                pool.run(counters.len(), |task| _ = counters[task].raise());
            }
            counters.iter().for_each(|own| assert_eq!(own.raise(), 2 * jobs));
        });
    }
}
