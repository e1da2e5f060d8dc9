"""τ on held-out answers, without running the target."""

from collections import Counter

import torch
from torch import Tensor

from .hardware import arithmetic
from .model import Drafter
from .shards import Document
from .target import Tables

ANCHORS_AT_ONCE = 128
DOCUMENTS_AT_ONCE = 64


@torch.no_grad()
def chain_passes(model: Drafter, tables: Tables, documents: list[Document]) -> list[int]:
    """The verify passes that each greedy answer would take, with chains of the whole block.

    The answers advance together a token at a time. Each token is drafted by just one row of one
    block, so only that row needs the output head.
    """

    def blocks(own: Document) -> Tensor:
        anchors = torch.arange(own.prompt_len, len(own.tokens) - 1, device=own.tokens.device)
        parts = anchors.split(ANCHORS_AT_ONCE)
        return torch.cat(
            [model(own.features, own.tokens, part, tables.embedding).hidden for part in parts]
        )

    hidden = [blocks(own) for own in documents]
    answers = [own.tokens[own.prompt_len :] for own in documents]
    anchors, passes = [0] * len(documents), [0] * len(documents)
    for place in range(1, max(map(len, answers))):
        live = [index for index, answer in enumerate(answers) if place < len(answer)]
        # The token after a whole block is the target's own, whatever is drafted for it.
        depths = [place - anchors[index] for index in live]
        rows = torch.stack(
            [
                hidden[index][anchors[index], min(depth, model.shape.block - 1)]
                for index, depth in zip(live, depths, strict=True)
            ]
        )
        before, truth = torch.stack([answers[index][place - 1 : place + 1] for index in live]).T
        logits, candidates = model.logits(rows, tables.head).topk(model.shape.top_k)
        scores = logits + model.candidate_selector(rows, before, candidates)
        hits = candidates.gather(1, scores.argmax(1, keepdim=True))[:, 0] == truth
        for index, depth, is_hit in zip(live, depths, hits.tolist(), strict=True):
            passes[index] += depth == 1
            if not is_hit or depth == model.shape.block:
                anchors[index] = place
    return passes


def tau_by_kind(documents: list[Document], passes: list[int]) -> dict[str, float]:
    tokens, steps = Counter[str](), Counter[str]()
    for document, count in zip(documents, passes, strict=True):
        tokens[document.kind] += document.anchor_count
        steps[document.kind] += count
    return {kind: tokens[kind] / max(1, steps[kind]) for kind in sorted(tokens)}


def held_out_tau(model: Drafter, tables: Tables, documents: list[Document]) -> dict[str, float]:
    device, passes = tables.head.device, []
    for first in range(0, len(documents), DOCUMENTS_AT_ONCE):
        part = [own.to(device) for own in documents[first : first + DOCUMENTS_AT_ONCE]]
        with arithmetic(device):
            passes += chain_passes(model, tables, part)
    return tau_by_kind(documents, passes)
