"""Reads the shards that the engine writes."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from .files import open_tensors


@dataclass(frozen=True)
class Document:
    """A prompt and the target's answer."""

    kind: str
    tokens: Tensor
    prompt_len: int
    features: Tensor
    """The tapped hidden states of each token but the last."""
    label_ids: Tensor
    """For each token of the answer, the likeliest at its place, best first."""
    label_logits: Tensor

    @property
    def anchor_count(self) -> int:
        """Any token of the answer but the last can be an anchor."""
        return len(self.tokens) - self.prompt_len - 1

    def to(self, device: torch.device) -> "Document":
        return replace(
            self,
            tokens=self.tokens.to(device).long(),
            features=self.features.to(device),
            label_ids=self.label_ids.to(device).long(),
            label_logits=self.label_logits.to(device),
        )


def read_shard(path: Path) -> list[Document]:
    """The documents are views of the mapped file."""
    file, notes = open_tensors(path, "shard")
    prompt_lens, lens = file.get_tensor("lengths").unbind(1)

    def split(name: str, sizes: Tensor) -> list[Tensor]:
        return list(file.get_tensor(name).split(sizes.tolist()))

    fields = zip(
        notes["kinds"],
        split("tokens", lens),
        prompt_lens.tolist(),
        split("features", lens - 1),
        split("label_ids", lens - prompt_lens),
        split("label_logits", lens - prompt_lens),
        strict=True,
    )
    return [Document(*own) for own in fields]


def read_shards(paths: list[Path]) -> list[Document]:
    """Those documents that have something to draft."""
    return [own for path in paths for own in read_shard(path) if own.anchor_count > 0]
