//! RoPE's frequencies.

use std::f64::consts::TAU;

use blockdraft_formats::{Fields, FormatError};

use super::Names;

#[derive(Clone, Copy, Debug)]
pub struct Rope {
    theta: f64,
    /// The channels of a head that turn.
    channels: usize,
    scaling: Option<Scaling>,
    /// Multiplies every cosine and sine.
    pub gain: f32,
}

/// Slows the pairs that turned few times in the original context, and keeps those that turned often.
#[derive(Clone, Copy, Debug)]
struct Scaling {
    /// YaRN blends between the two by pair, and Llama 3 by turns.
    is_yarn: bool,
    factor: f64,
    few_turns: f64,
    many_turns: f64,
    original_context: f64,
}

fn positive(keys: &Fields<'_>, key: &str, default: Option<f32>) -> Result<f64, FormatError> {
    let value = keys.get(key)?.or(default).filter(|&value| value > 0.0);
    value.map(f64::from).ok_or_else(|| keys.refuse(key, "above 0"))
}

impl Rope {
    /// `keys` is a `config.json`, or a GGUF architecture's section. An architecture that turns only
    /// part of a head gives its usual `share`.
    pub fn read(
        keys: &Fields<'_>,
        names: Names,
        head_dim: usize,
        share: Option<f32>,
    ) -> Result<Rope, FormatError> {
        let nested = match ["rope_parameters", "rope_scaling"].into_iter().find(|key| keys.has(key))
        {
            Some(key) => keys.object(key),
            None => keys.section("rope.scaling"),
        };
        let holder = |key| if nested.has(key) { &nested } else { keys };
        keys.expect("rope.scale_linear", 1.0)?;
        let (share_key, count_key) = ("partial_rotary_factor", "rope.dimension_count");
        if share.is_none() {
            keys.expect(count_key, head_dim)?;
            holder(share_key).expect(share_key, 1.0)?;
        }
        let by_share =
            head_dim as f64 * positive(holder(share_key), share_key, share.or(Some(1.0)))?;
        let channels = keys.get(count_key)?.unwrap_or(by_share as usize);
        if channels % 2 == 1 || !(2..=head_dim).contains(&channels) {
            let key = names.pick(share_key, count_key);
            return Err(holder(key)
                .refuse(key, format!("such that 2 to {head_dim} channels turn, in pairs")));
        }

        let theta = positive(
            holder("rope_theta"),
            names.pick("rope_theta", "rope.freq_base"),
            Some(10_000.0),
        )?;
        let mut rope = Rope { theta, channels, scaling: None, gain: 1.0 };
        let kind = if nested.has("rope_type") { "rope_type" } else { "type" };
        let (is_yarn, [few, many]) = match nested.get(kind)? {
            None | Some("default" | "none") => return Ok(rope),
            Some("llama3") => (false, [("low_freq_factor", None), ("high_freq_factor", None)]),
            Some("yarn") => (
                true,
                [
                    (names.pick("beta_slow", "yarn_beta_slow"), Some(1.0)),
                    (names.pick("beta_fast", "yarn_beta_fast"), Some(32.0)),
                ],
            ),
            Some(_) => {
                return Err(nested.refuse(
                    kind,
                    "\"default\", \"llama3\" or \"yarn\": no other scaling is supported",
                ));
            }
        };
        let factor = positive(&nested, "factor", None)?;
        let original = names.pick("original_max_position_embeddings", "original_context_length");
        rope.scaling = Some(Scaling {
            is_yarn,
            factor,
            few_turns: positive(&nested, few.0, few.1)?,
            many_turns: positive(&nested, many.0, many.1)?,
            original_context: positive(
                &nested,
                original,
                keys.get("max_position_embeddings")?.filter(|_| is_yarn),
            )?,
        });
        if is_yarn {
            nested.expect("truncate", true)?;
            if let Some(key) =
                ["mscale", "mscale_all_dim", "yarn_log_multiplier", "yarn_ext_factor"]
                    .into_iter()
                    .find(|key| nested.has(key))
            {
                return Err(nested.refuse(key, "absent: this variant of YaRN is not supported"));
            }
            let usual = 1.0 + 0.1 * factor.max(1.0).ln() as f32;
            rope.gain =
                positive(&nested, names.pick("attention_factor", "yarn_attn_factor"), Some(usual))?
                    as f32;
        }
        Ok(rope)
    }

    /// Radians per position for each pair of channels.
    pub fn frequencies(&self) -> Vec<f64> {
        let channels = self.channels as f64;
        let frequency = |pair: usize| {
            let plain = self.theta.powf(-2.0 * pair as f64 / channels);
            let Some(Scaling { is_yarn, factor, few_turns, many_turns, original_context }) =
                self.scaling
            else {
                return plain;
            };
            let kept = if is_yarn {
                let pair_with = |turns: f64| {
                    channels * (original_context / (TAU * turns)).ln() / (2.0 * self.theta.ln())
                };
                let (first, last) = (
                    pair_with(many_turns).floor().max(0.0),
                    pair_with(few_turns).ceil().min(channels - 1.0),
                );
                1.0 - (pair as f64 - first) / (last - first).max(1e-3)
            } else {
                (plain * original_context / TAU - few_turns) / (many_turns - few_turns)
            };
            let kept = kept.clamp(0.0, 1.0);
            plain * (kept + (1.0 - kept) / factor)
        };
        (0..self.channels / 2).map(frequency).collect()
    }
}
