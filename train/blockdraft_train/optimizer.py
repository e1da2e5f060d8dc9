"""Muon for the matrices, and AdamW for the rest."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .hardware import fast_dtype
from .model import Drafter

CODEBOOK_RATE = 5.0
"""A codebook's row is seldom used, so it moves this much further when it is."""


def orthogonalise(matrix: Tensor) -> Tensor:
    """Brings the singular values near 1, by Muon's five Newton-Schulz steps."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    x = matrix / matrix.norm().clamp_min(1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.Optimizer):
    """PyTorch's own always computes in bf16, which is slow on a CPU that lacks it."""

    def __init__(self, matrices: Iterable[Tensor]) -> None:
        super().__init__(matrices, {"lr": 0.0, "weight_decay": 0.1, "momentum": 0.95})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for matrix in group["params"]:
                if matrix not in self.state:
                    self.state[matrix]["velocity"] = torch.zeros_like(matrix)
                velocity = self.state[matrix]["velocity"].lerp_(matrix.grad, 1 - group["momentum"])
                ahead = matrix.grad.lerp(velocity, group["momentum"])
                update = orthogonalise(ahead.to(fast_dtype(matrix.device)))
                matrix.mul_(1 - group["lr"] * group["weight_decay"])
                # This makes an update as large as AdamW's.
                matrix.sub_(update, alpha=group["lr"] * 0.2 * max(matrix.shape) ** 0.5)


class Optimizers:
    def __init__(self, model: Drafter) -> None:
        self.parameters = list(model.parameters())
        codebooks = [own for name, own in model.named_parameters() if name.endswith("codebook")]
        matrices = [own.weight for own in model.modules() if isinstance(own, torch.nn.Linear)]
        rest = [own for own in self.parameters if own.ndim != 2]
        groups: list[dict[str, Any]] = [
            {"params": codebooks, "factor": CODEBOOK_RATE},
            {"params": rest},
        ]
        self.parts = [Muon(matrices), torch.optim.AdamW(groups, weight_decay=0.01, fused=True)]

    def step(self, rate: float) -> None:
        torch.nn.utils.clip_grad_norm_(self.parameters, 1.0)
        for part in self.parts:
            for group in part.param_groups:
                group["lr"] = rate * group.get("factor", 1.0)
            part.step()
            part.zero_grad()
