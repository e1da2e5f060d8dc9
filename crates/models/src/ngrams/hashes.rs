//! Which rows of the table a node's last tokens pick.

use blockdraft_backend::Backend;

use crate::ModelError;
use crate::error::Result;
use crate::parts::{LayerNames, Weights};
use crate::spec;

pub(super) struct Hashes {
    /// For a token, the one before it, and so on.
    multipliers: Vec<i64>,
    /// Each head's first row and number of rows. Those for 2 tokens come first, then those for 3.
    heads: Vec<(usize, i64)>,
    heads_per_length: usize,
    end_token: u32,
}

impl Hashes {
    /// For a table of `rows` rows.
    pub(super) fn load<B: Backend>(
        weights: &mut Weights<'_, B>,
        names: &LayerNames,
        spec: &spec::NGrams,
        rows: usize,
    ) -> Result<Hashes> {
        let checkpoint = weights.checkpoint();
        let mut read = |tensor: &str, key: &str, len: usize| -> Result<Vec<i64>> {
            if !checkpoint.is_gguf() {
                return weights
                    .integers(&names.tensor(&format!("ple.ple_embedding.{tensor}"), ""), len);
            }
            let top = checkpoint.config()?;
            let keys = top.section(top.require("general.architecture")?).section("ple");
            let list = Some(keys.require::<Vec<i64>>(key)?).filter(|list| list.len() == len);
            Ok(list.ok_or_else(|| keys.refuse(key, format!("a list of {len} numbers")))?)
        };
        let multipliers = read("layer_multipliers", "layer_multipliers", spec.longest)?;
        let offsets = read("ngram_heads_offsets", "head_offsets", spec.heads())?;
        let sizes = read("ngram_heads_vocab_sizes", "head_vocab_sizes", spec.heads())?;
        // A file that is only planned for may have no values yet.
        let least = i64::from(!weights.is_reading());
        let place = |(head, (first, len)): (usize, (i64, i64))| {
            let len = len.max(least);
            match first >= 0 && len > 0 && first.saturating_add(len) <= rows as i64 {
                true => Ok((first as usize, len)),
                false => {
                    let file = checkpoint.name().to_owned();
                    Err(ModelError::NGramRows { file, head, first, len, rows })
                }
            }
        };
        Ok(Hashes {
            multipliers,
            heads: offsets.into_iter().zip(sizes).enumerate().map(place).collect::<Result<_>>()?,
            heads_per_length: spec.heads_per_length,
            end_token: spec.end_token,
        })
    }

    /// A row for each head. `tokens` are a node's own and those before it, the newest first. What lies
    /// before an earlier end token, or before the text, counts as more of them.
    pub(super) fn rows(&self, tokens: &[u32]) -> Vec<usize> {
        let earlier = tokens[1..].iter().copied().take_while(|&token| token != self.end_token);
        let earlier = earlier.chain(std::iter::repeat(self.end_token)).zip(&self.multipliers[1..]);
        let mut hash = i64::from(tokens[0]).wrapping_mul(self.multipliers[0]);
        let mut rows = Vec::with_capacity(self.heads.len());
        for ((token, multiplier), heads) in earlier.zip(self.heads.chunks(self.heads_per_length)) {
            hash ^= i64::from(token).wrapping_mul(*multiplier);
            rows.extend(heads.iter().map(|&(first, len)| first + hash.rem_euclid(len) as usize));
        }
        rows
    }
}
