"""Divides a step into passes that fit the memory."""

from .batch import Sample
from .shape import Shape


def row_bytes(shape: Shape, positions: int, listed: int) -> int:
    """Roughly what a row of a block holds until its gradient is known."""
    layer = 100 * shape.hidden + 10 * shape.mlp + 10 * shape.heads * positions
    return shape.layers * layer + 20 * listed


def divide(samples: list[Sample], shape: Shape, listed: int, room: int) -> list[list[Sample]]:
    """Documents of like length go together, as far as `room` bytes allow."""
    passes: list[list[Sample]] = []
    widest = 0
    for document, anchors in sorted(samples, key=lambda own: len(own[0].tokens)):
        widest = max(widest, len(anchors))
        each = widest * shape.block * row_bytes(shape, len(document.tokens), listed)
        if not passes or (len(passes[-1]) + 1) * each > room:
            passes.append([])
            widest = len(anchors)
        passes[-1].append((document, anchors))
    return passes
