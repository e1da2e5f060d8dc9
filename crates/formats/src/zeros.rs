//! Telling the zeros that an unfinished download leaves from those that a model may have.
//!
//! A downloader may set aside a file's whole length, and fill it in later. Sound models have zeros
//! too, but in whole rows, columns or tensors: padding, pruned neurons, or a layer that adds nothing.

use crate::Tensor;
use crate::error::Result;

/// Fewer zero bytes than this may be chance.
const CHANCE: usize = 32;
/// Quantizing can blank a few rows of tiny weights, and part of the next.
const HOLE_ROWS: usize = 8;
/// Padding is at most one in this many of a vocabulary's rows.
const PADDING_SHARE: usize = 32;

/// The zeros that a tensor may have in a sound model, besides whole rows and columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Zeros {
    /// No others, as in most matrices and in a norm's gains.
    Few,
    /// It has a row for each token, and the last may be padding even at the end of a file.
    Padding,
    /// It may be all zeros, as a bias or a sublayer's output matrix may.
    All,
}

pub(crate) fn are_zeros(bytes: &[u8]) -> bool {
    bytes.chunks(64).all(|run| run.iter().fold(0, |any, byte| any | byte) == 0)
}

impl Tensor<'_> {
    /// Refuses a tensor that an unfinished download has left as zeros, in whole or at the end of its
    /// file. It reads a few bytes of a sound one.
    pub fn check_filled(&self, allowed: Zeros) -> Result<()> {
        let len = self.byte_len();
        let is_vector = self.shape().len() < 2;
        let last_zeros = self.file.last_zeros()?;
        let tail = self.entry.bytes.end.saturating_sub(last_zeros).min(len);
        let is_cut = match allowed {
            _ if tail < 2 * CHANCE => false,
            Zeros::All if is_vector => tail < len,
            Zeros::Padding if !is_vector => {
                tail > len / PADDING_SHARE || tail % (len / self.shape()[0]) >= CHANCE
            }
            _ => true,
        };
        if is_cut {
            let end = self.file.len;
            let cause = format!("lies in the zeros that fill bytes {last_zeros} to {end}");
            return Err(self.unfinished(cause));
        }
        if allowed != Zeros::All && self.is_blank()? {
            return Err(self.unfinished("is all zeros"));
        }
        Ok(())
    }

    fn is_blank(&self) -> Result<bool> {
        for run in self.runs() {
            if !are_zeros(&run?) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Refuses a row of zeros that is the first or last of a hole: a long run of them, which starts
    /// or stops in the middle of a row. `stored` is the row's bytes.
    pub(crate) fn check_row_filled(&self, row: usize, stored: &[u8]) -> Result<()> {
        if !are_zeros(stored) {
            return Ok(());
        }
        let read_row = |row: usize| self.read(row * stored.len()..(row + 1) * stored.len());
        'sides: for step in [1, -1] {
            let away = |steps: isize| {
                let other = row.checked_add_signed(step * steps);
                other
                    .filter(|&other| other < self.byte_len() / stored.len())
                    .map(read_row)
                    .transpose()
            };
            // Which of a row's runs are zeros, from the side that faces away from the hole.
            let blanks = |row: &[u8]| -> Vec<bool> {
                match step {
                    1 => row.rchunks_exact(CHANCE).rev().map(are_zeros).collect(),
                    _ => row.chunks_exact(CHANCE).rev().map(are_zeros).collect(),
                }
            };
            let Some(torn) = away(-1)?.as_deref().map(blanks) else { continue };
            let is_torn =
                torn.first() == Some(&false) && torn.last() == Some(&true) && torn.is_sorted();
            if !is_torn || away(-2)?.is_none_or(|whole| blanks(&whole).contains(&true)) {
                continue;
            }
            for steps in 1..HOLE_ROWS as isize {
                if !away(steps)?.is_some_and(|other| are_zeros(&other)) {
                    continue 'sides;
                }
            }
            return Err(self.unfinished(format!("has a run of zeros around row {row}")));
        }
        Ok(())
    }

    fn unfinished(&self, cause: impl std::fmt::Display) -> crate::FormatError {
        self.damaged(format!("{cause}, as after an unfinished download"))
    }
}
