//! What layers need to know of their rows' positions. Layers that need the same share one table, which
//! a pass computes once.

use blockdraft_backend::{Backend, Layout, Rotation};

use super::{Rope, Weights};
use crate::error::Result;
use crate::spec::Temperature;

/// Where a GGUF holds a scaling by turns, as a divisor for each frequency.
const DIVISORS: &str = "rope_freqs.weight";

/// The RoPEs and temperatures of a model's layers, with their values for the rows of a pass.
pub struct Positions<B: Backend> {
    ropes: Vec<Angles<B>>,
    temperatures: Vec<Factors<B>>,
}

struct Angles<B: Backend> {
    rope: Rope,
    rotation: Rotation<B>,
    values: B::Buffer,
}

/// A factor for each row, written as a turn by no angle, so that backends need no operation for it.
struct Factors<B: Backend> {
    temperature: Temperature,
    head_dim: usize,
    values: B::Buffer,
    /// Whether any is not 1, which takes a long context.
    is_needed: bool,
}

impl<B: Backend> Default for Positions<B> {
    fn default() -> Self {
        Positions { ropes: Vec::new(), temperatures: Vec::new() }
    }
}

impl<B: Backend> Positions<B> {
    /// Computes the tables for the rows of a pass, once its `batch` is prepared.
    pub fn begin(&mut self, b: &mut B, layout: &Layout, batch: &B::Batch) -> Result<()> {
        for factors in &mut self.temperatures {
            factors.begin(b, layout)?;
        }
        for Angles { rotation, values, .. } in &mut self.ropes {
            b.rope_angles(values, rotation, batch)?;
        }
        Ok(())
    }

    /// Returns the number by which to ask for its angles.
    pub(super) fn add_rope(&mut self, weights: &mut Weights<'_, B>, rope: Rope) -> Result<usize> {
        if let Some(known) = self.ropes.iter().position(|angles| angles.rope == rope) {
            return Ok(known);
        }
        let mut frequencies = rope.frequencies();
        if weights.has(DIVISORS) {
            let divisors = weights.factors(DIVISORS, frequencies.len())?;
            for (frequency, divisor) in frequencies.iter_mut().zip(divisors) {
                *frequency /= f64::from(divisor);
            }
        }
        let rotation = Rotation::new(weights.backend, &frequencies, rope.gain)?
            .with_image_pairs(rope.image_pairs.unwrap_or_default());
        self.ropes.push(Angles { rope, rotation, values: Default::default() });
        Ok(self.ropes.len() - 1)
    }

    /// Returns the number by which to ask for its factors.
    pub(super) fn add_temperature(&mut self, temperature: Temperature, head_dim: usize) -> usize {
        let is_same = |own: &Factors<B>| own.temperature == temperature && own.head_dim == head_dim;
        self.temperatures.iter().position(is_same).unwrap_or_else(|| {
            let values = Default::default();
            self.temperatures.push(Factors { temperature, head_dim, values, is_needed: false });
            self.temperatures.len() - 1
        })
    }

    pub(super) fn angles(&self, rope: usize) -> &B::Buffer {
        &self.ropes[rope].values
    }

    /// None if every row's is 1. Multiplying by that changes nothing, so a row has the same result
    /// whether or not another row of its pass needs a factor.
    pub(super) fn factors(&self, temperature: usize) -> Option<&B::Buffer> {
        let factors = &self.temperatures[temperature];
        factors.is_needed.then_some(&factors.values)
    }
}

impl<B: Backend> Factors<B> {
    fn begin(&mut self, b: &mut B, layout: &Layout) -> Result<()> {
        let factors =
            || layout.nodes().map(|(segment, node)| self.temperature.at(segment.position(node)));
        self.is_needed = factors().any(|factor| factor != 1.0);
        if self.is_needed {
            let half = |value| std::iter::repeat_n(value, self.head_dim / 2);
            let values = Vec::from_iter(factors().flat_map(|factor| half(factor).chain(half(0.0))));
            b.write(&mut self.values, &values, self.head_dim)?;
        }
        Ok(())
    }
}
