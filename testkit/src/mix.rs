//! The formats that a quantizer gives a file's matrices.

use std::fmt;
use std::str::FromStr;

use blockdraft_quant::Format::{self, *};

/// The percentages of the layers' weights in Unsloth's Qwen3.8-27B-UD-Q4_K_M.gguf.
const DYNAMIC_SHARES: [(Format, usize); 7] =
    [(IQ4_XS, 37), (Q5_K, 29), (Q4_K, 25), (Q6_K, 3), (Q3_K, 3), (IQ4_NL, 2), (IQ3_S, 1)];

/// A recipe for a file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mix {
    /// One format, but for a finer output head.
    Uniform(Format),
    /// llama.cpp's Q4_K_M: Q4_K, with Q6_K for the values and the down matrix in half of the layers.
    Q4KM,
    /// The formats of Unsloth's UD-Q4_K_M in their real shares, dealt evenly over the matrices.
    DynamicQ4KM,
}

const NAMED: [(&str, Mix); 2] = [("Q4_K_M", Mix::Q4KM), ("UD-Q4_K_M", Mix::DynamicQ4KM)];

/// Chooses the formats of one file's matrices, in their order.
pub(crate) struct Quantizer {
    mix: Mix,
    layers: usize,
    /// The weights that each of `DYNAMIC_SHARES` has had.
    dealt: [usize; DYNAMIC_SHARES.len()],
}

impl Quantizer {
    pub(crate) fn new(mix: Mix, layers: usize) -> Quantizer {
        Quantizer { mix, layers, dealt: Default::default() }
    }

    /// `name` is a GGUF tensor's.
    pub(crate) fn format(&mut self, name: &str, weights: usize) -> Format {
        let in_layer = name.strip_prefix("blk.").and_then(|rest| rest.split_once('.'));
        let in_layer = in_layer.and_then(|(layer, kind)| Some((layer.parse().ok()?, kind)));
        match (self.mix, in_layer) {
            (Mix::Uniform(format), _) if format.is_float() || format == Q8_0 => format,
            _ if name == "output.weight" => Q6_K,
            (Mix::Uniform(format), _) => format,
            (Mix::Q4KM, Some((layer, kind)))
                if self.is_sensitive(layer)
                    && ["attn_v.", "attn_qkv.", "ffn_down"]
                        .iter()
                        .any(|own| kind.starts_with(own)) =>
            {
                Q6_K
            }
            (Mix::DynamicQ4KM, Some((_, "ssm_alpha.weight" | "ssm_beta.weight"))) => Q8_0,
            (Mix::DynamicQ4KM, Some(_)) => self.deal(weights),
            _ => Q4_K,
        }
    }

    /// The first and last eighth of the layers, and every third between them.
    fn is_sensitive(&self, layer: usize) -> bool {
        let middle = self.layers / 8..7 * self.layers / 8;
        !middle.contains(&layer) || (layer - middle.start) % 3 == 2
    }

    /// The format that is furthest behind its share.
    fn deal(&mut self, weights: usize) -> Format {
        let behind = |&i: &usize| (self.dealt[i] + weights / 2) / DYNAMIC_SHARES[i].1;
        let index = (0..DYNAMIC_SHARES.len()).min_by_key(behind).expect("there are shares");
        self.dealt[index] += weights;
        DYNAMIC_SHARES[index].0
    }
}

impl From<Format> for Mix {
    fn from(format: Format) -> Mix {
        Mix::Uniform(format)
    }
}

impl FromStr for Mix {
    type Err = String;

    fn from_str(name: &str) -> Result<Mix, String> {
        match NAMED.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)) {
            Some(&(_, mix)) => Ok(mix),
            None => name
                .parse()
                .map(Mix::Uniform)
                .map_err(|error| format!("{error}; or a mix, q4_k_m or ud-q4_k_m")),
        }
    }
}

impl fmt::Display for Mix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Mix::Uniform(format) => format.fmt(f),
            mix => {
                f.write_str(NAMED.iter().find(|named| named.1 == *mix).expect("a mix has a name").0)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::RealModel;

    #[test]
    fn a_mix_is_as_large_as_the_published_file() {
        // Unsloth's file, less its embedding and its MTP layer.
        let published = 15.38e9;
        let bytes = RealModel::Qwen.target(RealModel::Qwen.sizes(), Mix::DynamicQ4KM).pass_bytes();
        assert!((bytes as f64 / published - 1.0).abs() < 0.01, "{bytes}");
    }

    #[test]
    fn half_of_the_layers_get_more_bits() {
        let mut quantizer = Quantizer::new("q4_k_m".parse().unwrap(), 64);
        let mut finer =
            |kind: &str| {
                Vec::from_iter((0..64).filter(|layer| {
                    quantizer.format(&format!("blk.{layer}.{kind}.weight"), 1) == Q6_K
                }))
            };
        assert_eq!(finer("ffn_down").len(), 32);
        assert_eq!(finer("attn_qkv")[6..10], [6, 7, 10, 13]);
        assert!(finer("ffn_up").is_empty());
    }
}
