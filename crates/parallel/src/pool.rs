//! A fork and join for tasks of a few microseconds.
//!
//! Each thread starts on a contiguous share of the tasks, so that it reads memory as one stream,
//! and then steals from the far end of the others' shares. The caller waits for tasks, not for
//! threads: a worker that the system has descheduled between jobs holds nobody up.

use std::any::Any;
use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::sync::thread::{self, JoinHandle};
use crate::sync::{
    AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, POLLS_BEFORE_SLEEP, SPINS, fence,
};

type Job<'a> = &'a (dyn Fn(usize) + Sync);
type Fork = Box<dyn Fn(usize, Job<'_>) + Send>;
type Payload = Box<dyn Any + Send>;

/// Keeps a contended value off its neighbours' cache lines.
#[derive(Default)]
#[repr(align(128))]
struct Padded<T>(T);

#[derive(Default)]
struct Shared {
    /// Each thread's unclaimed tasks: the first in the low half, the end in the high half.
    shares: Vec<Padded<AtomicU64>>,
    /// Points at the running `Job`; valid while `unfinished` is above 0.
    job: AtomicPtr<()>,
    unfinished: Padded<AtomicUsize>,
    jobs_started: Padded<AtomicUsize>,
    sleepers: AtomicUsize,
    /// Whether `panic` holds anything, which spares a sound job the lock.
    panicked: AtomicBool,
    /// What the job's first task to panic threw.
    panic: Mutex<Option<Payload>>,
    closing: AtomicBool,
}

/// A fixed set of threads, the caller's among them.
pub struct ThreadPool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    /// Another library's threads, in place of `workers`.
    fork: Option<Fork>,
    /// Not `Sync`: there is one job at a time, and a task cannot start another.
    _one_caller: PhantomData<Cell<()>>,
}

impl ThreadPool {
    /// Starts `threads - 1` workers.
    pub fn new(threads: usize) -> std::io::Result<Self> {
        let shared = Shared::of(threads);
        let mut pool =
            ThreadPool { shared, workers: Vec::new(), fork: None, _one_caller: PhantomData };
        for index in 1..threads {
            let shared = Arc::clone(&pool.shared);
            let builder = thread::Builder::new().name(format!("blockdraft-{index}"));
            pool.workers.push(builder.spawn(move || shared.serve(index))?);
        }
        Ok(pool)
    }

    /// A pool that hands each job to another library's `threads` threads, such as rayon's.
    ///
    /// # Safety
    /// `fork(tasks, task)` must call `task` exactly once with each index below `tasks`, unless it
    /// panics, and with no other.
    pub unsafe fn borrowed(
        threads: usize,
        fork: impl Fn(usize, &(dyn Fn(usize) + Sync)) + Send + 'static,
    ) -> Self {
        let shared = Shared::of(threads);
        let fork: Fork = Box::new(fork);
        ThreadPool { shared, workers: Vec::new(), fork: Some(fork), _one_caller: PhantomData }
    }

    /// One thread for each physical core that this process may use, less ARM's efficiency cores.
    pub fn default_threads() -> usize {
        blockdraft_system::performance_cores()
    }

    /// The number of threads, the caller's included.
    pub fn threads(&self) -> usize {
        self.shared.shares.len()
    }

    /// Calls `task` once with each index below `tasks`, and returns when all have finished.
    /// A single task runs inline. If tasks panic, the first such panic goes on in the caller.
    pub fn run(&self, tasks: usize, task: impl Fn(usize) + Sync) {
        self.run_job(tasks, &task);
    }

    /// Calls `task(index, chunk)` for each chunk of `items`; the last chunk may be short.
    pub fn for_each_chunk<T: Send>(
        &self,
        items: &mut [T],
        chunk_len: usize,
        task: impl Fn(usize, &mut [T]) + Sync,
    ) {
        let len = items.len();
        let items = Disjoint::new(items);
        self.run(len.div_ceil(chunk_len), |index| {
            let start = index * chunk_len;
            // SAFETY: `run` passes each index once, and chunks do not overlap.
            task(index, unsafe { items.slice(start..len.min(start + chunk_len)) });
        });
    }

    fn run_job(&self, tasks: usize, job: Job<'_>) {
        let shared = &*self.shared;
        // `unfinished` is above 0 here only if a task has reached this pool through a thread-local.
        if tasks <= 1 || self.workers.is_empty() || shared.unfinished.0.load(Relaxed) > 0 {
            return match &self.fork {
                Some(fork) if tasks > 1 => fork(tasks, job),
                _ => (0..tasks).for_each(job),
            };
        }
        let total = u64::from(u32::try_from(tasks).expect("fewer than 2^32 tasks"));
        shared.job.store(std::ptr::from_ref(&job).cast_mut().cast(), Relaxed);
        shared.unfinished.0.store(tasks, Relaxed);
        let bound = |thread: usize| (total * thread as u64).div_ceil(self.threads() as u64);
        for (thread, share) in shared.shares.iter().enumerate() {
            share.0.store(bound(thread) | bound(thread + 1) << 32, Release);
        }
        // Workers borrow `job` from here until `unfinished` is 0, so nothing between may unwind.
        self.wake_workers();
        shared.work(0);
        let mut polls = 0;
        while shared.unfinished.0.load(Acquire) > 0 {
            idle(&mut polls);
        }
        if shared.panicked.swap(false, Relaxed) {
            let payload = shared.panic().take();
            resume_unwind(payload.expect("a task that panics leaves its payload"));
        }
    }

    fn wake_workers(&self) {
        self.shared.jobs_started.0.fetch_add(1, Release);
        // With a sleeper's fence: either it sees this job, or this thread sees it.
        fence(SeqCst);
        if self.shared.sleepers.load(Relaxed) > 0 {
            self.workers.iter().for_each(|worker| worker.thread().unpark());
        }
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.shared.closing.store(true, Relaxed);
        self.wake_workers();
        for worker in self.workers.drain(..) {
            // Workers catch their tasks' panics, so there is nothing to report.
            let _ = worker.join();
        }
    }
}

impl Shared {
    fn of(threads: usize) -> Arc<Shared> {
        let shares = (0..threads.max(1)).map(|_| Padded::default()).collect();
        Arc::new(Shared { shares, ..Shared::default() })
    }

    fn serve(&self, thread: usize) {
        loop {
            let seen = self.jobs_started.0.load(Acquire);
            if self.closing.load(Relaxed) {
                return;
            }
            self.work(thread);
            let mut polls = 0;
            while self.jobs_started.0.load(Relaxed) == seen {
                idle(&mut polls);
                if polls > POLLS_BEFORE_SLEEP {
                    self.sleepers.fetch_add(1, Relaxed);
                    fence(SeqCst);
                    if self.jobs_started.0.load(Relaxed) == seen {
                        thread::park();
                    }
                    self.sleepers.fetch_sub(1, Relaxed);
                }
            }
        }
    }

    /// Runs tasks until none is left to claim.
    fn work(&self, thread: usize) {
        let mut finished = 0;
        for owner in (thread..self.shares.len()).chain(0..thread) {
            while let Some(task) = claim(&self.shares[owner].0, owner == thread) {
                // SAFETY: the claimed task is still counted in `unfinished`, so `run_job` has not
                // returned and its job is alive. The claim acquired the store of the pointer.
                let job = unsafe { *self.job.load(Relaxed).cast::<Job<'_>>() };
                if let Err(payload) = catch_unwind(AssertUnwindSafe(|| job(task))) {
                    self.keep_panic(payload);
                }
                finished += 1;
            }
        }
        if finished > 0 {
            self.unfinished.0.fetch_sub(finished, Release);
        }
    }

    fn panic(&self) -> MutexGuard<'_, Option<Payload>> {
        self.panic.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Never drops a payload: its destructor could panic in turn, and unwind out of a running job.
    #[cold]
    fn keep_panic(&self, payload: Payload) {
        match &mut *self.panic() {
            Some(_) => std::mem::forget(payload),
            first => *first = Some(payload),
        }
        self.panicked.store(true, Relaxed);
    }
}

/// Takes the first task of a share for its owner, or the last for a thief.
fn claim(share: &AtomicU64, owned: bool) -> Option<usize> {
    let bounds = |packed: u64| (packed as u32, (packed >> 32) as u32);
    let before = share.fetch_update(AcqRel, Acquire, |packed| {
        let (first, end) = bounds(packed);
        (first < end).then(|| if owned { packed + 1 } else { packed - (1 << 32) })
    });
    let (first, end) = bounds(before.ok()?);
    Some(if owned { first } else { end - 1 } as usize)
}

fn idle(polls: &mut u32) {
    *polls = polls.saturating_add(1);
    if *polls < SPINS { std::hint::spin_loop() } else { thread::yield_now() }
}

/// A mutable slice that tasks share by writing to different parts of it.
pub struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    _borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: the only access is `slice`, whose contract gives each element to one thread at a time.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    /// Borrows `items` for sharing.
    pub fn new(items: &'a mut [T]) -> Self {
        Disjoint { start: items.as_mut_ptr(), len: items.len(), _borrow: PhantomData }
    }

    /// The elements in `range`. Panics if it is out of bounds.
    ///
    /// # Safety
    /// No other slice that overlaps `range` may be alive while the result is.
    #[allow(clippy::mut_from_ref)]
    #[inline(always)]
    pub unsafe fn slice(&self, range: Range<usize>) -> &mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is within the borrowed slice, and the caller keeps it exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }
}
