//! Where safetensors, llama.cpp's GGUF and Ollama's keep an MTP head.

use blockdraft_formats::Checkpoint;
use blockdraft_models::parts::{LayerNames, Names};
use blockdraft_models::spec::{Name, Streams};

const JOIN: &str = "mtp.fc.weight";
/// A head with several streams has one for the token and one for the state.
const JOIN_HALVES: [&str; 2] = ["mtp.fc_embedding.weight", "mtp.fc_hidden.weight"];

pub(super) struct MtpNames {
    pub(super) join: Vec<String>,
    /// Over the token's embedding, the state and the output.
    pub(super) norms: [String; 3],
    /// What the gains of those three lack.
    pub(super) norm_offset: f32,
    pub(super) layer: LayerNames,
    /// The connection that makes one stream of several, for the output.
    pub(super) connection: (LayerNames, Name),
    /// An embedding and an output head, which it need not have.
    pub(super) tables: [String; 2],
    layer_prefix: String,
}

/// Whether a checkpoint has an MTP head.
pub(crate) fn is_in(checkpoint: &Checkpoint) -> bool {
    [JOIN, JOIN_HALVES[0]].iter().any(|name| checkpoint.has_tensor(name))
        || checkpoint.tensors().any(|tensor| tensor.name().ends_with(".nextn.eh_proj.weight"))
}

impl MtpNames {
    /// For a target of `layers` layers, whose safetensors may hold gains less 1.
    pub(super) fn new(
        checkpoint: &Checkpoint,
        layers: usize,
        is_less_one: bool,
        has_streams: bool,
    ) -> MtpNames {
        let names = Names::of(checkpoint);
        // Ollama's older files name only the layer as a GGUF does, and add 1 only to its norms.
        let join: &[&str] = if has_streams { &JOIN_HALVES } else { &[JOIN] };
        if !names.is_gguf() || checkpoint.has_tensor(JOIN) {
            let last_norm = if has_streams { "hyper_connection_mixer.hc_norm" } else { "norm" };
            let (layer_prefix, name) =
                ("mtp.layers.0.".to_owned(), |stem| format!("mtp.{stem}.weight"));
            return MtpNames {
                join: join.iter().map(|&name| name.to_owned()).collect(),
                connection: (names.layer_at("mtp."), Streams::FINAL),
                norms: ["pre_fc_norm_embedding", "pre_fc_norm_hidden", last_norm].map(name),
                norm_offset: f32::from(is_less_one),
                layer: names.layer_at(&layer_prefix),
                tables: ["embed_tokens", "shared_head.head"].map(name),
                layer_prefix,
            };
        }
        let layer_prefix = format!("blk.{layers}.");
        let name = |stem| format!("{layer_prefix}nextn.{stem}.weight");
        let last_norm = match has_streams {
            true => Some(name("hc_head_norm")),
            false => Some(name("shared_head_norm")).filter(|name| checkpoint.has_tensor(name)),
        };
        MtpNames {
            join: vec![name("eh_proj")],
            connection: (names.layer_at(&layer_prefix), Name("", "nextn.hc_head")),
            norms: [name("enorm"), name("hnorm"), last_norm.unwrap_or(names.final_norm(""))],
            norm_offset: 0.0,
            layer: names.layer_at(&layer_prefix),
            tables: ["embed_tokens", "shared_head_head"].map(name),
            layer_prefix,
        }
    }

    /// Whether a tensor is part of the head. Of a head with several layers, only the first is used.
    pub(super) fn includes(&self, tensor: &str) -> bool {
        tensor.starts_with(&self.layer_prefix)
            || (tensor.starts_with("mtp.") && !tensor.starts_with("mtp.layers."))
    }
}
