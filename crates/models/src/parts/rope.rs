//! RoPE's frequencies.

use std::f64::consts::TAU;

use blockdraft_formats::{Fields, FormatError};

use super::Names;

const SECTIONS: &str = "rope.dimension_sections";
/// What transformers has for an image's rows and columns where a file does not say.
const USUAL_IMAGE_PAIRS: [usize; 2] = [11, 10];

/// A rotary position embedding: how fast each pair of a head's channels turns.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rope {
    pub(crate) theta: f64,
    /// The channels of a head that turn.
    pub(crate) channels: usize,
    scaling: Option<Scaling>,
    /// Multiplies every cosine and sine.
    pub gain: f32,
    /// The pairs that turn with an image's rows and with its columns, if the model's tower places tokens
    /// in a grid. Otherwise the key that asks for something else, which matters only to images.
    pub(crate) image_pairs: Result<[usize; 2], &'static str>,
}

/// What an architecture has where a file does not say.
#[derive(Clone, Copy, Debug)]
pub struct UsualRope {
    /// The base of the frequencies.
    pub theta: f32,
    /// The share of a head that turns, if it may be less than all.
    pub share: Option<f32>,
}

impl Default for UsualRope {
    fn default() -> Self {
        UsualRope { theta: 10_000.0, share: None }
    }
}

/// Slows pairs by `factor`, apart from those that `kept` spares.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Scaling {
    factor: f64,
    kept: Kept,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kept {
    None,
    /// The `llama3` type blends by how often a pair turned in the original context.
    ByTurns(Ramp),
    /// YaRN blends by a pair's number, between two that it may round outwards.
    ByPair {
        ramp: Ramp,
        rounds: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Ramp {
    few_turns: f64,
    many_turns: f64,
    original_context: f64,
}

pub(crate) fn positive(
    keys: &Fields<'_>,
    key: &str,
    default: Option<f32>,
) -> Result<f64, FormatError> {
    let value = keys.get(key)?.or(default).filter(|&value| value > 0.0);
    value.map(f64::from).ok_or_else(|| keys.refuse(key, "above 0"))
}

impl Rope {
    /// Reads it with its scaling. `keys` is a `config.json`, or a GGUF architecture's section.
    pub fn read(
        keys: &Fields<'_>,
        names: Names,
        head_dim: usize,
        usual: UsualRope,
    ) -> Result<Rope, FormatError> {
        // A `rope_scaling` wins, as in transformers: model cards tell people to add one.
        let [added, own] = ["rope_scaling", "rope_parameters"].map(|key| keys.object(key));
        let scaling = match added.entries().next() {
            _ if names.is_gguf() => keys.section("rope.scaling"),
            Some(_) => added.clone(),
            None => own.clone(),
        };
        if let Some((key, _)) = scaling.entries().find(|(_, value)| value.is_object()) {
            return Err(
                scaling.refuse(key, "absent: a RoPE for each kind of layer is not supported")
            );
        }
        refuse_other_axes(keys)?;
        let holder =
            |key| [&added, &own].into_iter().find(|nested| nested.has(key)).unwrap_or(keys);

        let share_key = "partial_rotary_factor";
        let count_key = "rope.dimension_count";
        if usual.share.is_none() {
            keys.expect(count_key, head_dim)?;
            holder(share_key).expect(share_key, 1.0)?;
        }
        // In single precision, where a share such as 0.7 still gives a whole number.
        let share = positive(holder(share_key), share_key, usual.share.or(Some(1.0)))? as f32;
        let channels = keys.get(count_key)?.unwrap_or((head_dim as f32 * share) as usize);
        if channels % 2 == 1 || !(2..=head_dim).contains(&channels) {
            let key = names.pick(share_key, count_key);
            return Err(holder(key)
                .refuse(key, format!("such that 2 to {head_dim} channels turn, in pairs")));
        }
        let theta_key = names.pick("rope_theta", "rope.freq_base");
        let theta = positive(holder(theta_key), theta_key, Some(usual.theta))?;
        let (scaling, gain) = read_scaling(keys, &scaling, names)?;
        let more_gain = positive(keys, "rope.scaling.attn_factor", Some(1.0))?;
        let sections = names.pick("mrope_section", SECTIONS);
        let order = names.pick("mrope_interleaved", "rope.mrope_interleaved");
        let image_pairs = match holder(order).get(order) {
            Ok(None | Some(true)) => image_pairs(holder(sections), sections),
            _ => Err(order),
        };
        Ok(Rope { theta, channels, scaling, gain: gain * more_gain as f32, image_pairs })
    }

    /// Radians per position for each pair of channels.
    pub fn frequencies(&self) -> Vec<f64> {
        let channels = self.channels as f64;
        let frequency = |pair: usize| {
            let plain = self.theta.powf(-2.0 * pair as f64 / channels);
            let Some(Scaling { factor, kept }) = self.scaling else { return plain };
            let kept = match kept {
                Kept::None => 0.0,
                Kept::ByTurns(Ramp { few_turns, many_turns, original_context }) => {
                    (plain * original_context / TAU - few_turns) / (many_turns - few_turns)
                }
                Kept::ByPair { ramp, rounds } => {
                    let [first, last] = [ramp.many_turns, ramp.few_turns].map(|turns| {
                        channels * (ramp.original_context / (TAU * turns)).ln()
                            / (2.0 * self.theta.ln())
                    });
                    let (first, last) =
                        if rounds { (first.floor(), last.ceil()) } else { (first, last) };
                    let (first, last) = (first.max(0.0), last.min(channels - 1.0));
                    1.0 - (pair as f64 - first) / (last - first).max(1e-3)
                }
            };
            let kept = kept.clamp(0.0, 1.0);
            plain * (kept + (1.0 - kept) / factor)
        };
        (0..self.channels / 2).map(frequency).collect()
    }
}

/// M-RoPE deals pairs out to four axes. Text has its position on the first three, and 0 on the last.
fn refuse_other_axes(keys: &Fields<'_>) -> Result<(), FormatError> {
    keys.expect("rope.section_order", "tyxz")?;
    if keys.get::<Vec<usize>>(SECTIONS)?.iter().flatten().skip(3).any(|&pairs| pairs > 0) {
        return Err(keys.refuse(SECTIONS, "0 in its fourth place: that axis is not supported"));
    }
    Ok(())
}

/// `key` lists the pairs for time, rows and columns.
fn image_pairs(keys: &Fields<'_>, key: &'static str) -> Result<[usize; 2], &'static str> {
    match keys.get::<Vec<usize>>(key).map_err(|_| key)?.as_deref() {
        None => Ok(USUAL_IMAGE_PAIRS),
        Some(&[_, rows, columns] | &[_, rows, columns, 0]) => Ok([rows, columns]),
        Some(_) => Err(key),
    }
}

/// The scaling that `nested`, inside `keys`, describes, and its gain.
fn read_scaling(
    keys: &Fields<'_>,
    nested: &Fields<'_>,
    names: Names,
) -> Result<(Option<Scaling>, f32), FormatError> {
    nested.expect("alpha", 0.0)?;
    let original_key = names.pick("original_max_position_embeddings", "original_context_length");
    let context_key = names.pick("max_position_embeddings", "context_length");
    let ramp = |[few, many]: [(&str, Option<f32>); 2]| {
        let holder = if keys.has(original_key) { keys } else { nested };
        Ok::<_, FormatError>(Ramp {
            few_turns: positive(nested, few.0, few.1)?,
            many_turns: positive(nested, many.0, many.1)?,
            original_context: positive(holder, original_key, keys.get(context_key)?)?,
        })
    };
    let kind = if nested.has("rope_type") { "rope_type" } else { "type" };
    let old_factor = keys.get::<f32>("rope.scale_linear")?;
    // To llama.cpp a factor with no type is linear, and a factor of 0 is none.
    let has_factor = nested.get("factor")?.or(old_factor).is_some_and(|factor| factor != 0.0);
    let factor = |default: Option<f32>| positive(nested, "factor", old_factor.or(default));
    Ok(match nested.get(kind)? {
        None | Some("linear") if names.is_gguf() && !has_factor => (None, 1.0),
        None if !names.is_gguf() => (None, 1.0),
        Some("default" | "none") => (None, 1.0),
        None | Some("linear") => (Some(Scaling { factor: factor(None)?, kept: Kept::None }), 1.0),
        Some("llama3") => {
            let kept =
                Kept::ByTurns(ramp([("low_freq_factor", None), ("high_freq_factor", None)])?);
            (Some(Scaling { factor: factor(None)?, kept }), 1.0)
        }
        Some("yarn") => {
            let ramp = ramp([
                (names.pick("beta_slow", "yarn_beta_slow"), Some(1.0)),
                (names.pick("beta_fast", "yarn_beta_fast"), Some(32.0)),
            ])?;
            let rounds = nested.get(names.pick("truncate", "yarn_truncate"))?.unwrap_or(true);
            let context = keys.get::<f32>(context_key)?.filter(|_| !names.is_gguf());
            let factor = factor(context.map(|context| context / ramp.original_context as f32))?;
            let scaling = Scaling { factor, kept: Kept::ByPair { ramp, rounds } };
            (Some(scaling), yarn_gain(nested, names, factor)?)
        }
        Some(_) => {
            let needed =
                "\"default\", \"linear\", \"llama3\" or \"yarn\": no other scaling is supported";
            return Err(nested.refuse(kind, needed));
        }
    })
}

fn yarn_gain(nested: &Fields<'_>, names: Names, factor: f64) -> Result<f32, FormatError> {
    nested.expect("yarn_ext_factor", 1.0)?;
    let gain = |weight: f32| 1.0 + 0.1 * weight * factor.max(1.0).ln() as f32;
    // A GGUF has only the second weight, and llama.cpp takes the first for 1.
    let own = if names.is_gguf() { Some(1.0) } else { nested.get::<f32>("mscale")? };
    let all = nested.get::<f32>(names.pick("mscale_all_dim", "yarn_log_multiplier"))?;
    let usual = match own.zip(all) {
        Some((own, all)) if own != 0.0 && all != 0.0 => gain(own) / gain(all),
        _ => gain(1.0),
    };
    Ok(positive(nested, names.pick("attention_factor", "yarn_attn_factor"), Some(usual))? as f32)
}
