//! Choosing scales by trial, for formats whose levels are few or uneven.

use half::f16;

use crate::Format::{self, *};
use crate::block::{Block, SIX_BIT_ZERO};
use crate::iq3;
use crate::levels::{DOUBLED_E2M1, UNEVEN, halved_e4m3, halved_e8m0};
use crate::quantize::{extreme, inverse};

/// The longest run of values with one scale.
const LONGEST_GROUP: usize = 32;

impl Block {
    pub(crate) fn search_half_scale(&mut self, format: Format, values: &[f32]) {
        self.scale = f16::from_f32(fit_scale(format, values));
        round(format, self.scale.to_f32(), values, &mut self.codes);
    }

    pub(crate) fn search_six_bit_scales<const GROUPS: usize>(
        &mut self,
        format: Format,
        values: &[f32],
    ) {
        let len = values.len() / GROUPS;
        let wanted: [f32; GROUPS] =
            std::array::from_fn(|i| fit_scale(format, &values[i * len..][..len]));
        // IQ3_S has only the positive odd steps.
        let (first, stride, furthest) =
            if format == IQ3_S { (1, 2, 31.0) } else { (-32, 1, -32.0) };
        self.scale = f16::from_f32(extreme(&wanted) / furthest);
        let scale = self.scale.to_f32();
        for (i, (values, codes)) in values.chunks(len).zip(self.codes.chunks_mut(len)).enumerate() {
            let below = ((wanted[i] * inverse(scale) - first as f32) / stride as f32) as i8;
            let trials =
                [0, 1].map(|up| (first + stride * (i32::from(below) + up)).clamp(first, 31));
            let steps = round_best(format, trials, |steps| scale * steps as f32, values, codes);
            self.groups[i] = (steps + i32::from(SIX_BIT_ZERO)) as u8;
        }
    }

    pub(crate) fn search_byte_scales(&mut self, format: Format, values: &[f32]) {
        let len = if format == MXFP4 { 32 } else { 16 };
        for (i, (values, codes)) in values.chunks(len).zip(self.codes.chunks_mut(len)).enumerate() {
            // The scale that takes the largest value to the top level, as a format has it: doubled.
            let wanted = extreme(values).abs() / 6.0;
            self.groups[i] = if format == MXFP4 {
                let below = (wanted.to_bits() >> 23) as u8;
                round_best(format, [below, below.saturating_add(1)], halved_e8m0, values, codes)
            } else {
                let below = f16::from_f32(wanted / 256.0).to_bits() >> 7;
                let trials = (below.saturating_sub(1)..below + 6).map(|byte| byte.min(0x7e) as u8);
                round_best(format, trials, halved_e4m3, values, codes)
            };
        }
    }
}

/// The least-squares scale for the best of some trial roundings.
fn fit_scale(format: Format, values: &[f32]) -> f32 {
    // Each trial takes the extreme value to one of these levels.
    let (extreme, reaches): (f32, &[f32]) = match format {
        Q3_K => (extreme(values), &[-4.0, -4.8, -4.4, -3.6, -3.2, 3.0, 3.4]),
        IQ3_S => (extreme(values).abs(), &[15.0, 17.0, 16.0, 14.0, 13.0, 12.0, 11.0]),
        _ => (extreme(values), &[-127.0, -139.0, -133.0, -121.0, -115.0, 107.0, 113.0, 119.0]),
    };
    let (mut best, mut most_explained) = (extreme / reaches[0], 0.0);
    let mut codes = [0; LONGEST_GROUP];
    for reach in reaches {
        round(format, extreme / reach, values, &mut codes);
        let (mut cross, mut squares) = (0.0, 0.0);
        for (value, &code) in values.iter().zip(&codes) {
            let level = format.level(code);
            cross += level * value;
            squares += level * level;
        }
        let scale = cross / squares;
        if scale * cross > most_explained {
            (best, most_explained) = (scale, scale * cross);
        }
    }
    best
}

/// Rounds with the trial whose scale leaves the least error, and returns that trial.
fn round_best<T: Copy>(
    format: Format,
    trials: impl IntoIterator<Item = T>,
    scale_of: impl Fn(T) -> f32,
    values: &[f32],
    codes: &mut [u8],
) -> T {
    let error = |&trial: &T| {
        let scale = scale_of(trial);
        round(format, scale, values, codes);
        let errors = values.iter().zip(&*codes).map(|(v, &code)| scale * format.level(code) - v);
        // The bits of a sum of squares order as it does.
        errors.map(|error| error * error).sum::<f32>().to_bits()
    };
    let best = trials.into_iter().min_by_key(error).expect("a trial");
    round(format, scale_of(best), values, codes);
    best
}

fn round(format: Format, scale: f32, values: &[f32], codes: &mut [u8]) {
    let inverse = inverse(scale);
    for (codes, values) in codes.as_chunks_mut().0.iter_mut().zip(values.as_chunks::<4>().0) {
        let levels = values.map(|value| value * inverse);
        *codes = match format {
            Q3_K => levels.map(|level| (level + 4.5).min(7.0) as u8),
            IQ3_S => iq3::round(levels),
            MXFP4 | NVFP4 => levels
                .map(|level| nearest(&DOUBLED_E2M1[..8], level.abs()) | u8::from(level < 0.0) << 3),
            _ => levels.map(|level| nearest(&UNEVEN, level)),
        };
    }
}

#[inline(always)]
fn nearest(ascending: &[i8], level: f32) -> u8 {
    let passed = |pair: &[i8]| u8::from(f32::from(pair[0]) + f32::from(pair[1]) < 2.0 * level);
    ascending.windows(2).map(passed).sum()
}
