"""The weights that training starts from."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from .errors import Refusal
from .files import open_tensors
from .gguf_file import gguf_name
from .model import Drafter
from .shape import Shape
from .shards import Document
from .target import Target


@dataclass(frozen=True)
class Parent:
    """The drafter of `--from`."""

    shape: Shape
    tensors: dict[str, Tensor]

    @staticmethod
    def load(path: Path, name: str, target: Target) -> "Parent":
        file, settings = open_tensors(path, "drafter")
        stored = set(file.keys())
        if not any("selector" in tensor for tensor in stored):
            raise Refusal(f"--from needs a DFlash2 drafter, and {name} has no selector")
        shape, tensors = Shape.read(settings, target), {}
        with torch.device("meta"):
            needed = dict(Drafter(shape).named_parameters())
        for own, parameter in needed.items():
            found = stored & {own, f"{own}.weight", gguf_name(own)}
            if not found or (tensor := file.get_tensor(found.pop())).shape != parameter.shape:
                raise Refusal(f"{name} has no tensor {own} of shape {list(parameter.shape)}")
            tensors[own] = tensor
        return Parent(shape, tensors)


def feature_scale(documents: list[Document]) -> Tensor:
    # The first position holds outliers, hundreds of times the usual size.
    squares = torch.stack([own.features[1:].float().square().mean(0) for own in documents]).mean(0)
    return squares.clamp_min(1e-4 * squares.median() + 1e-20).rsqrt()


@torch.no_grad()
def initialise(model: Drafter, embedding: Tensor) -> None:
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.fill_(1.0)
        elif "_conv." in name:
            parameter.zero_()
        else:
            parameter.normal_(0.0, 0.02)
        if name.endswith("base_kernel"):
            parameter[:, 0] = 1.0

    # Codebooks start as the embedding's principal components, so that like tokens share what is
    # learned: most tokens occur a few times at most.
    centred = embedding.float() - embedding.float().mean(0)
    rank = min(model.shape.rank, model.shape.hidden)
    components = centred @ torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -rank:]
    components *= 0.5 / components.std(0).clamp_min(1e-12)
    model.candidate_selector.predecessor_codebook[:, :rank] = components
    model.candidate_selector.successor_codebook[:, :rank] = components


@torch.no_grad()
def inherit(model: Drafter, parent: Parent) -> None:
    """Copies what fits. Whatever is added starts silent, so the drafts stay the same."""
    hidden = model.shape.hidden
    for name, parameter in model.named_parameters():
        old = parent.tensors.get(name)
        if old is None:
            if name.endswith(("o_proj.weight", "down_proj.weight")):
                parameter.zero_()
        elif name == "fc.weight":
            if not set(model.shape.taps) & set(parent.shape.taps):
                continue
            parts = dict(zip(parent.shape.taps, old.split(hidden, 1), strict=True))
            silent = torch.zeros(hidden, hidden)
            parameter.copy_(torch.cat([parts.get(tap, silent) for tap in model.shape.taps], 1))
            parameter.div_(model.feature_scale)
        else:
            if name.endswith(("hidden_projection.weight", "down_proj.weight")):
                parameter.zero_()
            shared = tuple(
                slice(min(pair)) for pair in zip(old.shape, parameter.shape, strict=True)
            )
            parameter[shared] = old[shared].to(parameter.device)
