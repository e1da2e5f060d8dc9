//! `store_kv`, `attend`, `move_slots` and `copy_page`.

use blockdraft_backend::{
    Backend, Heads, KvFormat, KvShape, Layout, Mask, Paged, Reference, Rotation,
};
use blockdraft_verify::Tree;

use crate::values::{assert_close, bits, random_floats};
use crate::{buffer, random_tree};

/// Query heads, KV heads and head size: those of the fixtures, of SmolLM2, of larger models and of towers.
const HEADS: [(usize, usize, usize); 7] =
    [(4, 2, 16), (3, 1, 64), (2, 2, 48), (16, 1, 128), (6, 1, 256), (4, 2, 72), (2, 1, 24)];

/// The second layer of a cache, in which a row's query, key and value follow from its token.
struct Cache<B: Backend> {
    paged: Paged<B>,
    columns: [usize; 3],
}

impl<B: Backend> Cache<B> {
    fn new(
        b: &mut B,
        (heads, kv_heads, head_dim): (usize, usize, usize),
        format: KvFormat,
    ) -> Self {
        let paged = Paged::new(b, KvShape::new(2, kv_heads, head_dim, format)).unwrap();
        Cache { paged, columns: [heads, kv_heads, kv_heads].map(|heads| heads * head_dim) }
    }

    /// Stores a tree for each of some sequences, and attends if there is a mask.
    fn pass(&mut self, b: &mut B, trees: &[(usize, &Tree)], mask: Option<Mask>) -> Vec<f32> {
        let (mut layout, mut batch, mut out) =
            (Layout::new(), Default::default(), Default::default());
        for &(sequence, tree) in trees {
            self.paged.place(&mut layout, sequence, tree.clone());
        }
        self.paged.prepare(b, &mut batch, &layout).unwrap();
        let [queries, keys, values] = [(0, 8.0), (1, 1.0), (2, 1.0)].map(|(part, scale)| {
            let tokens = trees.iter().flat_map(|(_, tree)| tree.tokens());
            let rows = tokens.flat_map(|&token| {
                random_floats(u64::from(token) * 3 + part as u64, self.columns[part])
            });
            buffer(b, &Vec::from_iter(rows.map(|x| x * scale)), self.columns[part])
        });
        b.store_kv(&mut self.paged.storage, 1, [&keys, &values], &batch).unwrap();
        let Some(mask) = mask else { return Vec::new() };
        let gates = mask.window.is_some().then_some(&queries);
        b.attend(&mut out, (&queries, gates), &self.paged.storage, 1, mask, &batch).unwrap();
        b.read(&out).unwrap()
    }

    fn append(&mut self, b: &mut B, sequence: usize, tokens: &[u32]) {
        if !tokens.is_empty() {
            self.pass(b, &[(sequence, &Tree::chain(tokens))], None);
            self.paged.commit(b, sequence, &Vec::from_iter(0..tokens.len())).unwrap();
        }
    }
}

pub(crate) fn agrees<B: Backend>(b: &mut B) {
    /// Two sequences whose pages interleave, one long enough for several chunks.
    fn run<B: Backend>(b: &mut B, heads: (usize, usize, usize), format: KvFormat) -> Vec<Vec<f32>> {
        let mut cache = Cache::new(b, heads, format);
        for (sequence, tokens) in [(0, 0..40), (1, 40..45), (0, 45..257)] {
            cache.append(b, sequence, &Vec::from_iter(tokens));
        }
        let (tree, chain) = (
            random_tree(&mut fastrand::Rng::with_seed(5), 11, 999),
            Tree::chain(&[5, 6, 7, 8, 9, 10, 11]),
        );
        let masks = [None, Some(3), Some(130)].map(|window| {
            [(Mask::TREE.with_window(window), &tree), (Mask::BLOCK.with_window(window), &chain)]
        });
        masks
            .as_flattened()
            .iter()
            .map(|&(mask, tree)| cache.pass(b, &[(1, &chain), (0, tree)], Some(mask)))
            .collect()
    }
    for (heads, &format) in
        HEADS.into_iter().flat_map(|heads| KvFormat::ALL.iter().map(move |format| (heads, format)))
    {
        for (mask, (found, expected)) in
            run(b, heads, format).iter().zip(run(&mut Reference, heads, format)).enumerate()
        {
            // With a rounded cache, a backend may round queries and weights to half precision too.
            let tolerance = if format == KvFormat::F32 { 2e-5 } else { 4e-3 };
            assert_close(
                found,
                &expected,
                tolerance,
                format_args!("{heads:?}, {format}, mask {mask}"),
            );
        }
    }
}

/// As in the real vision tower, whose windows are far wider than a drafter's block.
pub(crate) fn wide_blocks_agree<B: Backend>(b: &mut B) {
    fn run<B: Backend>(b: &mut B, committed: u32) -> Vec<f32> {
        let mut cache = Cache::new(b, (2, 2, 96), KvFormat::F16);
        cache.append(b, 0, &Vec::from_iter(1000..1000 + committed));
        cache.pass(b, &[(0, &Tree::chain(&Vec::from_iter(0..150)))], Some(Mask::BLOCK))
    }
    for committed in [0, 300] {
        let case = format_args!("{committed} committed");
        assert_close(&run(b, committed), &run(&mut Reference, committed), 4e-3, case);
    }
}

pub(crate) fn forks_are_independent<B: Backend>(b: &mut B) {
    for (&format, shared) in KvFormat::ALL.iter().zip([45, 64, 1, 95]) {
        let [mut forked, mut apart] = [(); 2].map(|()| Cache::new(b, HEADS[0], format));
        let start = Vec::from_iter(0..shared);
        forked.append(b, 0, &start);
        forked.paged.fork(0, 1);
        (0..2).for_each(|sequence| apart.append(b, sequence, &start));
        let [found, expected] = [&mut forked, &mut apart].map(|cache| {
            cache.append(b, 1, &[500, 501]);
            cache.append(b, 0, &[600]);
            bits(&cache.pass(b, &[(0, &Tree::new(7)), (1, &Tree::new(7))], Some(Mask::TREE)))
        });
        assert!(found == expected, "{format}, {shared} shared");
    }
}

pub(crate) fn trees_match_plain_decoding<B: Backend>(b: &mut B) {
    let mut rng = fastrand::Rng::with_seed(6);
    // Trees that straddle the edges of pages and chunks.
    for (case, committed) in
        [0, 1, 13, 27, 61, 120, 127, 128, 250, 505, 1019, 2044].into_iter().enumerate()
    {
        let (heads, format) = (
            HEADS[if committed > 500 { 0 } else { case % HEADS.len() }],
            KvFormat::ALL[case % KvFormat::ALL.len()],
        );
        let mask = Some(Mask::TREE.with_window([None, Some(rng.usize(1..200))][case / 3 % 2]));
        let (context, width) = (Vec::from_iter(1000..1000 + committed as u32), rng.usize(9..45));
        let (tree, case) = (
            random_tree(&mut rng, width, 999),
            format!("{committed} committed, {heads:?}, {format}, {mask:?}"),
        );
        let (mut wide, mut plain) = (Cache::new(b, heads, format), Cache::new(b, heads, format));
        wide.append(b, 0, &context);
        plain.append(b, 0, &context);
        let columns = wide.columns[0];
        let together =
            wide.pass(b, &[(1, &Tree::chain(&[1, 2, 3])), (0, &tree)], mask).split_off(3 * columns);

        let mut path = Vec::new();
        for node in 0..width {
            path = std::iter::successors(Some(node), |&node| tree.parent(node)).collect();
            path.reverse();
            plain.paged.truncate(0, committed);
            plain.append(
                b,
                0,
                &Vec::from_iter(path[..path.len() - 1].iter().map(|&node| tree.tokens()[node])),
            );
            let alone = plain.pass(b, &[(0, &Tree::new(tree.tokens()[node]))], mask);
            assert_eq!(
                bits(&together[node * columns..][..columns]),
                bits(&alone),
                "node {node}, {case}"
            );
        }
        wide.paged.commit(b, 0, &path).unwrap();
        plain.paged.commit(b, 0, &[0]).unwrap();
        let [after_tree, after_plain] =
            [wide, plain].map(|mut cache| bits(&cache.pass(b, &[(0, &Tree::new(7))], mask)));
        assert_eq!(after_tree, after_plain, "after committing {path:?}, {case}");
    }
}

/// A long chain beside a tree, against the same rows in short passes.
pub(crate) fn prompts_match_plain_decoding<B: Backend>(b: &mut B) {
    let (prompt, tree) =
        (Vec::from_iter(0..150), random_tree(&mut fastrand::Rng::with_seed(8), 5, 999));
    for (committed, heads, format, window) in [
        (0, HEADS[4], KvFormat::F16, None),
        (230, HEADS[1], KvFormat::Q8_0, Some(140)),
        (100, HEADS[0], KvFormat::F32, None),
        // Far enough that each split has keys from several places.
        (4200, (8, 8, 16), KvFormat::F16, None),
    ] {
        let (mut cache, mask) =
            (Cache::new(b, heads, format), Some(Mask::TREE.with_window(window)));
        let prompt = if committed > 1000 { &prompt[..70] } else { &prompt };
        cache.append(b, 0, &Vec::from_iter(1000..1000 + committed));
        let together = cache.pass(b, &[(0, &Tree::chain(prompt)), (1, &tree)], mask);
        let mut apart = Vec::new();
        for piece in prompt.chunks(37) {
            apart.extend(cache.pass(b, &[(0, &Tree::chain(piece))], mask));
            cache.paged.commit(b, 0, &Vec::from_iter(0..piece.len())).unwrap();
        }
        apart.extend(cache.pass(b, &[(1, &tree)], mask));
        assert!(bits(&together) == bits(&apart), "{committed} committed, {heads:?}, {format}");

        if committed > 1000 {
            let mut reference = Cache::new(&mut Reference, heads, format);
            reference.append(&mut Reference, 0, &Vec::from_iter(1000..1000 + committed));
            let expected = reference.pass(&mut Reference, &[(0, &Tree::new(prompt[0]))], mask);
            assert_close(&together[..expected.len()], &expected, 4e-3, "a long context");
        }
    }
}

/// The last position of a full context, over a cache that is filled without a model.
pub(crate) fn far_positions_match_float64<B: Backend>(b: &mut B) {
    const LAST: usize = 262_143;
    const D: usize = 16;
    let frequencies =
        Vec::from_iter((0..D / 2).map(|pair| 1e7_f64.powf(-2.0 * pair as f64 / D as f64)));
    let rotation = Rotation::new(b, &frequencies, 1.0).unwrap();
    let turned = |x: &[f32], position: usize| -> Vec<f64> {
        let channel = |j: usize| {
            let (sin, cos) = (position as f64 * frequencies[j % (D / 2)]).sin_cos();
            f64::from(x[j]) * cos
                + f64::from(x[(j + D / 2) % D]) * if j < D / 2 { -sin } else { sin }
        };
        (0..D).map(channel).collect()
    };
    // Every position has the same key before RoPE, and a value that follows from its place.
    let (key, query) =
        (random_floats(20, D), Vec::from_iter(random_floats(21, D).iter().map(|x| 4.0 * x)));
    let value = |position: usize| {
        (0..D).map(move |j| ((position >> j) & 1) as f32 + (position / 4096 % 4) as f32)
    };

    let mut cache = Paged::new(b, KvShape::new(1, 1, D, KvFormat::F16)).unwrap();
    let (mut batch, [mut angles, mut out]) = (Default::default(), <[B::Buffer; 2]>::default());
    let mut queries = buffer(b, &query, D);
    for positions in (0..LAST)
        .step_by(4096)
        .map(|first| first..LAST.min(first + 4096))
        .chain(std::iter::once(LAST..LAST + 1))
    {
        let mut layout = Layout::new();
        cache.place(&mut layout, 0, Tree::chain(&vec![0; positions.len()]));
        b.prepare(&mut batch, &layout, &mut cache.storage).unwrap();
        b.rope_angles(&mut angles, &rotation, &batch).unwrap();
        let mut keys = buffer(b, &key.repeat(positions.len()), D);
        let values = buffer(b, &Vec::from_iter(positions.clone().flat_map(value)), D);
        let heads = Heads::new(
            (positions.start == LAST).then_some((&mut queries, None)),
            (&mut keys, None),
            &values,
            Some(&angles),
            D,
        );
        b.rope_and_store(&mut cache.storage, 0, heads, &batch).unwrap();
        cache.commit(b, 0, &Vec::from_iter(0..positions.len())).unwrap();
    }
    b.attend(&mut out, (&queries, None), &cache.storage, 0, Mask::TREE, &batch).unwrap();

    let (query, mut sums, mut total) = (turned(&query, LAST), [0.0; D], 0.0);
    assert_close(
        &b.read(&queries).unwrap(),
        &Vec::from_iter(query.iter().map(|&x| x as f32)),
        2e-6,
        "RoPE",
    );
    for position in 0..=LAST {
        let score: f64 =
            turned(&key, position).iter().zip(&query).map(|(key, query)| key * query).sum();
        let weight = (score / (D as f64).sqrt()).exp();
        sums.iter_mut()
            .zip(value(position))
            .for_each(|(sum, value)| *sum += weight * f64::from(value));
        total += weight;
    }
    // Keys, and perhaps the query and the weights, are rounded to half precision.
    assert_close(&b.read(&out).unwrap(), &sums.map(|sum| (sum / total) as f32), 1e-3, "attention");
}
