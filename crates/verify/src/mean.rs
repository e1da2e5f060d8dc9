//! A running mean.

/// It soon forgets its first guess, and slowly its past.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mean {
    pub(crate) value: f32,
    weight: f32,
    memory: f32,
}

impl Mean {
    /// It remembers about `memory` samples, and `guess` counts as an eighth of that.
    pub(crate) fn new(guess: f32, memory: f32) -> Self {
        Mean { value: guess, weight: memory / 8.0, memory }
    }

    pub(crate) fn add(&mut self, sample: f32) {
        self.weight = (self.weight + 1.0).min(self.memory);
        self.value += (sample - self.value) / self.weight;
    }
}
