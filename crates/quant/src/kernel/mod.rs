//! One kernel per family of formats. A kernel owns its panel layout and its form of the input.
//!
//! A lane is an output, and inputs are added in order, so there is no horizontal sum and nothing
//! about the batch can change a row's bits.

pub(crate) mod activation;
pub(crate) mod ahead;
pub(crate) mod codes;
pub(crate) mod float;
pub(crate) mod integer;
pub(crate) mod pairs;
pub(crate) mod points;
pub(crate) mod scales;
mod slice;

use blockdraft_parallel::{LANES, Simd};

use crate::Format;
use activation::Activation;

/// The rows to be multiplied.
#[derive(Clone, Copy)]
pub(crate) struct Input<'a> {
    /// `[rows][cols]`.
    pub(crate) floats: &'a [f32],
    /// `[cols / 32][rows]`, from the kernel's `quantize`, and [in pairs](pairs::pair_up) where the
    /// instruction set takes those. Float formats have none.
    pub(crate) quantized: &'a [Activation],
    /// Whether memory is the limit, on a CPU that [`ahead::prefers_streams`].
    pub(crate) in_streams: bool,
    /// Whether they are for [`Kernel::multiply_by_nibbles`].
    pub(crate) by_nibbles: bool,
}

pub(crate) trait Kernel {
    /// Writes one row of file bytes into `lane` of a zeroed panel.
    fn pack(format: Format, row: &[u8], lane: usize, panel: &mut [u8]);
    /// Decodes the row in `lane`.
    fn decode<S: Simd>(s: S, panel: &[u8], lane: usize, values: &mut [f32]);
    /// Rounds 32 inputs to the form that `multiply` reads.
    fn quantize<S: Simd>(s: S, values: &[f32; 32], by_nibbles: bool) -> Activation;
    /// Whether that form is coarser on this instruction set than on others.
    fn makes_room<S: Simd>(_: S) -> bool {
        false
    }
    /// Where it is, a slower `multiply` that has the others' inputs and bits.
    #[inline(always)]
    fn multiply_by_nibbles<S: Simd>(_: S, _: &[u8], _: Input<'_>, _: &mut [[f32; LANES]]) {
        unreachable!("its inputs make no room")
    }
    /// Adds the panel's 16 outputs for each input row to `sums`.
    fn multiply<S: Simd>(s: S, panel: &[u8], input: Input<'_>, sums: &mut [[f32; LANES]]);
    /// The same for two panels, with the same bits. It is faster where there are registers for both
    /// to share each load of an input.
    #[inline(always)]
    fn multiply_pair<S: Simd>(
        s: S,
        panels: [&[u8]; 2],
        input: Input<'_>,
        sums: [&mut [[f32; LANES]]; 2],
    ) {
        for (panel, sums) in panels.into_iter().zip(sums) {
            Self::multiply(s, panel, input, sums);
        }
    }
}

/// Evaluates `body` with `K` naming the kernel of a format.
macro_rules! with_kernel {
    ($format:expr, |$K:ident| $body:expr) => {{
        use $crate::kernel::codes::{Fp4, Odd, Planes, Uneven};
        use $crate::kernel::float::{Bfloat, Half, Single};
        use $crate::kernel::integer::Integer;
        use $crate::kernel::points::*;
        use $crate::kernel::scales::*;
        with_kernel!(@match $format, $K, $body,
            F32 => Single,
            F16 => Half,
            BF16 => Bfloat,
            Q8_0 => Integer<Centred, Planes<8>>,
            Q4_0 => Integer<Centred, Planes<4>>,
            Q5_0 => Integer<Centred, Planes<5>>,
            Q4_1 => Integer<Affine, Planes<4>>,
            Q5_1 => Integer<Affine, Planes<5>>,
            Q4_K => Integer<AffineGroups, Planes<4>>,
            Q5_K => Integer<AffineGroups, Planes<5>>,
            Q6_K => Integer<CentredGroups, Planes<6>>,
            Q2_K => Integer<NibbleGroups, Planes<2>>,
            Q3_K => Integer<SixBitsPer16, Planes<3>>,
            IQ1_S => Integer<OddSteps<1, 8>, Points<Iq1>>,
            IQ1_M => Integer<OddSteps<2, 8>, Points<Iq1>>,
            IQ2_XXS => Integer<OddSteps<1, 8>, Points<Iq2Xxs>>,
            IQ2_XS => Integer<OddSteps<2, 8>, Points<Iq2Xs>>,
            IQ2_S => Integer<OddSteps<2, 8>, Points<Iq2S>>,
            IQ3_XXS => Integer<OddSteps<1, 4>, Points<Iq3Xxs>>,
            IQ3_S => Integer<SixBitsPer32, Planes<4, Odd>>,
            IQ4_NL => Integer<Centred, Planes<4, Uneven>>,
            IQ4_XS => Integer<SixBitsPer32, Planes<4, Uneven>>,
            MXFP4 => Integer<Exponents, Planes<4, Fp4>>,
            NVFP4 => Integer<ByteFloats, Planes<4, Fp4>>)
    }};
    (@match $format:expr, $K:ident, $body:expr, $($name:ident => $kernel:ty),+) => {
        match $format {
            $($crate::Format::$name => {
                type $K = $kernel;
                $body
            })+
        }
    };
}
pub(crate) use with_kernel;
