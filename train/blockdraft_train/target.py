"""The model that a drafter is trained for."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .files import open_tensors


@dataclass(frozen=True)
class Target:
    """As `blockdraft teach describe` prints it."""

    fingerprint: str
    bytes: int
    architecture: str
    layers: int
    hidden: int
    vocab: int
    context: int
    mlp: int
    heads: int
    kv_heads: int
    head_dim: int
    logit_scale: float
    logit_cap: float | None
    end_tokens: list[int]

    @property
    def is_small(self) -> bool:
        """Larger targets get the published drafters' shape, and these one that a CPU can train."""
        return self.hidden < 2048


@dataclass(frozen=True)
class Tables:
    """The parts of the target that a drafter borrows, which stay frozen."""

    embedding: Tensor
    head: Tensor
    vocabulary: dict[str, Any]
    """A tokenizer.json, or a GGUF's tokenizer keys."""

    @staticmethod
    def load(path: Path, device: torch.device, dtype: torch.dtype) -> "Tables":
        file, vocabulary = open_tensors(path, "target")
        tables = {name: file.get_tensor(name).to(device, dtype) for name in list(file.keys())}
        return Tables(tables["embedding"], tables.get("head", tables["embedding"]), vocabulary)
