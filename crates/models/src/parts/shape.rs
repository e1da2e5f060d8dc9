//! The sizes of a transformer layer, from either format's keys.

use blockdraft_backend::{KvFormat, KvShape};
use blockdraft_formats::{Fields, FormatError};

use super::Names;

/// The sizes that all of a model's layers share.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct LayerShape {
    /// The width of the residual stream.
    pub hidden: usize,
    /// The width of a gated feed-forward, or of an expert if the file gives no other.
    pub mlp: usize,
    /// Query heads.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// Channels in a head.
    pub head_dim: usize,
    /// That of its norms.
    pub epsilon: f32,
}

impl LayerShape {
    /// Reads them, and refuses the settings that no layer here has. `keys` is a `config.json`, or a GGUF architecture's section.
    pub fn read(
        keys: &Fields<'_>,
        names: Names,
        usual_epsilon: f32,
    ) -> Result<LayerShape, FormatError> {
        let shape = Self::read_sizes(keys, names, usual_epsilon)?;
        shape.check_query_scale(keys, 1.0).map(|()| shape)
    }

    /// Refuses a GGUF whose attention has another scale than the usual one times `factor`.
    pub(crate) fn check_query_scale(
        &self,
        keys: &Fields<'_>,
        factor: f32,
    ) -> Result<(), FormatError> {
        let needed = factor / (self.head_dim as f32).sqrt();
        // To llama.cpp, 0 stands for the usual scale.
        let scale = keys.get::<f32>("attention.scale")?.filter(|&scale| scale != 0.0);
        match scale.is_some_and(|scale| (scale / needed - 1.0).abs() > 1e-5) {
            true => {
                Err(keys.refuse("attention.scale", format!("{needed}: nothing else is supported")))
            }
            false => Ok(()),
        }
    }

    /// [`read`](Self::read), less that check.
    pub(crate) fn read_sizes(
        keys: &Fields<'_>,
        names: Names,
        usual_epsilon: f32,
    ) -> Result<LayerShape, FormatError> {
        for key in ["hidden_act", "hidden_activation"] {
            if keys.get(key)? != Some("swish") {
                keys.expect(key, "silu")?;
            }
        }
        if keys.object("per_layer_config").entries().next().is_some() {
            return Err(keys.refuse("per_layer_config", "absent: layers must share their settings"));
        }
        keys.expect("mlp_bias", false)?;
        let hidden = keys.size(names.pick("hidden_size", "embedding_length"), None)?;
        let heads = uniform(keys, names.pick("num_attention_heads", "attention.head_count"), None)?;
        let kv_key = names.pick("num_key_value_heads", "attention.head_count_kv");
        let kv_heads = uniform(keys, kv_key, Some(heads))?;
        if !heads.is_multiple_of(kv_heads) {
            return Err(keys.refuse(kv_key, format!("a divisor of the {heads} query heads")));
        }
        let head_key = names.pick("head_dim", "attention.key_length");
        let head_dim = keys.size(head_key, Some(hidden / heads))?;
        if head_dim % 2 == 1 {
            return Err(keys.refuse(head_key, "even"));
        }
        for key in ["value_length", "key_length_swa", "value_length_swa"] {
            keys.section("attention").expect(key, head_dim)?;
        }
        let epsilon_key = names.pick("rms_norm_eps", "attention.layer_norm_rms_epsilon");
        let epsilon = keys.get(epsilon_key)?.unwrap_or(usual_epsilon);
        if !(0.0..1.0).contains(&epsilon) {
            return Err(keys.refuse(epsilon_key, "at least 0 and below 1"));
        }
        let dense = names.pick("intermediate_size", "feed_forward_length");
        let expert = names.pick("moe_intermediate_size", "expert_feed_forward_length");
        // A model with experts in every layer may give no other width, or give it as 0.
        let has_dense = keys.has(dense) && !matches!(keys.get(dense), Ok(Some(0_usize)));
        let mlp = uniform(keys, if has_dense || !keys.has(expert) { dense } else { expert }, None)?;
        Ok(LayerShape { hidden, mlp, heads, kv_heads, head_dim, epsilon })
    }

    /// The shape of a cache for this many of the layers.
    pub fn kv_shape(&self, layers: usize, format: KvFormat) -> KvShape {
        KvShape::new(layers, self.kv_heads, self.head_dim, format)
    }
}

/// A size that some publishers write once for each layer, with 0 for a layer that lacks the part.
fn uniform(keys: &Fields<'_>, key: &str, default: Option<usize>) -> Result<usize, FormatError> {
    let mut sizes = keys.get::<Vec<usize>>(key).ok().flatten().unwrap_or_default();
    sizes.retain(|&size| size > 0);
    sizes.dedup();
    match sizes[..] {
        [] => keys.size(key, default),
        [size] => Ok(size),
        _ => Err(keys.refuse(key, "the same for every layer")),
    }
}
