//! Lattices for drafters whose candidates depend on all the tokens that were chosen before.

use blockdraft_verify::Lattice;

use crate::Anchor;
use crate::error::Result;

/// Candidates at each position.
pub(crate) const CANDIDATES: usize = 16;

/// Asks `next` for the candidates after a chain, from the anchor on, and goes on from the one that
/// the anchor's sampler favours. The others are dead ends.
pub(crate) fn lattice(
    anchor: &Anchor<'_>,
    depth: usize,
    mut next: impl FnMut(&[u32]) -> Result<Vec<(u32, f32)>>,
) -> Result<Lattice> {
    let (mut lattice, mut chain, mut chosen, mut previous) =
        (Lattice::new(), vec![anchor.token], 0, 1);
    for position in 0..depth {
        let (tokens, logits): (Vec<u32>, Vec<f32>) = next(&chain)?.into_iter().unzip();
        if tokens.is_empty() {
            break;
        }
        let mut scores = vec![f32::NEG_INFINITY; previous * tokens.len()];
        scores[chosen * tokens.len()..][..tokens.len()].copy_from_slice(&logits);
        previous = tokens.len();
        lattice.push(tokens, scores);
        chosen = anchor.sampler.map_or(0, |sampler| lattice.favourite(position, chosen, sampler));
        chain.push(lattice.candidates(position)[chosen]);
    }
    Ok(lattice)
}
