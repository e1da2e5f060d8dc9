//! Turning the host's layout of a matrix into the card's, on the card.
//!
//! For 16 outputs and 256 inputs both hold the same bits, in another order and some of them flipped. So one
//! kernel serves every format, with a table that is found by packing the same random weights both ways.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use blockdraft_backend::Result;
use blockdraft_parallel::ThreadPool;
use blockdraft_quant::{Arena, Encoded, Format, Packed};

use crate::args::{RELAY_THREADS, RelayArgs, RelayTerm, RelayWord};
use crate::device::Device;
use crate::kernels::Kernel;
use crate::matrix::Matrix;
use crate::memory::{Memory, Purpose};
use crate::pack::{Packing, TILE};
use crate::queue::{Grid, Queue};

/// A bit's values in so many samples tell it from every other.
const SAMPLES: usize = u128::BITS as usize;

type Table = (Vec<RelayWord>, Vec<RelayTerm>);

/// For the matrices of one stack.
pub(super) struct Relay {
    words: Memory,
    terms: Memory,
    record_bytes: usize,
    tiles: usize,
    /// Of 16 outputs, on the host and on the card. The card's last step is always whole.
    pub(super) panel_bytes: usize,
    pub(super) tile_bytes: usize,
}

impl Relay {
    pub(super) fn new(device: &Arc<Device>, stack: &Matrix, matrices: usize) -> Result<Relay> {
        static TABLES: LazyLock<Mutex<HashMap<Format, Table>>> = LazyLock::new(Mutex::default);
        let (packing, mut tables) =
            (stack.packing, TABLES.lock().unwrap_or_else(PoisonError::into_inner));
        let (words, terms) = tables.entry(packing.format).or_insert_with(|| find_table(packing));
        let upload = |bytes: &[u8]| -> Result<Memory> {
            let mut memory = Memory::new(device, bytes.len(), Purpose::Experts)?;
            memory.write(0, bytes).map(|()| memory)
        };
        Ok(Relay {
            words: upload(bytemuck::cast_slice(words))?,
            terms: upload(bytemuck::cast_slice(terms))?,
            record_bytes: packing.record_bytes(),
            tiles: stack.outputs / matrices / TILE,
            panel_bytes: TILE * packing.format.packed_bytes_for(stack.inputs),
            tile_bytes: stack.tile_bytes(),
        })
    }

    pub(super) fn matrix_bytes(&self) -> usize {
        self.tiles * self.tile_bytes
    }

    /// Changes `count` matrices, whose distances from `weights` are at `homes`.
    pub(super) fn launch(
        &self,
        queue: &mut Queue,
        weights: u64,
        (homes, count): (u64, usize),
    ) -> Result<()> {
        let steps = self.tile_bytes / self.record_bytes;
        let args = RelayArgs {
            weights,
            homes,
            words: self.words.address(),
            terms: self.terms.address(),
            record_words: (self.record_bytes / 4) as i32,
            steps: steps as i32,
            last_words: ((self.panel_bytes - (steps - 1) * self.record_bytes) / 4) as i32,
            unused: 0,
        };
        let grid = Grid::new([self.tiles * steps, count], RELAY_THREADS as usize);
        queue.launch(
            Kernel::new("experts", "relay_records"),
            Grid { shared_bytes: self.record_bytes, ..grid },
            args,
        )
    }
}

/// Random weights in the host's layout and in the card's, a record for each sample.
fn samples(packing: Packing, seed: u64) -> [Vec<u8>; 2] {
    let (format, row_bytes) = (packing.format, packing.format.bytes_for(packing.step()));
    let mut rows = vec![0; SAMPLES * TILE * row_bytes];
    fastrand::Rng::with_seed(seed).fill(&mut rows);
    let mut records = vec![0; SAMPLES * packing.record_bytes()];
    for (tile, record) in
        rows.chunks(TILE * row_bytes).zip(records.chunks_mut(packing.record_bytes()))
    {
        tile.chunks(row_bytes)
            .enumerate()
            .for_each(|(output, row)| packing.pack_row(row, output, record));
    }
    let source = Encoded::new(format, rows, packing.step());
    let packed = ThreadPool::new(1).and_then(|pool| Packed::new(&source, &mut Arena::new(), &pool));
    [packed.expect("a megabyte, and no thread").panels(0..SAMPLES).to_vec(), records]
}

/// The values that each bit of a record has in the samples.
fn histories(records: &[u8]) -> Vec<u128> {
    let mut bits = vec![0; records.len() / SAMPLES * 8];
    for record in records.chunks(records.len() / SAMPLES) {
        for (bit, history) in bits.iter_mut().enumerate() {
            *history = *history << 1 | u128::from(record[bit / 8] >> (bit % 8) & 1);
        }
    }
    bits
}

fn find_table(packing: Packing) -> Table {
    let [panel, record] = samples(packing, 0).map(|records| histories(&records));
    let places: HashMap<u128, usize> = panel.into_iter().zip(0..).collect();
    let (mut words, mut terms) = (Vec::new(), Vec::new());
    for bits in record.chunks(32) {
        let (mut masks, mut flips) = (BTreeMap::<_, u32>::new(), 0);
        for (bit, history) in bits.iter().enumerate().filter(|(_, history)| **history != 0) {
            let is_flipped = !places.contains_key(history);
            let from = places.get(&if is_flipped { !history } else { *history });
            let from =
                from.unwrap_or_else(|| panic!("the layouts of {} differ in a bit", packing.format));
            *masks.entry((from / 32, (32 + bit - from % 32) % 32)).or_default() |= 1 << bit;
            flips |= u32::from(is_flipped) << bit;
        }
        words.push(RelayWord { first_term: terms.len() as u32, flips });
        let term = |((word, turn), mask)| RelayTerm { word: word as u16, turn: turn as u16, mask };
        terms.extend(masks.into_iter().map(term));
    }
    words.push(RelayWord { first_term: terms.len() as u32, flips: 0 });
    (words, terms)
}

#[cfg(test)]
mod tests {
    use bytemuck::pod_collect_to_vec;

    use super::*;

    #[test]
    fn a_table_turns_other_weights_into_their_records() {
        for &format in Format::ALL.iter().filter(|format| format.is_portable()) {
            let packing = Packing::of(format).unwrap();
            let (words, terms) = find_table(packing);
            let [panels, records] =
                samples(packing, 1).map(|bytes| pod_collect_to_vec::<_, u32>(&bytes));
            let relayed = panels.chunks(words.len() - 1).flat_map(|panel| {
                words.windows(2).map(|pair| {
                    let own = &terms[pair[0].first_term as usize..pair[1].first_term as usize];
                    own.iter().fold(pair[0].flips, |word, term| {
                        word ^ panel[usize::from(term.word)].rotate_left(term.turn.into())
                            & term.mask
                    })
                })
            });
            assert!(relayed.eq(records), "{format}");
            println!("{format}: {:.1} terms a word", terms.len() as f32 / words.len() as f32);
        }
    }
}
