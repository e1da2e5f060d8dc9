"""How much disk a run takes."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import torch

from .errors import Refusal
from .model import Drafter
from .plan import Plan

LABELS = 16
"""The target's likeliest tokens that are kept at each position."""
USUAL_TOKENS = 2_000_000
USUAL_BYTES = 32 << 30
"""Without --disk, the shards hold up to so many tokens or bytes, or half of the free space."""
LARGEST_SHARD = 1 << 30
PROMPT_TOKENS = 256
"""The room for a held-out prompt, on average."""


def size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def parameter_count(plan: Plan) -> int:
    with torch.device("meta"):
        return sum(own.numel() for own in Drafter(plan.shape).parameters())


@dataclass(frozen=True)
class Disk:
    """Bytes, at most."""

    fixed: int
    """The target's tables, and the state and the drafter twice, for while they are replaced."""
    shards: int
    """Held-out ones included."""
    token: int

    @staticmethod
    def of(plan: Plan, out: Path) -> "Disk":
        """Refuses a limit or a disk that is too small."""
        shape = plan.shape
        # Per parameter: up to 12 bytes of state, 2 of checkpoint and 4 of GGUF, and 4 for --from.
        fixed = (2 * (12 + 2 + 4) + 4) * parameter_count(plan) + 4 * shape.vocab * shape.hidden
        # The vocabulary, thrice; the user's prompts, twice; and the small files.
        fixed += 3 * 128 * shape.vocab + 2 * 8 * len(str(plan.workloads).encode()) + (1 << 20)
        token = 2 * len(shape.taps) * shape.hidden + 8 * LABELS + 16
        least = 16 * (PROMPT_TOKENS + plan.recipe.answer_tokens) * token
        held = sum(path.stat().st_size for path in out.rglob("*") if path.is_file())
        free = shutil.disk_usage(out).free + held
        if plan.disk is None:
            shards = max(least, min(USUAL_TOKENS * token, USUAL_BYTES, (free - fixed) // 2))
        elif (shards := plan.disk - fixed) < least:
            raise Refusal(f"--disk is {size(plan.disk)}, but the run needs {size(fixed + least)}")
        if fixed + shards > free:
            raise Refusal(
                f"the run would take {size(fixed + shards)}, but {out} has room for {size(free)}; "
                f"it needs {size(fixed + least)} at least, which --disk can set"
            )
        return Disk(fixed, shards, token)

    @property
    def shard(self) -> int:
        return min(LARGEST_SHARD, self.shards // 4)

    def __str__(self) -> str:
        return (
            f"disk: {size(self.fixed + self.shards)} at most, of which {size(self.shards)} for the "
            f"hidden states of the latest {self.shards // self.token:,} tokens"
        )
