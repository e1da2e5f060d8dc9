//! What the models of Gated DeltaNet and gated attention share.

use blockdraft_backend::StateShape;

use super::{Settings, Usual};
use crate::error::Result;
use crate::parts::UsualRope;
use crate::spec::{
    Attention, Fingerprinted, Gate, LayerSpec, Mixer, ModelSpec, Name, Norm, Norms, Tower,
    TowerKind,
};

const TOWER: Tower = Tower {
    markers: ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"],
    projector: "qwen3vl_merger",
    kind: TowerKind::Global,
};
const NORMS: [Name; 2] = [Name::NORMS[0], Name("post_attention_layernorm", "post_attention_norm")];
/// Far above any real size, and low enough that their products cannot overflow.
const MOST: usize = 4096;

impl Settings<'_> {
    /// A model with attention in the layers that are `full`, and in its MTP head. Unless the file says
    /// otherwise, RoPE turns `rope_share` of a head.
    pub(super) fn hybrid(
        &self,
        state: StateShape,
        full: &[bool],
        rope_share: f32,
    ) -> Result<ModelSpec> {
        self.keys.expect("attn_output_gate", true)?;
        let rope = UsualRope { share: Some(rope_share), ..UsualRope::default() };
        let common = self.common(Usual { epsilon: 1e-6, context: 32_768, rope })?;
        let norm = |name| Norm::less_one(name, common.shape.epsilon);
        let attention = Attention {
            head_norms: Some(Name::HEAD_NORMS.map(norm)),
            gate: Some(Gate::AfterQueries),
            ..Attention::plain(common.rope)
        };
        let norms = Norms { before: NORMS.map(norm), after: None };
        let attending = LayerSpec { norms, ..common.layer(attention) };
        let recurrent = LayerSpec { mixer: Mixer::DeltaNet(state), ..attending };
        Ok(ModelSpec {
            final_norm: norm(Name::FINAL_NORM),
            mtp: Some(attending),
            tower: Some(TOWER),
            // Ollama keeps the tower in the model's GGUF, under the last two.
            apart: &["mtp.", "model.visual.", "v.", "mm."],
            fingerprinted: Fingerprinted::MixerNorms,
            ..common.model(|index| if full[index] { attending } else { recurrent })
        })
    }

    /// A size under its key in a `config.json` or in a GGUF, which is small enough to multiply by others.
    pub(super) fn small_size(
        &self,
        [long, short]: [&str; 2],
        usual: Option<usize>,
    ) -> Result<usize> {
        let key = self.names.pick(long, short);
        match self.keys.size(key, usual)? {
            size if size <= MOST => Ok(size),
            _ => Err(self.keys.refuse(key, format!("at most {MOST}")).into()),
        }
    }

    pub(super) fn state_shape(&self) -> Result<StateShape> {
        let Settings { keys, names, .. } = self;
        let size = |long, short| self.small_size([long, short], None);
        let key_heads = size("linear_num_key_heads", "ssm.group_count")?;
        let value_heads = size("linear_num_value_heads", "ssm.time_step_rank")?;
        if !value_heads.is_multiple_of(key_heads) {
            let key = names.pick("linear_num_value_heads", "ssm.time_step_rank");
            return Err(keys
                .refuse(key, format!("a multiple of the {key_heads} key heads"))
                .into());
        }
        let value_dim = match names.is_gguf() {
            true => keys.size("ssm.inner_size", None)?.div_ceil(value_heads).min(MOST),
            false => size("linear_value_head_dim", "")?,
        };
        let key_dim = size("linear_key_head_dim", "ssm.state_size")?;
        let taps = size("linear_conv_kernel_dim", "ssm.conv_kernel")?;
        let mut shape = StateShape::new([key_heads, key_dim], [value_heads, value_dim], taps);
        // The converter reorders the value heads, and undoing that would cut through quantized blocks.
        shape.takes_turns = keys.get("ssm.v_head_reordered")?.unwrap_or(names.is_gguf());
        Ok(shape)
    }

    /// Whether each layer has attention, which `layer_types` may call any of `attending`.
    pub(super) fn attending_layers(&self, attending: &[&str]) -> Result<Vec<bool>> {
        const KV_HEADS: &str = "attention.head_count_kv";
        let listed =
            self.full_by_names(attending, "linear_attention", "attention.recurrent_layers")?;
        // Ollama marks the recurrent layers by giving them no KV heads.
        let has_heads = self.keys.flags(KV_HEADS)?.filter(|flags| flags.contains(&false));
        Ok(match (listed, has_heads) {
            (Some(full), _) => full,
            (None, Some(full)) => self.for_each_layer(KV_HEADS, full)?,
            (None, None) => self.periodic("full_attention_interval", |period| period - 1)?,
        })
    }
}
