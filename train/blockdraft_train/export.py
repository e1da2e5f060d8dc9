"""Writes the drafter: a checkpoint in z-lab's layout, and a GGUF."""

import json
from pathlib import Path

from safetensors.torch import save_file

from .files import replacing, write_text
from .gguf_file import write_gguf
from .model import Drafter
from .plan import Plan
from .target import Tables

GGUF = "drafter-q8_0.gguf"


def short_name(model: str) -> str:
    """For files that may be published: a hub id, or the end of a path."""
    return Path(model).name if Path(model).is_absolute() or Path(model).exists() else model


def export(out: Path, model: Drafter, plan: Plan, tables: Tables) -> None:
    tensors = model.checkpoint_tensors()
    write_text(out / "config.json", json.dumps(plan.shape.config(plan.target), indent=2) + "\n")
    with replacing(out / "model.safetensors") as path:
        rounded = {name: tensor.bfloat16().cpu() for name, tensor in tensors.items()}
        save_file(rounded, path, {"format": "pt"})
        # The library leaves it readable by its owner alone.
        path.chmod((out / "config.json").stat().st_mode)
    with replacing(out / GGUF) as path:
        name = f"DFlash2 for {short_name(plan.model)}"
        write_gguf(path, name, tensors, plan.shape, plan.target, tables.vocabulary)
