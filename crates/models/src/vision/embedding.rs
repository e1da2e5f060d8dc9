//! An image on its way through the tower. It can pause after any window, so that others need not wait.

use std::collections::VecDeque;

use blockdraft_backend::{Activation, Backend, KvShape};

use super::layer::{Scratch, WindowState};
use super::windows::Window;
use super::{Parts, Patches, VisionConfig, VisionTower};
use crate::error::Result;

/// Tokens in one pass of the projector.
const PROJECTOR_ROWS: usize = 256;

/// What is done to one window.
#[derive(Clone, Copy)]
enum Task {
    Enter,
    /// Its keys and values go after the `before` of the windows that it shares attention with.
    Store {
        layer: usize,
        before: usize,
    },
    Update {
        layer: usize,
        keys: usize,
    },
    Merge,
}

/// An image that a [`VisionTower`] has begun. It holds the tower's scratch.
pub struct Embedding<B: Backend> {
    windows: Vec<Window>,
    tasks: VecDeque<(usize, Task)>,
    states: Vec<WindowState<B>>,
    scratch: Scratch<B>,
    /// The last hidden states, with those of each token's patches merged into one row.
    merged: Vec<f32>,
}

impl<B: Backend> VisionTower<B> {
    /// Starts what [`embed`](Self::embed) does, for [`advance`](Self::advance) to carry on.
    pub fn begin(&self, b: &mut B, patches: &Patches) -> Result<Embedding<B>> {
        let config @ &VisionConfig { width, heads, .. } = &self.config;
        let windows = Window::cover(patches.grid, config);
        let all = Vec::from_iter(0..windows.len());
        let mut tasks = VecDeque::from_iter(all.iter().map(|&window| (window, Task::Enter)));
        for layer in 0..config.layers {
            for group in all.chunks(if config.is_full(layer) { all.len() } else { 1 }) {
                let mut keys = 0;
                for &window in group {
                    tasks.push_back((window, Task::Store { layer, before: keys }));
                    keys += windows[window].len();
                }
                tasks.extend(group.iter().map(|&window| (window, Task::Update { layer, keys })));
            }
        }
        tasks.extend(all.iter().map(|&window| (window, Task::Merge)));
        Ok(Embedding {
            states: windows.iter().map(|window| WindowState::new(window.len())).collect(),
            scratch: Scratch::new(b.kv(KvShape::new(1, heads, width / heads, self.kv))?),
            merged: vec![0.0; patches.grid[0] * patches.grid[1] * width],
            windows,
            tasks,
        })
    }

    /// Works on the same `patches` until it is done, which it returns, or `allowance` is spent. A patch
    /// costs 2 in a layer, and more if it sees many others.
    pub fn advance(
        &self,
        b: &mut B,
        (embedding, patches): (&mut Embedding<B>, &Patches),
        allowance: &mut usize,
    ) -> Result<bool> {
        let config @ &VisionConfig { width, heads, .. } = &self.config;
        let Parts { patch_embedding, position_table, first_norm, layers, last_norm, .. } =
            &self.parts;
        let Embedding { windows, tasks, states, scratch, merged } = embedding;
        while *allowance > 0
            && let Some((index, task)) = tasks.pop_front()
        {
            let (window, state, s) = (&windows[index], &mut states[index], &mut scratch.buffers);
            let mut cost = window.len();
            match task {
                Task::Enter => {
                    b.write(&mut state.angles, &window.angles(config), width / heads)?;
                    b.write(&mut s.expanded, &window.pixels(patches), config.patch_len())?;
                    let sum =
                        if first_norm.is_some() { &mut s.normed } else { &mut state.residual };
                    b.write(sum, &window.positions(position_table, config), width)?;
                    b.project_add(sum, &s.expanded, patch_embedding)?;
                    if let Some(norm) = first_norm {
                        norm.apply(b, &mut state.residual, &s.normed)?;
                    }
                }
                Task::Store { layer, before } => layers[layer].store(b, state, before, scratch)?,
                Task::Update { layer, keys } => {
                    layers[layer].update(b, state, keys, scratch)?;
                    // Attention takes 2 × width products for a key, and half a layer some 6 × width².
                    cost += window.len() * keys / (3 * width);
                }
                Task::Merge => {
                    last_norm.apply(b, &mut s.normed, &state.residual)?;
                    window.merge_into(merged, &b.read(&s.normed)?, config);
                    *state = WindowState::new(0);
                }
            }
            *allowance = allowance.saturating_sub(cost);
        }
        Ok(tasks.is_empty())
    }

    /// A row for each of the image's tokens. Panics unless [`advance`](Self::advance) is done.
    pub fn finish(&self, b: &mut B, embedding: Embedding<B>) -> Result<Vec<f32>> {
        assert!(embedding.tasks.is_empty(), "{} tasks are left", embedding.tasks.len());
        drop(embedding.scratch);
        let (Parts { projector, closing_norm, .. }, columns) =
            (&self.parts, self.config.merged_width());
        let (mut buffers, mut embeddings): ([B::Buffer; 2], _) = (Default::default(), vec![]);
        for rows in embedding.merged.chunks(PROJECTOR_ROWS * columns) {
            // Each has the same part in every pass, so the first pass gives both their sizes.
            let [mut x, mut y] = buffers.each_mut();
            b.write(x, rows, columns)?;
            for (index, linear) in projector.iter().enumerate() {
                let is_last = index + 1 == projector.len();
                let activation = if is_last { Activation::Identity } else { Activation::Gelu };
                linear.apply(b, y, x, activation)?;
                std::mem::swap(&mut x, &mut y);
            }
            if let Some(norm) = closing_norm {
                b.rms_norm(y, x, norm)?;
                std::mem::swap(&mut x, &mut y);
            }
            embeddings.extend(b.read(x)?);
        }
        Ok(embeddings)
    }
}
