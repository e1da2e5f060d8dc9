"""The drafter in training, with all that a resumed run needs of it."""

import math
import pickle
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

from .errors import Refusal
from .files import VERSION, check_version, replacing
from .hardware import arithmetic
from .loss import Objective, Shortlists
from .model import Drafter
from .optimizer import Optimizers
from .plan import Plan
from .shards import Document, read_shards
from .target import Tables

WARM_UP_STEPS = 20
DECAY_SHARE = 2 / 3
"""The learning rate falls to 0 over this last part of the time."""
MOST_ANCHORS = 256
"""Of one document at once, which bounds the memory."""
SHORTLIST = {"cpu": 2048, "cuda": 32768}


@dataclass
class Progress:
    seconds: float = 0.0
    steps: int = 0
    anchors: int = 0
    taus: list[tuple[int, dict[str, float]]] = field(default_factory=list)
    """Held-out τ by kind of prompt, after so many steps."""
    visits: dict[str, list[int]] = field(default_factory=dict)
    """How often each document of each shard has been used."""


class Trainer:
    def __init__(self, plan: Plan, tables: Tables) -> None:
        self.recipe, self.tables, self.device = plan.recipe, tables, tables.head.device
        with self.device:
            self.model = Drafter(plan.shape)
        self.optimizers = Optimizers(self.model)
        self.progress = Progress()

    def save(self, path: Path) -> None:
        state = {
            "version": VERSION,
            "model": self.model.state_dict(),
            "optimizers": [part.state_dict() for part in self.optimizers.parts],
            "progress": asdict(self.progress),
        }
        with replacing(path) as partial:
            torch.save(state, partial)

    def restore(self, path: Path) -> None:
        try:
            state = torch.load(path, "cpu", weights_only=True)
        except (RuntimeError, OSError, EOFError, pickle.UnpicklingError) as error:
            advice = f"start a new run --from {path.parent.parent}"
            raise Refusal(f"{path} is damaged; {advice}") from error
        check_version(path, state.get("version"))
        self.model.load_state_dict(state["model"])
        for part, own in zip(self.optimizers.parts, state["optimizers"], strict=True):
            part.load_state_dict(own)
        self.progress = Progress(**state["progress"])

    def move_to(self, device: torch.device) -> None:
        """Leaves a card to the engine, or takes it back."""
        self.model.to(device)
        for part in self.optimizers.parts:
            # Loading puts the state where its parameters are.
            part.load_state_dict(part.state_dict())
        for table in (self.tables.embedding, self.tables.head):
            table.data = table.data.to(device)
        torch.cuda.empty_cache()

    def use(self, shards: list[Path]) -> None:
        """Trains on these from now on."""
        documents = {path.name: read_shards([path]) for path in shards}
        known = self.progress.visits
        self.progress.visits = {
            name: known.get(name, [0] * len(own)) for name, own in documents.items()
        }
        self._pool = [
            (document, self.progress.visits[name], index)
            for name, own in documents.items()
            for index, document in enumerate(own)
        ]
        if not self._pool:
            raise Refusal("the model ended every answer at once, so there is nothing to learn")
        answers = torch.cat([own.tokens[own.prompt_len :] for own, _, _ in self._pool])
        counts = answers.bincount(minlength=self.model.shape.vocab).to(self.device)
        shortlists = Shortlists(counts, SHORTLIST[self.device.type])
        recipe = self.recipe
        self._objective = Objective(
            self.tables, shortlists, recipe.label_temperature, recipe.weighting
        )

    def _draw(self) -> list[tuple[Document, torch.Tensor]]:
        """Documents, the least used most likely, each with half of its positions as anchors."""
        visits = torch.tensor([own[index] for _, own, index in self._pool])
        order = (visits + torch.rand(len(visits)) * 1.5).argsort().tolist()
        batch, wanted = [], self.recipe.anchors
        for document, own_visits, index in (self._pool[number] for number in order):
            count = min(math.ceil(document.anchor_count / 2), MOST_ANCHORS, wanted)
            anchors = document.prompt_len + torch.randperm(document.anchor_count)[:count]
            batch.append((document, anchors))
            own_visits[index] += 1
            if (wanted := wanted - count) == 0:
                break
        return batch

    def step(self, share_done: float) -> float:
        """One update, when that share of the time is spent. Returns the loss."""
        progress = self.progress
        torch.manual_seed(self.recipe.seed * 1_000_003 + progress.steps)
        batch, loss = self._draw(), 0.0
        anchor_count = sum(len(anchors) for _, anchors in batch)
        whole = self.model.shape.block
        for document, anchors in batch:
            is_short = torch.rand(()) < self.recipe.short_share
            block = max(2, whole // 2) if is_short else whole
            with arithmetic(self.device):
                own = self._objective(
                    self.model, document.to(self.device), anchors.to(self.device), block
                )
            total = own.unary + own.selector + self.recipe.copy_weight * own.copying
            total = total / (anchor_count * (whole - 1))
            total.backward()
            loss += total.item()
        if not math.isfinite(loss):
            raise Refusal("the loss is not finite; start a new run with a lower --learning-rate")
        progress.steps += 1
        progress.anchors += anchor_count
        factor = min(1.0, progress.steps / WARM_UP_STEPS, max(0.01, (1 - share_done) / DECAY_SHARE))
        self.optimizers.step(self.recipe.learning_rate * factor)
        return loss
