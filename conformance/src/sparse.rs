//! `store_groups`, `choose_groups` and `attend_chosen`.

use blockdraft_backend::{
    Backend, KvFormat, KvShape, Layout, Norm, Paged, Reference, Rotation, Sparsity,
};
use blockdraft_verify::Tree;

use crate::values::{assert_close, bits, random_floats};
use crate::{buffer, random_tree};

#[derive(Clone, Copy, Debug)]
struct Case {
    /// The indexer's heads, and their size. With one head, half of all groups tie at zero.
    indexer: (usize, usize),
    /// Query heads, KV heads and their size.
    heads: (usize, usize, usize),
    /// A group's positions, and the most groups.
    groups: (usize, usize),
    format: KvFormat,
    committed: u32,
}

#[rustfmt::skip]
const CASES: [Case; 6] = [
    Case { indexer: (1, 24), heads: (2, 1, 16), groups: (3, 40), format: KvFormat::F32, committed: 190 },
    // Some rows of the tree have no choice yet.
    Case { indexer: (4, 256), heads: (8, 1, 256), groups: (4, 8), format: KvFormat::F16, committed: 30 },
    Case { indexer: (18, 128), heads: (4, 2, 72), groups: (4, 3), format: KvFormat::Q8_0, committed: 125 },
    Case { indexer: (1, 16), heads: (2, 2, 32), groups: (1, 5), format: KvFormat::Q4_0, committed: 0 },
    // Most pages hold nothing that is chosen.
    Case { indexer: (2, 16), heads: (2, 1, 16), groups: (2, 4), format: KvFormat::F16, committed: 1100 },
    Case { indexer: (2, 32), heads: (2, 1, 16), groups: (5, 70), format: KvFormat::F16, committed: 505 },
];

/// The second layer of a cache and of a trail, in which a row's queries, keys and values follow from its token.
struct Caches<B: Backend> {
    case: Case,
    kv: Paged<B>,
    trail: Paged<B>,
}

impl<B: Backend> Caches<B> {
    /// With the case's committed positions in sequence 0.
    fn new(b: &mut B, case: Case) -> Self {
        let Case { indexer, heads: (_, kv_heads, head_dim), format, .. } = case;
        let kv = Paged::new(b, KvShape::new(2, kv_heads, head_dim, format)).unwrap();
        let format = if format == KvFormat::F32 { format } else { KvFormat::F16 };
        let trail = Paged::new(b, KvShape::trail(2, indexer.1, format)).unwrap();
        let mut caches = Caches { case, kv, trail };
        if case.committed > 0 {
            let chain = Tree::chain(&Vec::from_iter(1000..1000 + case.committed));
            caches.store(b, &[(0, &chain)]);
            caches.commit(b, &Vec::from_iter(0..chain.width()));
        }
        caches
    }

    fn sparsity(&self) -> Sparsity {
        Sparsity::new(self.case.groups.0, self.case.groups.1)
    }

    fn store(&mut self, b: &mut B, trees: &[(usize, &Tree)]) -> [B::Batch; 2] {
        let Case { indexer: (_, len), heads: (_, kv_heads, head_dim), .. } = self.case;
        let batches = [&mut self.kv, &mut self.trail].map(|cache| {
            let (mut layout, mut batch) = (Layout::new(), B::Batch::default());
            trees
                .iter()
                .for_each(|&(sequence, tree)| _ = cache.place(&mut layout, sequence, tree.clone()));
            layout.turn_in_runs(self.case.groups.0);
            cache.prepare(b, &mut batch, &layout).unwrap();
            batch
        });
        let [keys, values, small] = [(0, kv_heads * head_dim), (1, kv_heads * head_dim), (2, len)]
            .map(|(part, columns)| rows_of(b, trees, part, columns));
        b.store_kv(&mut self.kv.storage, 1, [&keys, &values], &batches[0]).unwrap();
        let rotation = Rotation::new(b, &[1.0, 0.3, 0.01], 1.0).unwrap();
        let (norm, mut angles) =
            (Norm::new(b.vector(&random_floats(1, len)).unwrap(), 0.01), Default::default());
        b.rope_angles(&mut angles, &rotation, &batches[1]).unwrap();
        let sparsity = self.sparsity();
        b.store_groups(
            (&mut self.trail.storage, 1),
            (&small, &norm),
            &angles,
            sparsity,
            &batches[1],
        )
        .unwrap();
        batches
    }

    /// The groups that the rows choose, and what they attend to in those, or else in the `given` ones.
    fn pass(
        &mut self,
        b: &mut B,
        trees: &[(usize, &Tree)],
        given: Option<&[f32]>,
    ) -> [Vec<f32>; 2] {
        let (Case { indexer, heads, .. }, sparsity) = (self.case, self.sparsity());
        let batches = self.store(b, trees);
        let [small, queries] = [(3, indexer.0 * indexer.1), (4, heads.0 * heads.2)]
            .map(|(part, columns)| rows_of(b, trees, part, columns));
        let [mut chosen, mut out] = Default::default();
        b.choose_groups(&mut chosen, &small, (&self.trail.storage, 1), sparsity, &batches[1])
            .unwrap();
        let given = given.map(|own| buffer(b, own, sparsity.most_groups));
        let seen = (given.as_ref().unwrap_or(&chosen), sparsity);
        b.attend_chosen(
            &mut out,
            (&queries, Some(&queries)),
            (&self.kv.storage, 1),
            seen,
            &batches[0],
        )
        .unwrap();
        [chosen, out].map(|own| b.read(&own).unwrap())
    }

    fn commit(&mut self, b: &mut B, path: &[usize]) {
        for cache in [&mut self.kv, &mut self.trail] {
            cache.commit(b, 0, path).unwrap();
        }
    }
}

fn rows_of<B: Backend>(
    b: &mut B,
    trees: &[(usize, &Tree)],
    part: u64,
    columns: usize,
) -> B::Buffer {
    let tokens = trees.iter().flat_map(|(_, tree)| tree.tokens());
    let rows = tokens.flat_map(|&token| random_floats(u64::from(token) * 5 + part, columns));
    buffer(b, &Vec::from_iter(rows.map(|x| 2.0 * x)), columns)
}

pub(crate) fn agrees<B: Backend>(b: &mut B) {
    let (tree, chain) =
        (random_tree(&mut fastrand::Rng::with_seed(2), 21, 999), Tree::chain(&[4, 5, 6]));
    let trees = [(1, &chain), (0, &tree)];
    for case in CASES {
        let [chosen, found] = Caches::new(b, case).pass(b, &trees, None);
        let reference = &mut Reference;
        let [best, expected] = Caches::new(reference, case).pass(reference, &trees, Some(&chosen));
        // In half precision, a near tie may go either way.
        let (tolerance, most_swaps) =
            if case.format == KvFormat::F32 { (2e-5, 0) } else { (4e-3, 2) };
        let rows = chosen.chunks(case.groups.1).zip(best.chunks(case.groups.1));
        let differing = Vec::from_iter(rows.filter(|(own, best)| own != best));
        let swaps = differing
            .iter()
            .flat_map(|(own, best)| own.iter().filter(|group| !best.contains(group)));
        let is_alike = swaps.count() == differing.len() && differing.len() <= most_swaps;
        assert!(is_alike, "{case:?}: the groups, and the reference's, are {differing:?}");
        assert_close(&found, &expected, tolerance, format_args!("{case:?}"));
    }
}

pub(crate) fn trees_match_plain_decoding<B: Backend>(b: &mut B) {
    let mut rng = fastrand::Rng::with_seed(3);
    for case in CASES {
        let tree = random_tree(&mut rng, 24, 999);
        let [mut wide, mut plain] = [(); 2].map(|()| Caches::new(b, case));
        let together = wide.pass(b, &[(0, &tree), (1, &Tree::new(1))], None);
        let mut path = Vec::from_iter(std::iter::successors(Some(23), |&node| tree.parent(node)));
        path.reverse();
        for &node in &path {
            let alone = plain.pass(b, &[(0, &Tree::new(tree.tokens()[node]))], None);
            for (together, alone) in together.iter().zip(alone) {
                let own = &together[node * alone.len()..][..alone.len()];
                assert!(bits(own) == bits(&alone), "node {node}, {case:?}");
            }
            plain.commit(b, &[0]);
        }
        wide.commit(b, &path);
        let next = Tree::chain(&[7, 8, 9, 10, 11]);
        let [after_tree, after_plain] =
            [wide, plain].map(|mut own| bits(&own.pass(b, &[(0, &next)], None).concat()));
        assert!(after_tree == after_plain, "after committing {path:?}, {case:?}");
    }
}
