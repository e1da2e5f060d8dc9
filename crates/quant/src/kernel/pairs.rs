//! Multiplying two rows at a time by half of a panel, whose weights then fit NEON's registers.
//!
//! Dot products are exact and the floats take the steps of [`scaled`], so a row has the bits that it has alone.

use blockdraft_parallel::{Floats, Ints, LANES, Simd};
use bytemuck::{Pod, Zeroable};

use super::Activation;
use super::codes::Codes;
use super::scales::Scales;
use super::slice::{Factors, Unpacked, scaled, unrolled};

/// Two rows' [`Activation`]s, in their place.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Pair {
    /// For each eight inputs: two quads of the first row, and then two of the second.
    quads: [[i32; 4]; 4],
    scales: [i32; 2],
    /// For each half of the slice, both rows'.
    offsets: [[i32; 2]; 2],
}

/// Turns one slice's inputs into pairs. An odd row stays as it is.
#[inline(always)]
pub(crate) fn pair_up(rows: &mut [Activation]) {
    for two in rows.as_chunks_mut().0 {
        let [a, b] = *two;
        let eight = |i: usize| [a.quads[i], a.quads[i + 1], b.quads[i], b.quads[i + 1]];
        *two = bytemuck::cast(Pair {
            quads: [0, 2, 4, 6].map(eight),
            scales: bytemuck::cast([a.scale, b.scale]),
            offsets: [0, 1].map(|half| [a.offsets[half], b.offsets[half]]),
        });
    }
}

#[inline(always)]
fn bits<S: Simd>(s: S, values: [f32; LANES]) -> S::I32 {
    s.load_bytes(&bytemuck::cast(values))
}

/// A [pair vector](Simd::join_rows) that has half of `values` for either row.
#[inline(always)]
fn for_both<S: Simd>(s: S, values: S::F32, half: usize) -> S::F32 {
    s.join_rows([bits(s, values.to_array()); 2], half).as_floats()
}

/// Turns each two rows' sums into the pair vectors of their halves.
#[inline(always)]
pub(super) fn join_sums<S: Simd>(s: S, sums: &mut [[[f32; LANES]; 2]]) {
    for two in sums {
        let rows = [bits(s, two[0]), bits(s, two[1])];
        *two = bytemuck::cast([s.join_rows(rows, 0).to_array(), s.join_rows(rows, 1).to_array()]);
    }
}

/// The reverse.
#[inline(always)]
pub(super) fn part_sums<S: Simd>(s: S, sums: &mut [[[f32; LANES]; 2]]) {
    for two in sums {
        let halves = [bits(s, two[0]), bits(s, two[1])];
        *two =
            bytemuck::cast([s.part_rows(halves, 0).to_array(), s.part_rows(halves, 1).to_array()]);
    }
}

/// Adds the products of one `HALF` of a slice's outputs with every pair.
#[inline(always)]
pub(super) fn add<S: Simd, Sc: Scales, C: Codes, const HALF: usize>(
    s: S,
    Unpacked { quads, factors }: &Unpacked<S>,
    pairs: &[Pair],
    sums: &mut [[[f32; LANES]; 2]],
) {
    let Factors { scales: [a, b], mins: [c, d] } = *factors;
    let factors = Factors::<S> {
        scales: [for_both(s, a, HALF), for_both(s, b, HALF)],
        mins: [for_both(s, c, HALF), for_both(s, d, HALF)],
    };
    for (x, sums) in pairs.iter().zip(sums) {
        let offsets = [s.splat_pair(x.offsets[0]), s.splat_pair(x.offsets[1])];
        let starts_at_offsets = const { Activation::starts_dots::<S>(Sc::RULE, C::UNPACKED_BITS) };
        let mut dots = if starts_at_offsets { offsets } else { [s.splat_int(0); 2] };
        unrolled!(EIGHT in [0, 1, 2, 3] {
            let own = &mut dots[if Sc::RULE.is_halved() { EIGHT / 2 } else { 0 }];
            *own = s.add_pair_dots(*own, quads.as_chunks().0[EIGHT], HALF, &x.quads[EIGHT]);
        });
        let inputs = (s.splat_pair(x.scales).as_floats(), offsets);
        sums[HALF] = scaled::<S>(Sc::RULE, dots, &factors, inputs, s.load(&sums[HALF])).to_array();
    }
}
