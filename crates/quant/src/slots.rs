//! Which of many matrices have the few places that there is room for.

/// The rows over which a use loses half of its weight.
const HALF_LIFE: f32 = 96.0;

/// The books of a cache of matrices. A matrix's *heat* is the share of recent rows that used it.
#[derive(Clone, Debug)]
pub struct Slots {
    slot_of: Vec<Option<usize>>,
    holders: Vec<Option<usize>>,
    heat: Vec<f32>,
}

impl Slots {
    /// So many empty `slots`, for so many `matrices`.
    pub fn new(slots: usize, matrices: usize) -> Slots {
        Slots {
            slot_of: vec![None; matrices],
            holders: vec![None; slots],
            heat: vec![0.0; matrices],
        }
    }

    /// The number of slots.
    pub fn count(&self) -> usize {
        self.holders.len()
    }

    /// Where a matrix is, if it has a slot.
    pub fn slot_of(&self, matrix: usize) -> Option<usize> {
        self.slot_of[matrix]
    }

    /// The matrix in a slot, if there is one.
    pub fn holder(&self, slot: usize) -> Option<usize> {
        self.holders[slot]
    }

    /// From 0 to 1.
    pub fn heat(&self, matrix: usize) -> f32 {
        self.heat[matrix]
    }

    /// Notes a pass of so many `rows`, with each matrix that it `uses` and the rows that go through it.
    pub fn note(&mut self, uses: &[(usize, usize)], rows: usize) {
        let kept = (-(rows as f32) / HALF_LIFE).exp2();
        self.heat.iter_mut().for_each(|heat| *heat *= kept);
        for &(matrix, own) in uses {
            self.heat[matrix] += (1.0 - kept) * own as f32 / rows as f32;
        }
    }

    /// An empty slot, or else that of the coldest matrix which is not `spared`.
    pub fn coldest(&self, spared: &[usize]) -> Option<usize> {
        let heat = |slot: &usize| self.holders[*slot].map_or(-1.0, |matrix| self.heat[matrix]);
        let is_free = |slot: &usize| self.holders[*slot].is_none_or(|own| !spared.contains(&own));
        (0..self.count()).filter(is_free).min_by(|one, other| heat(one).total_cmp(&heat(other)))
    }

    /// Gives a slot to a matrix that has none, or empties it.
    pub fn put(&mut self, slot: usize, matrix: Option<usize>) {
        if let Some(old) = std::mem::replace(&mut self.holders[slot], matrix) {
            self.slot_of[old] = None;
        }
        if let Some(new) = matrix {
            assert!(self.slot_of[new].replace(slot).is_none(), "matrix {new} has a slot");
        }
    }
}
