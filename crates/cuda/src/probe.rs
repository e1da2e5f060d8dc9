//! Measuring the card itself.

use std::time::Instant;

use blockdraft_backend::Result;

use crate::Cuda;
use crate::args::{CopyArgs, ROW_THREADS};
use crate::kernels::Kernel;
use crate::memory::{Memory, Purpose};
use crate::queue::Grid;

const BLOCK_BYTES: usize = 64 * ROW_THREADS as usize;
/// Passes in one graph, which make the cost of starting it negligible.
const PASSES: usize = 16;

impl Cuda {
    /// The bytes per second of a kernel that does nothing but read `bytes` bytes, which should be
    /// many times the card's cache.
    pub fn measure_bandwidth(&mut self, bytes: usize) -> Result<f64> {
        let bytes = bytes.next_multiple_of(BLOCK_BYTES).max(BLOCK_BYTES);
        let mut memory = Memory::new(&self.queue.device, bytes, Purpose::Scratch)?;
        // Varied bits, since a card may move zeros faster.
        let pattern: Vec<u32> = (0..bytes.min(16 << 20) as u32 / 4)
            .map(|i| i.wrapping_mul(0x9E37_79B1).rotate_left(i))
            .collect();
        for offset in (0..bytes).step_by(4 * pattern.len()) {
            memory.write(offset, &pattern[..pattern.len().min((bytes - offset) / 4)])?;
        }
        let args = CopyArgs { from: memory.address(), to: memory.address(), bytes: bytes as u64 };
        let grid = Grid::new([bytes / BLOCK_BYTES, 1], ROW_THREADS as usize);
        let mut best = 0.0_f64;
        for _ in 0..5 {
            self.queue.finish()?;
            (0..PASSES).try_for_each(|_| {
                self.queue.launch(Kernel::new("rows", "read_bytes"), grid, args)
            })?;
            let started = Instant::now();
            self.queue.finish()?;
            best = best.max((PASSES * bytes) as f64 / started.elapsed().as_secs_f64());
        }
        Ok(best)
    }
}
