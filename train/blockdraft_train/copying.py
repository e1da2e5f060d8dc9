"""Shows the last layer where to look when an answer repeats earlier text.

A drafter learns that by itself too, but it takes more steps, and a short run has few.
"""

import torch
from torch import Tensor
from torch.nn import functional

from .model import Pass

LEAST_LEAD, MOST_LEAD = 1, 4
"""Tokens before the anchor that must match too, and that can tell two matches apart."""


def sources(tokens: Tensor, anchors: Tensor, positions: Tensor, is_seen: Tensor) -> Tensor:
    """Narrows `is_seen`, which is `[anchors, drafts, positions]`, to where each draft's token has
    come before, after the same tokens as now."""
    depths = 1 + torch.arange(is_seen.shape[-2], device=tokens.device)
    rows, margin = anchors[..., None] + depths, len(depths) + 1 + MOST_LEAD
    # Beyond either end, nothing matches.
    own, earlier = (functional.pad(tokens, (margin, margin), value=fill) for fill in (-1, -2))
    is_alive, lengths = is_seen.clone(), torch.zeros_like(is_seen, dtype=torch.int8)
    for back in range(margin):
        wanted = own.gather(-1, rows.flatten(-2) + margin - back).view_as(rows)
        is_alive &= wanted[..., None] == earlier[..., None, None, positions + margin - back]
        lengths += is_alive
    leads = (lengths - 1 - depths[:, None].to(torch.int8)).clamp_max(MOST_LEAD)
    return leads >= leads.amax(-1, keepdim=True).clamp_min(LEAST_LEAD)


def misdirection(drafted: Pass, tokens: Tensor, anchors: Tensor) -> Tensor:
    """For each draft, the cross-entropy of attending to a source, or 0 if it has none."""
    is_source = sources(tokens, anchors, drafted.positions, drafted.is_seen[..., 1:, :])
    found = (drafted.attention[..., 1:, :] * is_source.unsqueeze(-4)).sum(-1, dtype=torch.float32)
    return -(found + 1e-6).log().mean(-3) * is_source.any(-1)
