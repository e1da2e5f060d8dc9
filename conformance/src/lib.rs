//! The checks that every backend must pass: each operation agrees with the scalar reference, and
//! gives a row the same bits in any batch. Then tiny models, which come with this crate, must give
//! their reference implementations' outputs. A failed check panics.
//!
//! ```no_run
//! blockdraft_conformance::run(&mut blockdraft_backend::Reference);
//! ```
//!
//! The example `own_backend` is a whole backend to start from.

mod abilities;
mod attention;
mod drafters;
mod experts;
mod fixtures;
mod matmul;
mod models;
mod recurrent;
mod residual;
mod rows;
mod sparse;
mod stored;
mod streams;
mod values;
mod vision;

use blockdraft_backend::{Backend, ImageSpan, KvFormat, KvShape, Layout, Paged};
use blockdraft_verify::Tree;

use crate::values::random_floats;

pub use crate::fixtures::use_fixtures_in;

const DELTA_NET: &str = "DeltaNet agrees with the reference, on any tree";
const SPARSE: &str = "sparse attention agrees with the reference";
const SPARSE_TREES: &str = "a tree chooses its groups as plain decoding does";
const NGRAMS: &str = "n-grams agree with the reference, on any tree";
const STORED: &str = "a sequence goes on from its bytes";

/// A named check.
pub type Check<B> = (&'static str, fn(&mut B));

/// Every check.
pub fn checks<B: Backend>() -> Vec<Check<B>> {
    vec![
        ("matmul agrees with the reference", matmul::agrees),
        ("matmul is exact at the extremes", matmul::cannot_overflow),
        ("matmul is width-invariant", matmul::is_width_invariant),
        ("a shortlist scores its tokens as the whole head does", matmul::shortlists_agree),
        ("a norm follows an addition, at any width", residual::norms_follow_additions),
        ("experts agree with the reference", experts::agree),
        ("experts are width-invariant", experts::are_width_invariant),
        ("attention agrees with the reference", attention::agrees),
        ("a wide block attends as the reference does", attention::wide_blocks_agree),
        ("a tree attends as plain decoding does", attention::trees_match_plain_decoding),
        ("a prompt attends as plain decoding does", attention::prompts_match_plain_decoding),
        ("a fork and its parent go their own ways", attention::forks_are_independent),
        ("RoPE and attention hold at position 262,143", attention::far_positions_match_float64),
        (SPARSE, sparse::agrees),
        (SPARSE_TREES, sparse::trees_match_plain_decoding),
        (DELTA_NET, recurrent::agrees),
        ("operations on streams agree with the reference", streams::agree),
        (NGRAMS, streams::ngrams_agree),
        ("row operations agree with the reference", rows::agree),
        ("layer norm, bias and GELU agree with the reference", vision::operations_agree),
        ("lattices agree with the reference", rows::lattices_agree),
        ("walks agree with the reference", rows::walks_agree),
        ("targets match their goldens", models::targets_match_goldens),
        ("the vision tower matches its goldens", vision::matches_goldens),
        ("drafters match their goldens", drafters::match_goldens),
        ("speculation changes no bit", models::speculation_changes_no_bit),
        (STORED, stored::sequences_go_on),
    ]
}

/// The checks that apply to `b`. A backend may refuse recurrent layers, sparse attention with n-grams, and
/// a cache on disk.
pub fn checks_for<B: Backend>(b: &mut B) -> Vec<Check<B>> {
    let mut checks = checks();
    checks.retain(|&(name, _)| match name {
        DELTA_NET => abilities::has_state(b),
        SPARSE | SPARSE_TREES | NGRAMS => abilities::has_trails(b),
        STORED => abilities::shares_bytes(b),
        _ => true,
    });
    checks
}

/// Runs the checks that apply to `b`, and prints each one's name before it starts.
pub fn run<B: Backend>(b: &mut B) {
    let applicable = checks_for(b);
    for (name, check) in checks() {
        if applicable.iter().any(|&(own, _)| own == name) {
            println!("checking: {name}");
            check(b);
        } else {
            println!("skipped, as the backend refuses it: {name}");
        }
    }
    println!("passed {} checks", applicable.len());
}

fn buffer<B: Backend>(b: &mut B, values: &[f32], columns: usize) -> B::Buffer {
    let mut buffer = Default::default();
    b.write(&mut buffer, values, columns).unwrap();
    buffer
}

fn random_buffer<B: Backend>(b: &mut B, seed: u64, rows: usize, columns: usize) -> B::Buffer {
    buffer(b, &random_floats(seed, rows * columns), columns)
}

/// A batch of new sequences, for operations that use no cache. The first starts with an image.
fn batch<B: Backend>(b: &mut B, trees: &[Tree], picks: &[usize]) -> B::Batch {
    let mut cache = Paged::new(b, KvShape::new(1, 1, 16, KvFormat::F16)).unwrap();
    let (mut layout, mut batch) = (Layout::new(), Default::default());
    for (sequence, tree) in trees.iter().enumerate() {
        cache.place(&mut layout, sequence, tree.clone());
        if sequence == 0 {
            layout.set_images(&[ImageSpan { start: 0, rows: 2, columns: 2 }]);
        }
    }
    layout.pick(picks.iter().copied());
    b.prepare(&mut batch, &layout, &mut cache.storage).unwrap();
    batch
}

/// Mostly deep, with branches at any depth. Siblings hold different tokens, all below `vocab`.
fn random_tree(rng: &mut fastrand::Rng, width: usize, vocab: u32) -> Tree {
    let mut tree = Tree::new(rng.u32(..vocab));
    while tree.width() < width {
        let (parent, token) =
            (rng.usize(tree.width().saturating_sub(4)..tree.width()), rng.u32(..vocab));
        if tree.child(parent, token).is_none() {
            tree.push(parent, token);
        }
    }
    tree
}
