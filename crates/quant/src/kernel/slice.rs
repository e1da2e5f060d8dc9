//! Multiplying one slice of a panel, which is 32 inputs, by a few rows.

use std::marker::PhantomData;

use blockdraft_parallel::{Floats, Ints, LANES, Simd};

use super::Activation;
use super::codes::Codes;
use super::scales::{Rule, Scales};

/// A loop whose body is so long that the compiler would leave it rolled.
macro_rules! unrolled {
    ($name:ident in [$($value:literal),+] $body:block) => {
        $({
            const $name: usize = $value;
            $body
        })+
    };
}
pub(super) use unrolled;

/// What turns a slice's codes into weights, by their [`Rule`].
#[derive(Clone, Copy)]
pub(super) struct Factors<S: Simd> {
    pub(super) scales: [S::F32; 2],
    pub(super) mins: [S::F32; 2],
}

/// The slice that each of `R` rows meets.
pub(super) trait Weights<S: Simd, const R: usize> {
    fn quads(&self, s: S, quad: usize) -> [S::I32; R];
    fn factors(&self, row: usize) -> &Factors<S>;
}

/// A slice whose codes are unpacked as they are needed, so that they never leave the registers.
pub(super) struct Stored<'a, S: Simd, C> {
    pub(super) bytes: &'a [u8],
    pub(super) factors: Factors<S>,
    pub(super) codes: PhantomData<C>,
}

/// A slice that has been unpacked once for many rows.
#[derive(Clone, Copy)]
pub(super) struct Unpacked<S: Simd> {
    pub(super) quads: [S::I32; 8],
    pub(super) factors: Factors<S>,
}

impl<S: Simd, C: Codes> Stored<'_, S, C> {
    #[inline(always)]
    pub(super) fn unpack(&self, s: S) -> Unpacked<S> {
        Unpacked { quads: C::unpack(s, self.bytes), factors: self.factors }
    }
}

impl<S: Simd, C: Codes, const R: usize> Weights<S, R> for Stored<'_, S, C> {
    #[inline(always)]
    fn quads(&self, s: S, quad: usize) -> [S::I32; R] {
        [C::quad(s, self.bytes, quad); R]
    }

    #[inline(always)]
    fn factors(&self, _: usize) -> &Factors<S> {
        &self.factors
    }
}

impl<S: Simd, const R: usize> Weights<S, R> for Unpacked<S> {
    #[inline(always)]
    fn quads(&self, _: S, quad: usize) -> [S::I32; R] {
        [self.quads[quad]; R]
    }

    #[inline(always)]
    fn factors(&self, _: usize) -> &Factors<S> {
        &self.factors
    }
}

impl<S: Simd> Weights<S, 2> for [Unpacked<S>; 2] {
    #[inline(always)]
    fn quads(&self, _: S, quad: usize) -> [S::I32; 2] {
        [self[0].quads[quad], self[1].quads[quad]]
    }

    #[inline(always)]
    fn factors(&self, row: usize) -> &Factors<S> {
        &self[row].factors
    }
}

/// Adds the products of `R` rows and their slices to their sums.
#[inline(always)]
pub(super) fn add<S: Simd, Sc: Scales, C: Codes, const R: usize>(
    s: S,
    w: &impl Weights<S, R>,
    x: [&Activation; R],
    sums: [&mut [f32; LANES]; R],
) {
    const {
        let is_centred = matches!(Sc::RULE, Rule::Centred | Rule::CentredHalves);
        assert!(is_centred || C::UNPACKED_BITS <= 5, "longer codes must be centred");
    }
    let (mut first, mut second) = ([s.splat_int(0); R], [s.splat_int(0); R]);
    if const { Activation::starts_dots::<S>(Sc::RULE, C::UNPACKED_BITS) } {
        for row in 0..R {
            first[row] = s.splat_int(x[row].offsets[0]);
            second[row] = s.splat_int(x[row].offsets[1]);
        }
    }
    // Each run of quads is as long as a 16-bit sum allows: 2 * len * code * 127 < 2^15, unless the
    // inputs have made room for more.
    if const { Activation::has_narrow_offsets::<S>(C::UNPACKED_BITS) } {
        dot::<S, R, 4>(s, &mut first, w, x, 0, true);
        dot::<S, R, 4>(s, &mut second, w, x, 4, true);
        for row in 0..if Sc::RULE.is_halved() { 0 } else { R } {
            first[row] = first[row] + second[row];
        }
    } else if const { !Sc::RULE.is_halved() && (C::UNPACKED_BITS <= 4 || !S::NARROW_SUMS) } {
        dot::<S, R, 8>(s, &mut first, w, x, 0, false);
    } else if const { C::UNPACKED_BITS <= 5 || !S::NARROW_SUMS } {
        dot::<S, R, 4>(s, &mut first, w, x, 0, false);
        dot::<S, R, 4>(
            s,
            if Sc::RULE.is_halved() { &mut second } else { &mut first },
            w,
            x,
            4,
            false,
        );
    } else {
        for quad in 0..4 {
            dot::<S, R, 1>(s, &mut first, w, x, quad, false);
            dot::<S, R, 1>(
                s,
                if Sc::RULE.is_halved() { &mut second } else { &mut first },
                w,
                x,
                quad + 4,
                false,
            );
        }
    }
    for row in 0..R {
        let offsets = [s.splat_int(x[row].offsets[0]), s.splat_int(x[row].offsets[1])];
        let (dots, inputs) = ([first[row], second[row]], (s.splat(x[row].scale), offsets));
        *sums[row] = scaled(Sc::RULE, dots, w.factors(row), inputs, s.load(sums[row])).to_array();
    }
}

/// Adds a slice's dot products to `sum`, given its inputs' scale and offsets. Except under
/// `Rule::AffineHalves`, each rounding is also that of `add_quantized` in cuda/matmul.cu.
#[inline(always)]
pub(super) fn scaled<S: Simd>(
    rule: Rule,
    [first, second]: [S::I32; 2],
    &Factors { scales: [a, b], mins }: &Factors<S>,
    (scale, offsets): (S::F32, [S::I32; 2]),
    sum: S::F32,
) -> S::F32 {
    let first = first.to_floats() * a;
    match rule {
        Rule::Centred => first.mul_add(scale, sum),
        Rule::Affine => offsets[0].as_floats().mul_add(b, first.mul_add(scale, sum)),
        Rule::CentredHalves => second.to_floats().mul_add(b, first).mul_add(scale, sum),
        Rule::AffineHalves => {
            let sum = offsets[0].as_floats().mul_add(mins[0], sum);
            let sum = offsets[1].as_floats().mul_add(mins[1], sum);
            second.to_floats().mul_add(b, first).mul_add(scale, sum)
        }
    }
}

/// As [`add`], for centred codes of 8 bits and inputs that have made no room for them. Each code goes as two
/// nibbles, whose 16-bit sums cannot overflow.
#[inline(always)]
pub(super) fn add_by_nibbles<S: Simd>(
    s: S,
    w: Unpacked<S>,
    rows: &[Activation],
    sums: &mut [[f32; LANES]],
) {
    let (mut nibbles, mask) = ([w, w], s.splat_int(0x0f0f_0f0f));
    for quad in 0..8 {
        nibbles[0].quads[quad] = w.quads[quad] & mask;
        nibbles[1].quads[quad] = w.quads[quad] >> 4 & mask;
    }
    for (x, sum) in rows.iter().zip(sums) {
        let mut dots = [s.splat_int(x.offsets[0]), s.splat_int(0)];
        dot::<S, 2, 8>(s, &mut dots, &nibbles, [x, x], 0, false);
        let scaled = (dots[0] + (dots[1] << 4)).to_floats() * w.factors.scales[0];
        *sum = scaled.mul_add(s.splat(x.scale), s.load(sum)).to_array();
    }
}

/// Adds the dot products of `N` quads from `first` on to each row's total. If the totals are
/// `narrow`, they are 16-bit sums until then.
#[inline(always)]
fn dot<S: Simd, const R: usize, const N: usize>(
    s: S,
    totals: &mut [S::I32; R],
    w: &impl Weights<S, R>,
    x: [&Activation; R],
    first: usize,
    narrow: bool,
) {
    let mut sums = if S::NARROW_SUMS && !narrow { [s.splat_int(0); R] } else { *totals };
    unrolled!(STEP in [0, 1, 2, 3, 4, 5, 6, 7] {
        if const { STEP < N } {
            let quads = w.quads(s, first + STEP);
            for row in 0..R {
                sums[row] = s.add_quad_dots(sums[row], quads[row], &x[row].quads, first + STEP);
            }
        }
    });
    for row in 0..R {
        totals[row] = match S::NARROW_SUMS {
            true if narrow => sums[row].widen(),
            true => totals[row] + sums[row].widen(),
            false => sums[row],
        };
    }
}
