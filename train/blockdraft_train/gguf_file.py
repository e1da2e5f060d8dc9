"""Writes a drafter as llama.cpp's converter would."""

import re
from pathlib import Path
from typing import Any

import gguf
from torch import Tensor

from .shape import DRAFTER_KEYS, TRANSFORMER_KEYS, Shape
from .target import Target

RENAMES = [
    (r"^layers\.", "blk."),
    (r"^hidden_norm", "enc.output_norm"),
    (r"^norm", "output_norm"),
    (r"input_layernorm", "attn_norm"),
    (r"post_attention_layernorm", "ffn_norm"),
    (r"self_attn\.o_proj", "attn_output"),
    (r"self_attn\.(.)_proj", r"attn_\1"),
    (r"self_attn\.", "attn_"),
    (r"mlp\.(\w+)_proj", r"ffn_\1"),
    (r"attention_conv\.", "attn_conv_"),
    (r"mlp_conv\.", "ffn_conv_"),
    (r"base_kernel", "base"),
    (r"kernel_projection", "proj"),
    (r"candidate_selector\.(\w+)_codebook", r"selector_\1.weight"),
    (r"candidate_selector\.hidden_projection", "selector_hidden"),
]
FLOAT_FIELDS = {"epsilon", "theta", "embedding_scale", "logit_scale", "logit_cap"}


def gguf_name(name: str) -> str:
    for pattern, replacement in RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def write_gguf(
    path: Path,
    name: str,
    tensors: dict[str, Tensor],
    shape: Shape,
    target: Target,
    vocabulary: dict[str, Any],
) -> None:
    writer = gguf.GGUFWriter(path, "dflash")
    writer.add_name(name)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(writer, shape, target)
    _add_vocabulary(writer, vocabulary, target)
    writer.add_mask_token_id(shape.mask_token)
    q8_0 = gguf.GGMLQuantizationType.Q8_0
    for own_name, tensor in tensors.items():
        values = tensor.float().cpu().numpy()
        if values.ndim == 2 and values.shape[1] % gguf.GGML_QUANT_SIZES[q8_0][0] == 0:
            writer.add_tensor(gguf_name(own_name), gguf.quantize(values, q8_0), raw_dtype=q8_0)
        else:
            writer.add_tensor(gguf_name(own_name), values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_shape(writer: gguf.GGUFWriter, shape: Shape, target: Target) -> None:
    for field, (_, key) in (TRANSFORMER_KEYS | DRAFTER_KEYS).items():
        value = getattr(shape, field)
        if field not in FLOAT_FIELDS:
            writer.add_uint32(f"dflash.{key}", value)
        elif value not in (None, 1.0):
            writer.add_float32(f"dflash.{key}", value)
    writer.add_context_length(target.context)
    writer.add_value_length(shape.head_dim)
    writer.add_causal_attention(False)
    writer.add_sliding_window_pattern([True] * shape.layers)
    writer.add_array("dflash.target_layers", [tap + 1 for tap in shape.taps])
    # llama.cpp gives this family four positions a token, of which the drafter turns by the first.
    if target.architecture.startswith(("qwen35", "qwen3_5", "qwen4")):
        writer.add_rope_dimension_sections([shape.head_dim // 2, 0, 0, 0])


def _add_vocabulary(writer: gguf.GGUFWriter, vocabulary: dict[str, Any], target: Target) -> None:
    """A drafter never tokenizes, but llama.cpp loads no file without a tokenizer, and the engine
    tells targets apart by the tokens."""
    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in vocabulary.items()}
    if "tokens" not in keys:
        keys = _from_tokenizer_json(vocabulary)
    tokens, size = keys["tokens"][: target.vocab], target.vocab
    writer.add_tokenizer_model(keys["model"])
    writer.add_tokenizer_pre(keys.get("pre", "default"))
    writer.add_token_list(tokens + [f"[PAD{id}]" for id in range(len(tokens), size)])
    if types := keys.get("token_type"):
        writer.add_token_types((types + [gguf.TokenType.UNUSED] * size)[:size])
    if target.end_tokens:
        writer.add_eos_token_id(target.end_tokens[-1])
    if merges := keys.get("merges"):
        writer.add_token_merges(merges)


def _from_tokenizer_json(tokenizer: dict[str, Any]) -> dict[str, Any]:
    listed = tokenizer["model"]["vocab"]
    if isinstance(listed, list):
        listed = {text: id for id, (text, _) in enumerate(listed)}
    texts = {id: text for text, id in listed.items()}
    types = dict.fromkeys(texts, gguf.TokenType.NORMAL)
    for token in tokenizer.get("added_tokens", []):
        kind = gguf.TokenType.CONTROL if token.get("special") else gguf.TokenType.USER_DEFINED
        texts[token["id"]], types[token["id"]] = token["content"], kind
    ids = range(max(texts) + 1)
    merges = tokenizer["model"].get("merges", [])
    return {
        "model": "gpt2" if merges and not tokenizer["model"].get("byte_fallback") else "llama",
        "tokens": [texts.get(id, f"[PAD{id}]") for id in ids],
        "token_type": [types.get(id, gguf.TokenType.UNUSED) for id in ids],
        "merges": [merge if isinstance(merge, str) else " ".join(merge) for merge in merges],
    }
