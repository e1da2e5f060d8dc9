//! What a backend may do without. It is asked, so that it has nothing to declare.

use blockdraft_backend::{
    Backend, BackendError, KvFormat, KvShape, Layout, PAGE_LEN, Result, Sparsity, StateShape,
};

/// Whether it runs recurrent layers.
pub(crate) fn has_state<B: Backend>(b: &mut B) -> bool {
    is_supported(b.state(StateShape::new([2, 16], [6, 16], 4)))
}

/// Whether it runs sparse attention and n-grams.
pub(crate) fn has_trails<B: Backend>(b: &mut B) -> bool {
    let (mut trail, mut batch) =
        (b.kv(KvShape::trail(1, 32, KvFormat::F32)).unwrap(), Default::default());
    b.prepare(&mut batch, &Layout::new(), &mut trail).unwrap();
    let [mut out, mut no_rows] = Default::default();
    b.write(&mut no_rows, &[], 32).unwrap();
    is_supported(b.choose_groups(&mut out, &no_rows, (&trail, 0), Sparsity::new(1, 1), &batch))
}

/// Whether it copies its caches from the host, as a cache on disk needs.
pub(crate) fn shares_bytes<B: Backend>(b: &mut B) -> bool {
    let shape = KvShape::new(1, 1, 16, KvFormat::F16);
    let mut kv = b.kv(shape).unwrap();
    is_supported(b.write_page(&mut kv, 0, &vec![0; PAGE_LEN * shape.slot_bytes()]))
}

/// Any other error is a failure, which the check itself will show.
fn is_supported<T>(result: Result<T>) -> bool {
    !matches!(result, Err(BackendError::Unsupported { .. }))
}
