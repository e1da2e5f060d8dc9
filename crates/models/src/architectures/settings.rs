//! A checkpoint's settings, and the reading of those that all architectures share.

use blockdraft_formats::{Checkpoint, Fields};

use crate::error::Result;
use crate::parts::{LayerShape, Names, Rope, UsualRope, refuse_unknown};
use crate::spec::{
    Attention, FeedForward, Fingerprinted, LayerSpec, Mixer, ModelSpec, Name, Norm, Norms,
};

/// The version of transformers whose keys were gone through for what is read here.
const CHECKED_TRANSFORMERS: [u32; 2] = [5, 27];
/// Far above any real model's, and few enough to describe before a tensor confirms them.
const MOST_LAYERS: usize = 1024;

pub(crate) struct Settings<'a> {
    pub(super) checkpoint: &'a Checkpoint,
    /// The whole `config.json`, or all of a GGUF's metadata.
    pub(crate) top: Fields<'a>,
    /// The text model's part of that.
    pub(crate) keys: Fields<'a>,
    pub(super) names: Names,
    /// What the file calls its architecture.
    pub(super) kind: &'a str,
    pub(super) layers: usize,
}

/// What an architecture's reference implementation has where a file does not say.
pub(super) struct Usual {
    pub(super) epsilon: f32,
    pub(super) context: usize,
    pub(super) rope: UsualRope,
}

/// What every architecture reads in the same way.
pub(super) struct Common<'a> {
    settings: &'a Settings<'a>,
    pub(super) shape: LayerShape,
    pub(super) rope: Rope,
    context: usize,
}

impl<'a> Settings<'a> {
    pub(super) fn read(checkpoint: &'a Checkpoint, top: Fields<'a>, kind: &'a str) -> Result<Self> {
        let names = Names::of(checkpoint);
        let keys = match top.has("text_config") {
            _ if names.is_gguf() => top.section(kind),
            true => top.object("text_config"),
            false => top.clone(),
        };
        let key = names.pick("num_hidden_layers", "block_count");
        let mtp_layers = keys.get("nextn_predict_layers")?.unwrap_or(0);
        let layers = keys.size(key, None)?.saturating_sub(mtp_layers);
        if !(1..=MOST_LAYERS).contains(&layers) {
            let needed = format!("from 1 to {MOST_LAYERS} above the number of MTP layers");
            return Err(keys.refuse(key, needed).into());
        }
        Ok(Settings { checkpoint, top, keys, names, kind, layers })
    }

    pub(super) fn common(&self, usual: Usual) -> Result<Common<'_>> {
        let Settings { keys, names, .. } = self;
        let shape = LayerShape::read_sizes(keys, *names, usual.epsilon)?;
        let context_key = names.pick("max_position_embeddings", "context_length");
        Ok(Common {
            settings: self,
            shape,
            rope: Rope::read(keys, *names, shape.head_dim, usual.rope)?,
            context: keys.size(context_key, Some(usual.context))?,
        })
    }

    /// Refuses the settings that could change the model, and that `spec` has no part for.
    pub(super) fn refuse_undescribed(&self, spec: &ModelSpec) -> Result<()> {
        let Settings { keys, names, .. } = self;
        if spec.layers.iter().all(|layer| layer.feed_forward.experts().is_none()) {
            keys.expect("expert_count", 0_usize)?;
        }
        keys.expect(names.pick("is_causal", "attention.causal"), true)?;
        keys.expect("use_bidirectional_attention", false)?;
        keys.expect("classifier_free_guidance", false)?;
        let attentions = || spec.layers.iter().filter_map(|layer| layer.mixer.attention());
        attentions().try_for_each(|own| spec.shape.check_query_scale(keys, own.query_scale))?;
        let has_biases = attentions().any(|attention| attention.has_biases);
        if keys.get("attention_bias")? == Some(true) && !has_biases {
            keys.expect("attention_bias", false)?;
        }
        if names.is_gguf() || !spec.has_stray_keys || self.is_from_newer_transformers() {
            refuse_unknown(keys)?;
            refuse_unknown(&keys.object("rope_parameters"))?;
        }
        Ok(())
    }

    fn is_from_newer_transformers(&self) -> bool {
        let version: &str = self.top.get("transformers_version").ok().flatten().unwrap_or_default();
        let mut numbers = version.split('.').map(|part| part.parse().unwrap_or(0));
        [(); 2].map(|()| numbers.next().unwrap_or(0)) > CHECKED_TRANSFORMERS
    }
}

impl Common<'_> {
    /// `attention` and a gated feed-forward, each with a norm before it.
    pub(super) fn layer(&self, attention: Attention) -> LayerSpec {
        LayerSpec {
            mixer: Mixer::Attention(attention),
            feed_forward: FeedForward::Gated { width: self.shape.mlp },
            norms: Norms::plain(self.shape.epsilon),
            streams: None,
            ngrams: None,
        }
    }

    /// An embedding, the `layer` for each index, a norm and a head, under the usual names.
    pub(super) fn model(&self, layer: impl Fn(usize) -> LayerSpec) -> ModelSpec {
        let Settings { checkpoint, names, layers, .. } = self.settings;
        let is_nested = checkpoint.has_tensor("model.language_model.embed_tokens.weight");
        ModelSpec {
            embedding_norm: None,
            embedding_scale: 1.0,
            layers: (0..*layers).map(layer).collect(),
            final_norm: Norm::stored(Name::FINAL_NORM, self.shape.epsilon),
            logit_scaling: None,
            mtp: None,
            shape: self.shape,
            context: self.context,
            tower: None,
            root: if is_nested { "model.language_model." } else { "model." },
            head: names.head(),
            apart: &[],
            has_stray_keys: false,
            fingerprinted: Fingerprinted::AllNorms,
        }
    }
}
