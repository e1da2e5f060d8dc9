//! What a model remembers of a sequence, as pieces of bytes that can leave the device and come back.

use std::ops::Range;

pub use blockdraft_kv::Extent;

use crate::{Backend, Paged, Result, StateShape};

/// One kind of memory. Its bytes mean something only to the same model on the same backend.
pub enum Part<'a, B: Backend> {
    /// Keys and values, with a piece for each page.
    Pages {
        /// The cache.
        cache: &'a mut Paged<B>,
        /// How many positions it is behind the text, since each needs that many later tokens.
        lag: usize,
    },
    /// Recurrent state, with a piece for each layer.
    State(&'a mut B::State, StateShape),
    /// One row of this many values, in one piece.
    Row(&'a mut B::Buffer, usize),
    /// This many of each sequence's latest tokens, in one piece.
    Tokens(&'a mut Vec<Vec<u32>>, usize),
    /// Any of those on another backend, which it reaches by itself.
    Elsewhere(Box<dyn Pieces + 'a>),
}

/// The methods of a [`Part`], for one that needs to be given no backend.
#[allow(missing_docs, reason = "they are described there")]
pub trait Pieces {
    fn extent(&self) -> Extent;
    fn read(&mut self, sequence: usize, piece: usize) -> Result<Option<Vec<u8>>>;
    fn lay_out(&mut self, sequence: usize, len: usize) -> Range<usize>;
    fn write(&mut self, sequence: usize, piece: usize, bytes: &[u8]) -> Result<()>;
}

impl<B: Backend> Part<'_, B> {
    /// Its pieces, for a sequence of any length.
    pub fn extent(&self) -> Extent {
        match self {
            Part::Pages { cache, lag } => cache.extent(cache.page_bytes(), *lag),
            Part::State(_, shape) => Extent::fixed(4 * shape.state_len(), shape.layers),
            Part::Row(_, len) | Part::Tokens(_, len) => Extent::fixed(4 * len, 1),
            Part::Elsewhere(part) => part.extent(),
        }
    }

    /// A piece of a sequence, unless it is a page that the sequence does not hold.
    pub fn read(&mut self, b: &mut B, sequence: usize, piece: usize) -> Result<Option<Vec<u8>>> {
        match self {
            Part::Pages { cache, .. } => {
                let page = cache.held_page(sequence, piece);
                page.map(|page| b.read_page(&cache.storage, page)).transpose()
            }
            Part::Elsewhere(part) => part.read(sequence, piece),
            Part::State(state, _) => b.read_state(state, sequence, piece).map(Some),
            Part::Row(row, _) => Ok(Some(bytemuck::cast_slice(&b.read(row)?).to_vec())),
            Part::Tokens(all, _) => Ok(Some(bytemuck::cast_slice(&all[sequence]).to_vec())),
        }
    }

    /// Makes a sequence `len` tokens long. What it holds must be a start of that text. Returns the
    /// pieces that must be written before it is used.
    pub fn lay_out(&mut self, sequence: usize, len: usize) -> Range<usize> {
        match self {
            Part::Pages { cache, lag } => cache.lay_out(sequence, len.saturating_sub(*lag)),
            Part::Elsewhere(part) => part.lay_out(sequence, len),
            _ => self.extent().pieces(len),
        }
    }

    /// Writes one of those.
    pub fn write(&mut self, b: &mut B, sequence: usize, piece: usize, bytes: &[u8]) -> Result<()> {
        assert_eq!(bytes.len(), self.extent().piece_bytes(), "the size of a piece");
        match self {
            Part::Pages { cache, .. } => {
                let page = cache.held_page(sequence, piece).expect("the page was laid out");
                b.write_page(&mut cache.storage, page, bytes)
            }
            Part::Elsewhere(part) => part.write(sequence, piece, bytes),
            Part::State(state, _) => b.write_state(state, sequence, piece, bytes),
            Part::Row(row, columns) => b.write(row, &bytemuck::pod_collect_to_vec(bytes), *columns),
            Part::Tokens(all, _) => {
                all.resize(all.len().max(sequence + 1), Vec::new());
                all[sequence] = bytemuck::pod_collect_to_vec(bytes);
                Ok(())
            }
        }
    }
}
