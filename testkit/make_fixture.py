"""Writes random weights beside a tiny `config.json`, and transformers' outputs for them.

    python testkit/make_fixture.py testkit/fixtures/NAME [LLAMA_CPP_SOURCE]

With llama.cpp's source, it writes `model.gguf` too, or `mtp.gguf` for a model with an MTP head.
It needs torch and transformers.
"""

import functools
import json
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers.masking_utils import create_compression_mask
from transformers.modeling_layers import MtpModel

TOKENIZER = Path(__file__).parent / "fixtures" / "llama"
PROMPT_LEN = 48
MTP_DEPTH = 7
# What a checkpoint calls each part of transformers' MTP layer.
MTP_NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "e_proj": "fc_embedding",
    "h_proj": "fc_hidden",
    "mtp_block": "layers.0",
    "hyper_connection_mixer": "hyper_connection_mixer",
}


def randomise(module: torch.nn.Module) -> None:
    # Large enough that a mistake in any part moves the logits far more than rounding does.
    for weight in module.parameters():
        if weight.dim() == 1:
            weight.normal_(1.0, 0.2)
        else:
            weight.normal_(0.0, 1.5 * weight.shape[-1] ** -0.5)


def write_weights(folder: Path) -> None:
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    randomise(model)
    model.to(torch.bfloat16).save_pretrained(folder)
    for name in ["tokenizer.json", "tokenizer_config.json"]:
        shutil.copyfile(TOKENIZER / name, folder / name)


def load(folder: Path) -> PreTrainedModel:
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    source = vars(sys.modules[type(model).__module__])
    if choose := source.get("select_topk_indices"):
        # Otherwise an indexer breaks ties in no particular way.
        source["select_topk_indices"] = functools.partial(choose, deterministic=True)
    return model


def target_outputs(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    ids = torch.randint(500, (PROMPT_LEN,))
    if getattr(model.config, "ple_layer_ids", None):
        # N-grams start again after each.
        ids[[9, 20, 21, 23]] = model.config.eos_token_id
    output = model(ids[None], output_hidden_states=True)
    states = [own.unflatten(-1, (-1, model.config.hidden_size)) for own in output.hidden_states]
    # Of several streams, a drafter reads the mean, and after the last layer what the head reads.
    states = [own.mean(-2) for own in states[:-1]] + [model.model(ids[None]).last_hidden_state]
    return {"input_ids": ids, "logits": output.logits[0], "hidden_states": torch.cat(states)}


def add_mtp(folder: Path, model: PreTrainedModel) -> dict[str, torch.Tensor]:
    """Adds a head with several streams to the weights, and returns two cycles of its drafts."""
    head = MtpModel(model, 1)
    layer = head.layers[0]
    randomise(layer)
    weights = load_file(folder / "model.safetensors")
    for name, weight in layer.to(torch.bfloat16).state_dict().items():
        part, rest = name.split(".", 1)
        weights[f"mtp.{MTP_NAMES[part]}.{rest}"] = weight.clone()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    residuals = []
    layer.float().mtp_block.register_forward_hook(lambda *call: residuals.append(call[-1][0, -1:]))

    def logits_after(tokens: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
        embedded = head.embed_tokens(tokens[None])
        positions = torch.arange(len(tokens))[None]
        mask = create_compression_mask(
            config=head.config, inputs_embeds=embedded, attention_mask=None, cache=None
        )
        angles = head.rotary_emb(embedded, positions)
        return head.shared_head(layer(embedded, states[None], angles, mask, positions, None))[0, -1]

    ids = torch.randint(500, (45,))
    features = torch.randn(44, model.config.hc_count * model.config.hidden_size)
    golden = {}
    for cycle, (start, end) in enumerate([(0, 40), (40, 44)]):
        tokens, states, best = ids[1 : end + 1], features[:end], []
        for _ in range(MTP_DEPTH):
            best.append(logits_after(tokens, states).topk(16))
            tokens = torch.cat([tokens, best[-1].indices[:1]])
            states = torch.cat([states, residuals[-1]])
        own = {
            "context_ids": ids[:end],
            "anchor": ids[end : end + 1],
            "features": features[start:end],
            "candidates": torch.stack([own.indices for own in best]),
            "edge_scores": torch.stack([own.values for own in best]),
            "draft": tokens[end:],
        }
        golden |= {f"cycle{cycle}.{key}": value.clone() for key, value in own.items()}
    return golden


def convert(folder: Path, source: Path, *flags: str) -> None:
    sys.path.insert(0, str(source))
    from conversion.base import TextModel

    # The converter knows tokenizers by a hash, and has never seen this one.
    TextModel.get_vocab_base_pre = lambda *_: "smollm"
    sys.argv = ["convert", str(folder), "--outtype", "bf16", *flags]
    runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")


def convert_mtp(folder: Path, source: Path) -> None:
    """The converter knows this head only under the name of its experimental twin."""
    with tempfile.TemporaryDirectory() as scratch:
        twin = shutil.copytree(folder, Path(scratch) / "twin")
        config = json.loads((twin / "config.json").read_text())
        config |= {"architectures": ["Qwen4ExpForCausalLM"], "mtp_num_hidden_layers": 1}
        (twin / "config.json").write_text(json.dumps(config))
        convert(twin, source, "--mtp", "--outfile", str(folder / "mtp.gguf"))


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    fixture, *llama_cpp = map(Path, sys.argv[1:])
    write_weights(fixture)
    target = load(fixture)
    has_mtp = getattr(target.config, "num_mtp_layers", None)
    outputs = target_outputs(target) | (add_mtp(fixture, target) if has_mtp else {})
    save_file(outputs, fixture / "golden.safetensors")
    if llama_cpp and has_mtp:
        convert_mtp(fixture, llama_cpp[0])
    elif llama_cpp:
        convert(fixture, llama_cpp[0], "--outfile", str(fixture / "model.gguf"))
