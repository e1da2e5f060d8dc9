"""A drafter's sizes, and their keys in each layout."""

import math
from dataclasses import dataclass, replace
from typing import Any

from .target import Target

# Field: its key in a config.json, and after `dflash.` in a GGUF.
TRANSFORMER_KEYS = {
    "layers": ("num_hidden_layers", "block_count"),
    "hidden": ("hidden_size", "embedding_length"),
    "mlp": ("intermediate_size", "feed_forward_length"),
    "heads": ("num_attention_heads", "attention.head_count"),
    "kv_heads": ("num_key_value_heads", "attention.head_count_kv"),
    "head_dim": ("head_dim", "attention.key_length"),
    "epsilon": ("rms_norm_eps", "attention.layer_norm_rms_epsilon"),
    "window": ("sliding_window", "attention.sliding_window"),
    "theta": ("rope_theta", "rope.freq_base"),
}
DRAFTER_KEYS = {
    "block": ("block_size", "block_size"),
    "kernel": ("conv_kernel_size", "conv_kernel_size"),
    "group": ("conv_group_size", "conv_group_size"),
    "rank": ("selector_rank", "selector_rank"),
    "top_k": ("selector_top_k", "selector_top_k"),
    "embedding_scale": ("input_embedding_scale", "embedding_scale"),
    "logit_scale": ("output_multiplier", "logit_scale"),
    "logit_cap": ("final_logit_softcapping", "final_logit_softcapping"),
}


@dataclass(frozen=True)
class Shape:
    """Every layer has a sliding window, and is not causal, as in the published DFlash2 drafters."""

    layers: int
    hidden: int
    vocab: int
    mlp: int
    heads: int
    kv_heads: int
    head_dim: int
    taps: list[int]
    """The target's layers, from 0, after which it reads the hidden state."""
    window: int
    mask_token: int
    rank: int
    top_k: int
    group: int
    logit_scale: float
    logit_cap: float | None
    block: int = 8
    kernel: int = 2
    theta: float = 1e5
    epsilon: float = 1e-6
    embedding_scale: float = 1.0

    @staticmethod
    def usual(target: Target) -> "Shape":
        count, last = (4, target.layers - 2) if target.is_small else (5, target.layers - 3)
        # The first tap still shows which token it was, which copying needs.
        taps = {round(1 + index * (last - 1) / (count - 1)) for index in range(count)}
        return Shape(
            layers=2 if target.is_small else 5,
            hidden=target.hidden,
            vocab=target.vocab,
            mlp=target.mlp,
            heads=target.heads,
            kv_heads=target.kv_heads,
            head_dim=target.head_dim,
            taps=sorted({max(0, min(tap, target.layers - 2)) for tap in taps}),
            window=512 if target.is_small else 2048,
            # An end token is never an anchor.
            mask_token=next((id for id in target.end_tokens if id < target.vocab), 0),
            rank=32 if target.is_small else 256,
            # llama.cpp refuses more candidates than this.
            top_k=max(k for k in range(1, 17) if k * (k + 1) <= target.hidden),
            group=math.gcd(16, target.hidden),
            logit_scale=target.logit_scale,
            logit_cap=target.logit_cap,
        )

    @staticmethod
    def read(settings: dict[str, Any], target: Target) -> "Shape":
        """From a GGUF's keys, or a config.json of either layout, which the engine has accepted."""
        keys = dict(settings)
        for nested in ["transformer_layer_config", "dflash_config", "rope_parameters"]:
            keys |= keys.get(nested) or {}
        found: dict[str, Any] = {"logit_scale": 1.0, "logit_cap": None, "theta": 1e4}
        for field, (json_key, gguf_key) in (TRANSFORMER_KEYS | DRAFTER_KEYS).items():
            if value := keys.get(json_key) or keys.get(f"dflash.{gguf_key}"):
                found[field] = value
        found.setdefault("kv_heads", found["heads"])
        found.setdefault("head_dim", found["hidden"] // found["heads"])
        found["mask_token"] = keys.get("mask_token_id", keys.get("tokenizer.ggml.mask_token_id"))

        from_one = keys.get("dflash.target_layers") or keys.get("aux_hidden_state_layer_ids") or []
        taps = [tap - 1 for tap in from_one] or keys.get("target_layer_ids")
        if not taps and found["layers"] == 1:
            taps = [target.layers // 2]
        elif not taps:
            stride = (target.layers - 4) / (found["layers"] - 1)
            taps = [round(1 + index * stride) for index in range(found["layers"])]
        return replace(Shape.usual(target), taps=taps, **found)

    def config(self, target: Target) -> dict[str, Any]:
        """A config.json in z-lab's layout."""
        own = {keys[0]: getattr(self, field) for field, keys in DRAFTER_KEYS.items()}
        own |= {"mask_token_id": self.mask_token, "target_layer_ids": self.taps}
        top = {keys[0]: getattr(self, field) for field, keys in TRANSFORMER_KEYS.items()}
        return {
            "architectures": ["DFlash2DraftModel"],
            "model_type": "qwen3",
            "dflash_config": {key: value for key, value in own.items() if value is not None},
            "rope_parameters": {"rope_type": "default", "rope_theta": top.pop("rope_theta")},
            **top,
            "attention_bias": False,
            "dtype": "bfloat16",
            "hidden_act": "silu",
            "is_causal": False,
            "layer_types": ["sliding_attention"] * self.layers,
            "max_position_embeddings": target.context,
            "num_target_layers": target.layers,
            "tie_word_embeddings": False,
            "use_sliding_window": True,
            "vocab_size": self.vocab,
        }
