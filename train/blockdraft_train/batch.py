"""Documents side by side, for one pass of the drafter."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .hardware import ALIGNMENT
from .shards import Document

Sample = tuple[Document, Tensor]
"""A document, and the positions that are its anchors."""


@dataclass(frozen=True)
class Batch:
    """The first dimension is the document. Short ones are filled up with what no block reads."""

    tokens: Tensor
    features: Tensor
    anchors: Tensor
    remaining: Tensor
    """The number of tokens after each anchor, and 0 for filling."""
    label_rows: Tensor
    """Where the label of the token after each anchor is, in the two that follow."""
    label_ids: Tensor
    label_logits: Tensor

    @staticmethod
    def of(samples: list[Sample], device: torch.device) -> "Batch":
        def joined(parts: list[Tensor]) -> Tensor:
            shape = (sum(map(len, parts)), *parts[0].shape[1:])
            whole = torch.empty(shape, dtype=parts[0].dtype, pin_memory=device.type == "cuda")
            return torch.cat(parts, out=whole).to(device, non_blocking=True)

        def stacked(parts: list[Tensor], multiple: int = 1) -> Tensor:
            lengths = torch.tensor([len(part) for part in parts])[:, None]
            places = torch.arange(-(-int(lengths.max()) // multiple) * multiple)
            rows = lengths.cumsum(0) - lengths + places.minimum(lengths - 1)
            return joined(parts)[joined([rows])]

        documents = [document for document, _ in samples]
        anchors = stacked([own for _, own in samples])
        counts, lengths, prompt_lens = joined(
            [torch.tensor([[len(own), len(d.tokens), d.prompt_len] for d, own in samples])]
        ).T[..., None]
        is_real = torch.arange(anchors.shape[1], device=device) < counts
        return Batch(
            tokens=stacked([own.tokens for own in documents]).long(),
            features=stacked([own.features for own in documents], ALIGNMENT),
            anchors=anchors,
            remaining=(lengths - 1 - anchors) * is_real,
            label_rows=(lengths - prompt_lens).cumsum(0) - lengths + anchors + 1,
            label_ids=joined([own.label_ids for own in documents]).long(),
            label_logits=joined([own.label_logits for own in documents]),
        )
