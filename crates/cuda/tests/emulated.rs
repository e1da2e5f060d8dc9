//! The queue's promises, on the emulated card. gpu-check's test runs the conformance suite there.

use blockdraft_backend::{Backend, Norm};
use blockdraft_cuda::Cuda;

#[test]
fn a_queue_that_comes_again_is_replayed_on_fresh_data() {
    let mut cuda = Cuda::emulated().unwrap();
    let norm = Norm::new(cuda.vector(&[1.0; 4]).unwrap(), 0.0);
    let (mut x, mut y) = Default::default();
    for (round, sign) in [1.0, -1.0, 1.0, -1.0].into_iter().enumerate() {
        cuda.write(&mut x, &[3.0 * sign; 4], 4).unwrap();
        cuda.rms_norm(&mut y, &x, &norm).unwrap();
        assert_eq!(cuda.kernel_launches(), round as u64, "nothing runs until it is needed");
        assert_eq!(cuda.read(&y).unwrap(), [sign; 4]);
        assert_eq!(cuda.graph_replays(), round as u64);
    }
}

#[test]
fn a_profile_names_each_kernel() {
    let (mut cuda, mut x) = (Cuda::emulated().unwrap(), Default::default());
    cuda.write(&mut x, &[1.0], 1).unwrap();
    cuda.start_profile();
    (0..2).for_each(|_| cuda.scale_logits(&mut x, 3.0, None).unwrap());
    let rows = cuda.finish_profile().unwrap().rows();
    assert_eq!((rows.len(), rows[0].0, rows[0].1), (1, "scale_logits", 2));
    assert_eq!(cuda.read(&x).unwrap(), [9.0]);
}

#[test]
fn one_process_has_one_driver() {
    let _emulated = Cuda::emulated().unwrap();
    blockdraft_testkit::assert_refused(
        Cuda::new(),
        &["both a real CUDA driver and the emulated one"],
    );
}
