"""The drafter in training, with all that a resumed run needs of it."""

import math
import pickle
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

from .batch import Batch
from .errors import Refusal
from .files import VERSION, check_version, replacing
from .hardware import arithmetic, room_for_a_pass
from .loss import Objective, Shortlists
from .model import Drafter
from .optimizer import Optimizers
from .passes import divide
from .plan import Plan
from .pool import Pool
from .target import Tables

WARM_UP_STEPS = 20
DECAY_SHARE = 2 / 3
"""The learning rate falls to 0 over this last part of the time."""
CPU_SHORTLIST = 2048
SHORTLIST_PER_CHANNEL = 8
"""On a card. The logits then cost less than a layer."""


@dataclass
class Progress:
    seconds: float = 0.0
    steps: int = 0
    anchors: int = 0
    taus: list[tuple[int, dict[str, float]]] = field(default_factory=list)
    """Held-out τ by kind of prompt, after so many steps."""
    visits: dict[str, list[int]] = field(default_factory=dict)
    """How often each document of each shard has been used of late."""


class Trainer:
    def __init__(self, plan: Plan, tables: Tables) -> None:
        self.recipe, self.tables, self.device = plan.recipe, tables, tables.head.device
        with self.device:
            self.model = Drafter(plan.shape)
        self.optimizers = Optimizers(self.model)
        self.progress = Progress()
        self._loader = ThreadPoolExecutor(1)
        self._coming: tuple[int, Future[list[Batch]]] | None = None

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
        if self._coming:
            # Waits for the passes that load ahead, and drops them: they are on the card too.
            self._coming[1].result()
            self._coming = None
        self.model.to(device)
        for part in self.optimizers.parts:
            # Loading puts the state where its parameters are.
            part.load_state_dict(part.state_dict())
        for table in (self.tables.embedding, self.tables.head):
            table.data = table.data.to(device)
        torch.cuda.empty_cache()

    def use(self, shards: list[Path]) -> None:
        """Trains on these from now on."""
        self._pool = Pool(shards, self.progress.visits)
        self.progress.visits, shape = self._pool.visits, self.model.shape
        answers = torch.cat([own.tokens[own.prompt_len :] for own in self._pool.documents()])
        counts = answers.bincount(minlength=shape.vocab).to(self.device)
        is_cpu = self.device.type == "cpu"
        self._listed = CPU_SHORTLIST if is_cpu else SHORTLIST_PER_CHANNEL * shape.hidden
        recipe, shortlists = self.recipe, Shortlists(counts, self._listed)
        self._objective = Objective(
            self.tables, shortlists, recipe.label_temperature, recipe.weighting
        )
        self._room = room_for_a_pass(self.device)
        torch.manual_seed(recipe.seed * 1_000_003 + self.progress.steps)
        self._coming = None

    def _load(self) -> tuple[int, Future[list[Batch]]]:
        """Draws a step's anchors. Returns their number, and their passes, which are on the way."""
        samples = self._pool.draw(self.recipe.anchors)
        # The documents' own tokens about double the shortlist.
        passes = divide(samples, self.model.shape, 2 * self._listed, self._room)
        batches = self._loader.submit(lambda: [Batch.of(own, self.device) for own in passes])
        return sum(len(anchors) for _, anchors in samples), batches

    def step(self, share_done: float) -> float:
        """One update, when that share of the time is spent. Returns the loss."""
        anchor_count, batches = self._coming or self._load()
        self._coming = self._load()
        progress, whole, loss = self.progress, self.model.shape.block, 0.0
        for batch in batches.result():
            is_short = torch.rand(()) < self.recipe.short_share
            with arithmetic(self.device):
                own = self._objective(self.model, batch, max(2, whole // 2) if is_short else whole)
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
