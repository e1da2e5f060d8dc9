//! The sizes of a transformer layer, from either format's keys.

use blockdraft_backend::{KvFormat, KvShape};
use blockdraft_formats::{Fields, FormatError};

use super::Names;

#[derive(Clone, Copy, Debug)]
pub struct LayerShape {
    pub hidden: usize,
    pub mlp: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub epsilon: f32,
}

impl LayerShape {
    /// `keys` is a `config.json`, or a GGUF architecture's section.
    pub fn read(keys: &Fields<'_>, names: Names) -> Result<LayerShape, FormatError> {
        keys.expect("hidden_act", "silu")?;
        keys.expect("attention_bias", false)?;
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
        keys.expect("attention.value_length", head_dim)?;
        let epsilon_key = names.pick("rms_norm_eps", "attention.layer_norm_rms_epsilon");
        let epsilon = keys.get(epsilon_key)?.unwrap_or(1e-6);
        if !(0.0..1.0).contains(&epsilon) {
            return Err(keys.refuse(epsilon_key, "at least 0 and below 1"));
        }
        let mlp = uniform(keys, names.pick("intermediate_size", "feed_forward_length"), None)?;
        Ok(LayerShape { hidden, mlp, heads, kv_heads, head_dim, epsilon })
    }

    pub fn kv_shape(&self, layers: usize, format: KvFormat) -> KvShape {
        KvShape::new(layers, self.kv_heads, self.head_dim, format)
    }
}

/// A size that some publishers write once for each layer.
fn uniform(keys: &Fields<'_>, key: &str, default: Option<usize>) -> Result<usize, FormatError> {
    match keys.get::<Vec<usize>>(key).ok().flatten().as_deref() {
        Some([first, rest @ ..]) if *first > 0 && rest.iter().all(|size| size == first) => {
            Ok(*first)
        }
        _ => keys.size(key, default),
    }
}
