//! RoPE's frequencies.

use std::f32::consts::TAU;

use blockdraft_formats::{Fields, FormatError};

use super::Names;

#[derive(Clone, Copy, Debug)]
pub struct Rope {
    theta: f32,
    head_dim: usize,
    llama3: Option<Llama3>,
}

/// Llama 3.1's scaling, which slows the pairs that turned few times in the original context.
#[derive(Clone, Copy, Debug)]
struct Llama3 {
    factor: f32,
    few_turns: f32,
    many_turns: f32,
    original_context: f32,
}

impl Rope {
    /// `keys` is a `config.json`, or a GGUF architecture's section.
    pub fn read(keys: &Fields<'_>, names: Names, head_dim: usize) -> Result<Rope, FormatError> {
        let nested = keys.object(if keys.has("rope_parameters") {
            "rope_parameters"
        } else {
            "rope_scaling"
        });
        keys.expect("rope.scaling.type", "none")?;
        keys.expect("rope.scale_linear", 1.0)?;
        keys.expect("rope.dimension_count", head_dim)?;
        keys.expect("partial_rotary_factor", 1.0)?;
        nested.expect("partial_rotary_factor", 1.0)?;
        let positive = |keys: &Fields<'_>, key, default: Option<f32>| {
            keys.get(key)?
                .or(default)
                .filter(|&value| value > 0.0)
                .ok_or_else(|| keys.refuse(key, "above 0"))
        };
        let holder = if nested.has("rope_theta") { &nested } else { keys };
        let theta = positive(holder, names.pick("rope_theta", "rope.freq_base"), Some(10_000.0))?;
        let kind = if nested.has("rope_type") { "rope_type" } else { "type" };
        let llama3 = match nested.get(kind)? {
            None | Some("default") => None,
            Some("llama3") => Some(Llama3 {
                factor: positive(&nested, "factor", None)?,
                few_turns: positive(&nested, "low_freq_factor", None)?,
                many_turns: positive(&nested, "high_freq_factor", None)?,
                original_context: positive(&nested, "original_max_position_embeddings", None)?,
            }),
            Some(_) => {
                return Err(
                    nested.refuse(kind, "\"default\" or \"llama3\": no other scaling is supported")
                );
            }
        };
        Ok(Rope { theta, head_dim, llama3 })
    }

    /// Radians per position for each pair of channels.
    pub fn frequencies(&self) -> Vec<f32> {
        let frequency = |pair: usize| {
            let plain = 1.0 / self.theta.powf((2 * pair) as f32 / self.head_dim as f32);
            self.llama3.map_or(
                plain,
                |Llama3 { factor, few_turns, many_turns, original_context }| {
                    let kept = ((plain * original_context / TAU - few_turns)
                        / (many_turns - few_turns))
                        .clamp(0.0, 1.0);
                    plain * (kept + (1.0 - kept) / factor)
                },
            )
        };
        (0..self.head_dim / 2).map(frequency).collect()
    }
}
