//! What a sublayer adds to the residual.

use crate::{Backend, Mixture, Norm, Result};

/// The last operation of a sublayer.
pub enum Addend<'a, B: Backend> {
    /// These rows as they are.
    Rows(&'a B::Buffer),
    /// These rows times this matrix.
    Product(&'a B::Buffer, &'a B::Matrix),
    /// These rows under this norm.
    Normed(&'a B::Buffer, &'a Norm<B>),
    /// What experts make of some rows.
    Experts(Mixture<'a, B>),
}

impl<B: Backend> Addend<'_, B> {
    /// Runs the operation alone.
    pub fn add_to(self, b: &mut B, sum: &mut B::Buffer) -> Result<()> {
        match self {
            Addend::Rows(x) => b.add_rows(sum, x),
            Addend::Product(x, matrix) => b.project_add(sum, x, matrix),
            Addend::Normed(x, norm) => b.add_normed(sum, x, norm),
            Addend::Experts(mixture) => b.add_experts(sum, mixture),
        }
    }
}
