//! Choosing tokens from logits on the card: a drafter's lattices, and the target's samples.

use std::collections::BTreeMap;

use blockdraft_backend::{Result, Selector};
use blockdraft_verify::{Lattice, Sampler, SamplingError, Shortlist, Step, Tree, walk_chosen};
use bytemuck::{Zeroable, cast_slice};

use crate::Cuda;
use crate::args::*;
use crate::buffer::Buffer;
use crate::error::unsupported;
use crate::kernels::Kernel;
use crate::matmul::Mode;
use crate::matrix::Matrix;
use crate::queue::Grid;

/// A shortlist is padded to a multiple of this, so that it can grow for long under the same graph.
const LISTED_STEP: usize = 256;
/// More would fit in no card's shared memory, and their count could wrap round.
const MOST_CANDIDATES: usize = 1 << 15;

impl Cuda {
    /// Multiplies by the start of `head`, and by its listed rows once they are decoded.
    pub(crate) fn score_shortlist(
        &mut self,
        out: &mut Buffer,
        x: &Buffer,
        head: &Matrix,
        shortlist: &Shortlist,
    ) -> Result<()> {
        let (first, mut ids) = (shortlist.first(), shortlist.others().to_vec());
        let last = ids.last().map_or(first - 1, |&id| id as usize);
        assert!(last < head.outputs, "token {last} of {}", head.outputs);
        ids.resize(ids.len().max(1).next_multiple_of(LISTED_STEP), 0);
        let [mut run, mut weights] = std::mem::take(&mut self.scratch.pair);
        let run_at = run.reshape(&self.queue.device, x.rows, first)?.values;
        self.multiply(x, &[(head, run_at, first)], Mode::Set, None)?;
        let [tokens] = self.queue.upload(&mut self.scratch.tables, [cast_slice(&ids)])?;
        self.decode_rows(&mut weights, head, (tokens, 1, ids.len()), 1.0)?;
        let args = ShortlistArgs {
            out: out.reshape(&self.queue.device, x.rows, head.outputs)?.values,
            run: run_at,
            tokens,
            weights: weights.address(),
            x: x.address(),
            vocab: head.outputs as i32,
            first: first as i32,
            inputs: head.inputs as i32,
            rows: x.rows as i32,
        };
        self.scratch.pair = [run, weights];
        let threads = ROW_THREADS as usize;
        let grid = Grid::new([x.rows, head.outputs.div_ceil(4 * threads)], threads);
        self.queue.launch(Kernel::new("lattice", "spread_logits"), grid, args)?;
        let grid = Grid::new([ids.len(), 1], threads);
        self.queue.launch(Kernel::new("lattice", "score_listed"), grid, args)
    }

    /// Finds the best of each chunk of logits. Returns them, and the grid that searches each row.
    fn summarize(&mut self, values: u64, (rows, vocab): (usize, usize)) -> Result<(Logits, Grid)> {
        let chunk_len = vocab.div_ceil(MOST_CHUNKS as usize).next_multiple_of(128);
        let (chunks, bytes) =
            (vocab.div_ceil(chunk_len), rows * MOST_CHUNKS as usize * size_of::<ChunkSummary>());
        let summaries = self.scratch.summaries.reserve(&self.queue.device, bytes)?;
        let logits = Logits { values, summaries, vocab: vocab as i32, chunk_len: chunk_len as i32 };
        let grid =
            Grid::new([rows, chunks.div_ceil(ROW_THREADS as usize / 32)], ROW_THREADS as usize);
        self.queue.launch(Kernel::new("sample", "summarize_logits"), grid, logits)?;
        Ok((logits, Grid::new([rows, 1], chunks.next_multiple_of(32))))
    }

    fn launch_top(&mut self, logits: &Buffer, k: usize, tokens: u64, scores: u64) -> Result<()> {
        let (logits, grid) = self.summarize(logits.address(), logits.shape())?;
        let grid = Grid { shared_bytes: Grid::REDUCTION_BYTES + 8 * (k + 1), ..grid };
        self.queue.launch(
            Kernel::new("lattice", "top_candidates"),
            grid,
            TopArgs { logits, tokens, scores, k: k as i32, unused: 0 },
        )
    }

    pub(crate) fn find_candidates(
        &mut self,
        logits: &Buffer,
        k: usize,
    ) -> Result<Vec<Vec<(u32, f32)>>> {
        check_candidates(k)?;
        let len = logits.rows * k;
        let tokens = self.queue.results_address(2 * len)?;
        self.launch_top(logits, k, tokens, tokens + 4 * len as u64)?;
        let (tokens, scores) = self.queue.results(2 * len)?.split_at(len);
        let row = |(tokens, scores): (&[u32], &[u32])| {
            let pairs =
                tokens.iter().zip(scores).map(|(&token, &bits)| (token, f32::from_bits(bits)));
            pairs.filter(|&(_, logit)| logit > f32::NEG_INFINITY).collect()
        };
        Ok(tokens.chunks(k).zip(scores.chunks(k)).map(row).collect())
    }

    pub(crate) fn find_lattices(
        &mut self,
        logits: &Buffer,
        projected: &Buffer,
        selector: &Selector<Self>,
        anchors: &[u32],
    ) -> Result<Vec<Lattice>> {
        let ((rows, vocab), k, rank) = (logits.shape(), selector.top_k, projected.columns);
        check_candidates(k)?;
        let tables = [&selector.predecessors, &selector.successors];
        assert!(
            tables.iter().all(|table| table.outputs >= vocab && table.inputs == rank),
            "the selector's shape"
        );
        assert!(
            projected.rows == rows
                && anchors.iter().all(|&anchor| (anchor as usize) < tables[0].outputs)
        );
        let (depth, words) = (rows / anchors.len().max(1), rows * k * (k + 1));
        if depth == 0 {
            return Ok(vec![Lattice::new(); anchors.len()]);
        }
        assert_eq!(depth * anchors.len(), rows, "an equal share of rows for each anchor");

        // The anchors follow the room for the candidates, so that one launch decodes both.
        let ids = [&vec![0; rows * k], anchors].concat();
        let [tokens] = self.queue.upload(&mut self.scratch.tables, [cast_slice(&ids)])?;
        let scores = self.scratch.totals.reserve(&self.queue.device, 4 * rows * k)?;
        self.launch_top(logits, k, tokens, scores)?;

        let mut decoded = std::mem::take(&mut self.scratch.pair);
        self.decode_rows(&mut decoded[0], tables[0], (tokens, 1, ids.len()), 1.0)?;
        self.decode_rows(&mut decoded[1], tables[1], (tokens, 1, rows * k), 1.0)?;
        let args = EdgesArgs {
            tokens,
            logits: scores,
            predecessors: decoded[0].address(),
            successors: decoded[1].address(),
            projected: projected.address(),
            out: self.queue.results_address(words)?,
            k: k as i32,
            rank: rank as i32,
            depth: depth as i32,
            unused: 0,
        };
        self.scratch.pair = decoded;
        let grid = Grid { shared_bytes: 4 * k, ..Grid::new([rows, k], 32 * k.min(16)) };
        self.queue.launch(Kernel::new("lattice", "score_edges"), grid, args)?;
        Ok(self
            .queue
            .results(words)?
            .chunks(words / anchors.len())
            .map(|words| read_lattice(words, k))
            .collect())
    }

    pub(crate) fn walk_trees(
        &mut self,
        logits: &Buffer,
        trees: &mut [(&Tree, &mut Sampler)],
    ) -> Result<Vec<Vec<Step>>> {
        let ((rows, vocab), mut draws, mut adjustments) = (logits.shape(), Vec::new(), Vec::new());
        for (tree, sampler) in trees.iter() {
            plan_draws(tree, sampler, vocab, &mut draws, &mut adjustments)?;
        }
        assert_eq!(draws.len(), rows, "a row of logits for each node");
        let [draws, adjustments_at] = self
            .queue
            .upload(&mut self.scratch.tables, [cast_slice(&draws), cast_slice(&adjustments)])?;
        let tokens = self.queue.results_address(rows)?;
        let mut args =
            SampleArgs { logits: Logits::zeroed(), draws, adjustments: adjustments_at, tokens };
        (args.logits.values, args.logits.vocab) = (logits.address(), vocab as i32);
        if !adjustments.is_empty() {
            let bytes = 4 * (rows * vocab).next_multiple_of(4);
            args.logits.values = self.scratch.sums.reserve(&self.queue.device, bytes)?;
            self.queue.copy(logits.address(), args.logits.values, bytes)?;
            self.queue.launch(
                Kernel::new("sample", "adjust_logits"),
                Grid::new([rows, 1], ROW_THREADS as usize),
                args,
            )?;
        }
        let (logits, grid) = self.summarize(args.logits.values, logits.shape())?;
        self.queue.launch(Kernel::new("sample", "sample"), grid, SampleArgs { logits, ..args })?;

        let mut rest = self.queue.results(rows)?;
        let walk_one = |(tree, sampler): &mut (&Tree, &mut Sampler)| {
            let (own, root) =
                (rest.split_off(..tree.width()).expect("rows were counted"), sampler.position());
            let chosen = |node| match (own[node], root + tree.depth(node) as u32) {
                (NOT_FINITE, position) => Err(SamplingError::NotFinite { position }),
                (ALL_BANNED, position) => Err(SamplingError::AllBanned { position }),
                (token, _) => Ok(token),
            };
            Ok(walk_chosen(tree, sampler, chosen)?)
        };
        trees.iter_mut().map(walk_one).collect()
    }
}

fn check_candidates(k: usize) -> Result<()> {
    assert!(k > 0, "at least one candidate");
    if k > MOST_CANDIDATES { Err(unsupported(format!("{k} candidates for a row"))) } else { Ok(()) }
}

/// Reads what `score_edges` wrote for one anchor.
fn read_lattice(words: &[u32], k: usize) -> Lattice {
    let (mut lattice, mut previous) = (Lattice::new(), 1);
    for (tokens, scores) in words.chunks(k * (k + 1)).map(|row| row.split_at(k)) {
        let tokens: Vec<u32> =
            tokens.iter().copied().take_while(|&token| token != ALL_BANNED).collect();
        if tokens.is_empty() {
            break;
        }
        let edges = scores.chunks(k).take(previous).flat_map(|row| &row[..tokens.len()]);
        let scores = edges.map(|&bits| f32::from_bits(bits)).collect();
        previous = tokens.len();
        lattice.push(tokens, scores);
    }
    lattice
}

/// Adds a draw for each node of `tree`, and the adjustments that they share.
fn plan_draws(
    tree: &Tree,
    sampler: &Sampler,
    vocab: usize,
    draws: &mut Vec<Draw>,
    adjustments: &mut Vec<Adjustment>,
) -> std::result::Result<(), SamplingError> {
    fn entry(entries: &mut BTreeMap<u32, Adjustment>, token: u32) -> &mut Adjustment {
        entries.entry(token).or_insert(Adjustment { token, ..Adjustment::zeroed() })
    }
    let (sampling, mut entries) = (sampler.sampling(), BTreeMap::new());
    for &(token, bias) in &sampling.logit_bias {
        entry(&mut entries, token).bias += bias;
    }
    for (token, count) in sampler.seen() {
        let entry = entry(&mut entries, token);
        (entry.is_seen, entry.count) = (1, count as i32);
    }
    if let Some((&token, _)) =
        entries.last_key_value().filter(|&(&token, _)| token as usize >= vocab)
    {
        return Err(SamplingError::UnknownToken { token, vocab });
    }
    for &token in
        tree.tokens()[1..].iter().filter(|&&token| sampling.penalizes() && (token as usize) < vocab)
    {
        entry(&mut entries, token);
    }

    let first_row = draws.len();
    draws.extend(tree.tokens().iter().enumerate().map(|(node, &token)| Draw {
        seed: sampling.seed,
        choice: sampling.choice,
        position: sampler.position() + tree.depth(node) as u32,
        token,
        parent: tree.parent(node).map_or(-1, |parent| (first_row + parent) as i32),
        first_adjustment: adjustments.len() as i32,
        adjustments: entries.len() as i32,
        repetition_penalty: sampling.repetition_penalty,
        presence_penalty: sampling.presence_penalty,
        frequency_penalty: sampling.frequency_penalty,
        temperature: sampling.temperature,
        top_k: if sampling.top_k < vocab { sampling.top_k as i32 } else { 0 },
        top_p: sampling.top_p,
        least_score: sampling.min_p.ln().next_down(),
        unused: 0,
    }));
    adjustments.extend(entries.into_values());
    Ok(())
}
