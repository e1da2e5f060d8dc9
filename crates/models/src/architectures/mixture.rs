//! The settings that mixtures of experts share.

use blockdraft_backend::{self as backend, Reference, Routing};

use super::Settings;
use crate::error::Result;
use crate::parts::LayerShape;
use crate::spec::{ExpertNames, Experts};

/// Far above any real model's, and low enough that the rows of a stack can be counted.
const MOST_EXPERTS: usize = 16_384;
const SIZE_STEP: usize = backend::Experts::<Reference>::SIZE_STEP;

impl Settings<'_> {
    /// [`experts`](Self::experts), and a shared one.
    pub(super) fn experts_with_shared(&self, shape: &LayerShape) -> Result<Experts> {
        let key =
            self.names.pick("shared_expert_intermediate_size", "expert_shared_feed_forward_length");
        Ok(Experts { shared_width: Some(self.keys.size(key, None)?), ..self.experts(shape)? })
    }

    /// Experts whose weights are a softmax over the chosen, with no shared one.
    pub(super) fn experts(&self, shape: &LayerShape) -> Result<Experts> {
        let Settings { keys, names, .. } = self;
        let long = if keys.has("num_local_experts") { "num_local_experts" } else { "num_experts" };
        let count_key = names.pick(long, "expert_count");
        let count = keys.size(count_key, None)?;
        if count > MOST_EXPERTS {
            return Err(keys.refuse(count_key, format!("at most {MOST_EXPERTS}")).into());
        }
        let chosen_key = names.pick("num_experts_per_tok", "expert_used_count");
        let chosen = keys.size(chosen_key, None)?;
        if chosen > count {
            return Err(keys.refuse(chosen_key, format!("at most the {count} experts")).into());
        }

        let own_key = names.pick("moe_intermediate_size", "expert_feed_forward_length");
        let dense_key = names.pick("intermediate_size", "feed_forward_length");
        let width_key = if keys.has(own_key) { own_key } else { dense_key };
        let width = keys.size(width_key, None)?;
        let hidden = (names.pick("hidden_size", "embedding_length"), shape.hidden);
        for (key, size) in [(width_key, width), hidden] {
            if !size.is_multiple_of(SIZE_STEP) {
                let needed = format!("a multiple of {SIZE_STEP}, in a model with experts");
                return Err(keys.refuse(key, needed).into());
            }
        }

        // In a GGUF: a softmax, over one group of experts.
        keys.expect("expert_gating_func", 1_usize)?;
        keys.expect("expert_weights_norm", true)?;
        if keys.get::<usize>("expert_group_count")?.is_some_and(|groups| groups > 1) {
            keys.expect("expert_group_count", 1_usize)?;
        }
        let routing = Routing::new(count, chosen, true);
        Ok(Experts {
            routing,
            width,
            shared_width: None,
            output_scale: 1.0,
            names: ExpertNames::USUAL,
        })
    }
}
