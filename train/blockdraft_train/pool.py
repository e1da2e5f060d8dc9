"""Chooses the documents and anchors of each step."""

import math
from pathlib import Path

import torch

from .batch import Sample
from .errors import Refusal
from .shards import Document, read_shards

MOST_ANCHORS = 256
"""Of one document at once, which bounds the memory."""
HEAD_START = 2
"""New documents are used at most so often before the old ones join in again."""
QUEUE_SHARE = 1 / 8
"""Of the documents, lined up at once, since sorting all of them can take longer than a step."""


class Pool:
    def __init__(self, shards: list[Path], earlier_visits: dict[str, list[int]]) -> None:
        documents = {path.name: read_shards([path]) for path in shards}
        self.visits = {
            name: [min(count, HEAD_START) for count in earlier_visits.get(name, [0] * len(own))]
            for name, own in documents.items()
        }
        self._entries = [
            (document, self.visits[name], index)
            for name, own in documents.items()
            for index, document in enumerate(own)
        ]
        if not self._entries:
            raise Refusal("the model ended every answer at once, so there is nothing to learn")
        self._queue: list[int] = []

    def documents(self) -> list[Document]:
        return [document for document, _, _ in self._entries]

    def _next(self) -> Document:
        """The least used are the likeliest."""
        if not self._queue:
            counts = torch.tensor([own[index] for _, own, index in self._entries])
            order = (counts + torch.rand(len(counts)) * 1.5).argsort()
            self._queue = order[: math.ceil(len(order) * QUEUE_SHARE)].tolist()
        document, visits, index = self._entries[self._queue.pop()]
        visits[index] += 1
        return document

    def draw(self, wanted: int) -> list[Sample]:
        """Up to so many anchors, at half of the positions of each document that has any."""
        samples: list[Sample] = []
        while wanted and len(samples) < len(self._entries):
            document = self._next()
            count = min(math.ceil(document.anchor_count / 2), MOST_ANCHORS, wanted)
            anchors = document.prompt_len + torch.randperm(document.anchor_count)[:count]
            samples.append((document, anchors))
            wanted -= count
        return samples
