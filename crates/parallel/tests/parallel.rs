//! Every instruction set against plain Rust, and the pool's promises.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use blockdraft_parallel::{Floats, Ints, Isa, LANES, Simd, ThreadPool, exp, vectorize};

/// The bits of every operation's result.
#[inline(always)]
fn everything<S: Simd>(s: S, [a, b]: &[[f32; LANES]; 2], bytes: &[u8; 64]) -> Vec<u32> {
    let (a, b, codes) = (s.load(a), s.load(b), s.load_bytes(bytes));
    let halves = a.to_f16();
    let (small, quads) = (codes.byte_field(0, 7), (codes ^ codes << 3).to_array());
    let dot = s.splat_int(0).add_dot(small, codes << 3).widen();
    let mut bits =
        vec![a.sum().to_bits(), a.largest().to_bits(), a.greater(b).into(), codes.sum() as u32];
    bits.extend(halves.iter().chain(&(a * b).round().to_i8()).map(|&byte| u32::from(byte)));
    bits.extend((dot + (codes >> 5 | a.round())).to_array().map(|lane| lane as u32));
    let entries = (codes & s.splat_int(0x0f0f_0f0f)).look_up(&bytes.as_chunks().0[2]);
    bits.extend(entries.to_array().map(|lane| lane as u32));
    let mut ints = vec![codes.byte_field(2, 2), codes.byte_field(4, 4)];
    let pairs = [0, 1].map(|half| {
        let start = s.join_rows([codes, dot], half) + s.splat_pair([quads[0], quads[1]]);
        s.add_pair_dots(start, [small, codes.byte_field(1, 7)], half, &quads.as_chunks().0[1])
    });
    ints.extend([s.part_rows(pairs, 0), s.part_rows(pairs, 1)]);
    for quad in 0..8 {
        ints.push(s.add_quad_dots(s.splat_int(0), small, &quads.as_chunks().0[1], quad).widen());
    }
    bits.extend(ints.into_iter().flat_map(Ints::to_array).map(|lane| lane as u32));
    let loaded = [
        s.load_f16(&halves),
        s.load_bf16(&halves),
        s.load_i8(&bytes.as_chunks().0[1]),
        codes.to_floats(),
    ];
    for floats in
        [a + b, a - b, a / b, a.mul_add(b, a), a.max(b), a.min(b), a.swap_pairs(), exp(s, a)]
            .into_iter()
            .chain(loaded)
    {
        bits.extend(floats.to_array().map(f32::to_bits));
    }
    bits
}

#[test]
fn every_instruction_set_gives_the_scalar_bits() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..2000 {
        let floats = [(); 2].map(|()| [(); LANES].map(|()| rng.f32() * 200.0 - 100.0));
        let bytes = [(); 64].map(|()| rng.u8(..));
        let expected = vectorize!(Isa::SCALAR, |s| everything(s, &floats, &bytes));
        for isa in Isa::available() {
            assert_eq!(vectorize!(isa, |s| everything(s, &floats, &bytes)), expected, "{isa}");
        }
    }
}

#[test]
fn the_larger_or_smaller_of_a_nan_is_the_other_operand() {
    for isa in Isa::available() {
        let [a, b, c, d] = vectorize!(isa, |s| {
            let (nan, one) = (s.splat(f32::NAN), s.splat(1.0));
            [nan.max(one), nan.min(one), one.max(nan), one.min(nan)].map(|own| own.to_array()[3])
        });
        assert!(a == 1.0 && b == 1.0 && c.is_nan() && d.is_nan(), "{isa}");
    }
}

#[test]
fn exp_is_accurate_and_exact_at_its_ends() {
    let exp = |x: f32| vectorize!(Isa::best(), |s| exp(s, s.splat(x)).to_array()[0]);
    for x in (-8700..8700).map(|step| step as f32 / 100.0) {
        assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 3e-7, "{x}");
    }
    assert_eq!([0.0, -88.0, f32::NEG_INFINITY].map(exp), [1.0, 0.0, 0.0]);
}

#[test]
fn each_task_runs_exactly_once() {
    for threads in [1, 2, 5] {
        let pool = ThreadPool::new(threads).unwrap();
        for tasks in (0..3000).map(|job| job % 37) {
            let runs: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
            pool.run(tasks, |task| _ = runs[task].fetch_add(1, Relaxed));
            assert!(
                runs.iter().all(|runs| runs.load(Relaxed) == 1),
                "{threads} threads, {tasks} tasks"
            );
        }
    }
}

#[test]
fn a_panic_reaches_the_caller_and_spares_the_pool() {
    let pool = ThreadPool::new(3).unwrap();
    assert!(catch_unwind(AssertUnwindSafe(|| pool.run(9, |task| assert_ne!(task, 7)))).is_err());
    let mut items = [0; 10];
    pool.for_each_chunk(&mut items, 4, |index, chunk| chunk.fill(index));
    assert_eq!(items, [0, 0, 0, 0, 1, 1, 1, 1, 2, 2]);
}

/// Unwinding any earlier would free the closure under the workers that still run it.
#[test]
fn a_payload_that_panics_when_dropped_does_not_end_a_job_early() {
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            panic!("the payload was dropped");
        }
    }
    let pool = ThreadPool::new(3).unwrap();
    let caller = std::thread::current().id();
    let thrown = AtomicUsize::new(0);
    let started = AtomicUsize::new(0);
    let task = |_| {
        started.fetch_add(1, Relaxed);
        if std::thread::current().id() == caller {
            thrown.fetch_add(1, Relaxed);
            std::panic::panic_any(Bomb);
        }
        // Workers hold their first tasks until the caller has thrown.
        while thrown.load(Relaxed) == 0 {
            std::thread::yield_now();
        }
    };
    let payload = catch_unwind(AssertUnwindSafe(|| pool.run(64, task))).unwrap_err();
    assert!(payload.is::<Bomb>(), "the caller gets the task's own panic");
    assert_eq!(started.load(Relaxed), 64);
    std::mem::forget(payload);
}

#[test]
fn a_borrowed_pool_runs_its_tasks_on_the_lenders_threads() {
    let fork = |tasks: usize, task: &(dyn Fn(usize) + Sync)| {
        std::thread::scope(|scope| {
            (0..tasks).for_each(|index| drop(scope.spawn(move || task(index))))
        });
    };
    // SAFETY: `fork` passes each index once.
    let pool = unsafe { ThreadPool::borrowed(3, fork) };
    let caller = std::thread::current().id();
    let mut seen = [(usize::MAX, caller); 5];
    pool.for_each_chunk(&mut seen, 2, |index, own| own.fill((index, std::thread::current().id())));
    assert_eq!(seen.map(|(index, _)| index), [0, 0, 1, 1, 2]);
    assert!(seen.iter().all(|&(_, thread)| thread != caller));
    assert_eq!(pool.threads(), 3);
}
