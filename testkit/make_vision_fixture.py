"""Writes `fixtures/qwen35vision`: a random tower for three of the Qwens, and their outputs.

    python testkit/make_vision_fixture.py LLAMA_CPP_SOURCE

It needs torch, torchvision, pillow and transformers.
"""

import json
import runpy
import sys
from pathlib import Path

import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    PreTrainedModel,
    Qwen2VLImageProcessor,
    Qwen3_5VisionModel,
)

FIXTURES = Path(__file__).parent / "fixtures"
FOLDER = FIXTURES / "qwen35vision"
PATCH, MERGE = 4, 2
TOKEN_PIXELS = (PATCH * MERGE) ** 2
TOWER = {
    "deepstack_visual_indexes": [],
    "depth": 2,
    "hidden_size": 72,
    # Like the real one, it is no whole number of quantized blocks.
    "intermediate_size": 48,
    "num_heads": 1,
    "num_position_embeddings": 25,
    "patch_size": PATCH,
}
PROCESSOR = {
    "image_mean": [0.5, 0.5, 0.5],
    "image_processor_type": "Qwen2VLImageProcessorFast",
    "image_std": [0.5, 0.5, 0.5],
    "merge_size": MERGE,
    "patch_size": PATCH,
    "size": {"longest_edge": 24 * TOKEN_PIXELS, "shortest_edge": 8 * TOKEN_PIXELS},
    "temporal_patch_size": 2,
}
# Heights and widths that need no resizing, so that every resampler gives the same pixels.
IMAGES = {"wide": (24, 40), "tall": (32, 16)}
START, END, PAD = 507, 508, 509
# It does not start with 501, at which the model `qwen35` magnifies rounding to nearly 0.001.
PROMPT = [7, 17, START, *[PAD] * 15, END, 230, 41, START, *[PAD] * 8, END, 99, 312, 7, 502]
REPLY_LEN = 16
OTHER_KINDS = {"qwen35moe": "qwen3_5_moe", "qwen4exp": "qwen4_exp"}


def write_tower() -> None:
    config = json.loads((FIXTURES / "qwen35" / "config.json").read_text())
    config["vision_config"] |= TOWER
    for name, keys in [("config.json", config), ("preprocessor_config.json", PROCESSOR)]:
        (FOLDER / name).write_text(json.dumps(keys, indent=2, sort_keys=True) + "\n")
    weights = Qwen3_5VisionModel(AutoConfig.from_pretrained(FOLDER).vision_config).state_dict()
    # Large enough that a mistake in any part moves the logits far more than rounding does.
    for name, weight in weights.items():
        if weight.dim() == 1:
            weight.normal_(0.0 if name.endswith("bias") else 1.0, 0.2)
        else:
            weight.normal_(0.0, 1.0 if "pos_embed" in name else 1.5 * weight[0].numel() ** -0.5)
    stored = {f"model.visual.{name}": weight.bfloat16() for name, weight in weights.items()}
    save_file(stored, FOLDER / "model.safetensors")


def load_model(target: str, heads: int = TOWER["num_heads"]) -> PreTrainedModel:
    """The text model of the fixture `target`, with this tower."""
    config = AutoConfig.from_pretrained(FOLDER)
    config.vision_config.num_heads = heads
    if kind := OTHER_KINDS.get(target):
        keys = config.to_dict() | {"model_type": kind}
        keys["text_config"] = json.loads((FIXTURES / target / "config.json").read_text())
        keys["vision_config"]["model_type"] = f"{kind}_vision"
        config = AutoConfig.for_model(**keys)
    weights = {}
    for name, weight in load_file(FIXTURES / target / "model.safetensors").items():
        if not name.startswith(("mtp.", "model.visual.")):
            inner = name.replace("language_model.", "")
            weights[inner.replace("model.", "model.language_model.", 1)] = weight
    weights |= load_file(FOLDER / "model.safetensors")
    model, report = type(AutoModelForImageTextToText.from_config(config)).from_pretrained(
        None,
        config=config,
        state_dict=weights,
        dtype=torch.float32,
        attn_implementation="eager",
        output_loading_info=True,
    )
    assert not any(report.values()), report
    return model


def in_raster_order(pixel_values: torch.Tensor, grid: torch.Tensor) -> torch.Tensor:
    """The first frame of each patch. The processor lists them token by token."""
    _, rows, columns = grid.tolist()
    shape = (rows // MERGE, columns // MERGE, MERGE, MERGE, 3, 2, PATCH**2)
    return pixel_values.reshape(shape)[..., 0, :].transpose(1, 2).flatten().clone()


def write_golden() -> None:
    processor = Qwen2VLImageProcessor.from_pretrained(FOLDER)
    images = {}
    for name, size in IMAGES.items():
        images[name] = Image.fromarray(torch.randint(256, (*size, 3), dtype=torch.uint8).numpy())
        images[name].save(FOLDER / f"{name}.png")
    golden = {"input_ids": torch.tensor(PROMPT)}
    shrunk = Image.open(FIXTURES / "glimmer" / "image.png")
    for name, image in (images | {"shrunk": shrunk, "grown": shrunk.crop((0, 0, 13, 9))}).items():
        alone = processor(image, return_tensors="pt")
        golden[f"{name}.patches"] = in_raster_order(alone.pixel_values, alone.image_grid_thw[0])

    seen = processor(list(images.values()), return_tensors="pt")
    ids = golden["input_ids"][None]
    inputs = {"input_ids": ids, "mm_token_type_ids": (ids == PAD).int(), **seen}
    for target in ["qwen35", "qwen35moe"]:
        model = load_model(target)
        golden[f"{target}.logits"] = model(**inputs).logits[0]
        reply = model.generate(
            **inputs,
            max_new_tokens=REPLY_LEN,
            do_sample=False,
            eos_token_id=None,
            output_logits=True,
            return_dict_in_generate=True,
        )
        golden[f"{target}.greedy_ids"] = reply.sequences[0, len(PROMPT) :].clone()
        golden[f"{target}.greedy_logprobs"] = torch.cat(reply.logits).log_softmax(1).amax(1)
    golden["qwen4exp.logits"] = load_model("qwen4exp")(**inputs).logits[0]
    golden["embeds"] = model.model.visual(seen.pixel_values, seen.image_grid_thw).pooler_output

    # More patches than go through the engine's tower at once, and the same weights as three heads.
    levels = (torch.arange(136 * 152 * 3) * 7919 % 251).to(torch.uint8).reshape(136, 152, 3)
    large = processor(Image.fromarray(levels.numpy()), do_resize=False, return_tensors="pt")
    tower = load_model("qwen35", heads=3).model.visual
    embeds = tower(large.pixel_values, large.image_grid_thw).pooler_output
    golden["large.first_channels"] = embeds[:, 0].clone()
    save_file(golden, FOLDER / "golden.safetensors")


def write_mmproj(source: Path) -> None:
    sys.path.insert(0, str(source))
    out = FOLDER / "mmproj.gguf"
    sys.argv = ["convert", str(FOLDER), "--mmproj", "--outtype", "bf16", "--outfile", str(out)]
    runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    llama_cpp = Path(sys.argv[1])
    write_tower()
    write_golden()
    write_mmproj(llama_cpp)
