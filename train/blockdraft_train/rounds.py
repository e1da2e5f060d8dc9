"""Takes turns at making data and training, so that the data are fresh and the disk stays small."""

from contextlib import ExitStack
from pathlib import Path
from statistics import fmean

import torch

from .card import model_card
from .clock import Clock
from .data import Data
from .disk import Disk
from .engine import Engine
from .errors import Refusal
from .export import GGUF, export
from .files import write_text
from .hardware import fast_dtype
from .plan import Plan
from .replay import held_out_tau, tau_by_kind
from .report import duration, note, taus
from .shards import Document, read_shards
from .start import Parent, feature_scale, inherit, initialise
from .target import Tables
from .trainer import Trainer

STATE = "state.pt"
PARENT = "parent.safetensors"
TABLES = "target.safetensors"

LONGEST_ROUND = 900.0
FEWEST_ROUNDS = 4
SAVE_SECONDS = 60.0


class Rounds:
    def __init__(
        self,
        folder: Path,
        plan: Plan,
        engine: Engine,
        disk: Disk,
        device: torch.device,
        copies: int,
    ) -> None:
        """So many `copies` of the engine make data at once."""
        self.folder, self.out, self.plan, self.engine = folder, folder.parent, plan, engine
        self.budget, self.copies = plan.hours * 3600, copies
        self.trainer = Trainer(plan, Tables.load(folder / TABLES, device, fast_dtype(device)))
        if (folder / STATE).exists():
            self.trainer.restore(folder / STATE)
        self.clock = Clock()
        self.data = Data(folder, plan, disk, self.clock)

    @property
    def spent(self) -> float:
        return self.data.progress.seconds + self.trainer.progress.seconds

    def finish(self) -> None:
        if self.spent:
            steps = self.trainer.progress.steps
            note(f"resuming at step {steps}, {duration(self.spent)} of {duration(self.budget)}")
        while self.spent < self.budget or not self.trainer.progress.steps:
            end = self._make_data()
            if not self.trainer.progress.taus:
                self._start()
            self._train(end)
            if end < self.budget:
                self._end_round()
        self._end_round()
        self._write_card(self._measure())
        print(self.out / GGUF)

    def _held_out(self) -> list[Document]:
        if documents := read_shards(self.data.held_out()):
            return documents
        raise Refusal("no held-out prompt fits the model's context and --disk, and gets an answer")

    def _round_end(self) -> float:
        length = min(LONGEST_ROUND, self.budget / FEWEST_ROUNDS)
        # A short remainder joins the last round.
        return self.budget if self.spent + 1.5 * length > self.budget else self.spent + length

    def _make_data(self) -> float:
        """Begins a round, and returns when it ends."""
        self.trainer.move_to(torch.device("cpu"))
        with ExitStack() as stack:
            copies = range(self.copies)
            serves = [stack.enter_context(self.engine.serving("record")) for _ in copies]
            self.data.hold_out(serves[0])
            self._held_out()
            # Slow held-out answers would otherwise leave the first round a few texts to memorise.
            end, held_out = self._round_end(), self.data.progress.held_out_seconds
            self.data.grow(serves, held_out + (end - held_out) * self.plan.recipe.data_share)
        self.trainer.move_to(self.trainer.device)
        return end

    def _start(self) -> None:
        model, recipe = self.trainer.model, self.plan.recipe
        torch.manual_seed(recipe.seed)
        initialise(model, self.trainer.tables.embedding)
        model.feature_scale.copy_(feature_scale(self._held_out()))
        if recipe.start:
            inherit(model, Parent.load(self.folder / PARENT, recipe.start, self.plan.target))
        self._evaluate()
        (self.folder / PARENT).unlink(missing_ok=True)

    def _train(self, end: float) -> None:
        progress = self.trainer.progress
        self.trainer.use(self.data.shards())
        losses, saved, interval = [], progress.seconds, SAVE_SECONDS
        while True:
            losses.append(self.trainer.step(self.spent / self.budget))
            progress.seconds += self.clock.lap()
            is_over = self.spent >= end
            if is_over or progress.seconds - saved >= interval:
                self.trainer.save(self.folder / STATE)
                # A large drafter takes long to save, so it is saved less often.
                progress.seconds += (saving := self.clock.lap())
                interval = min(5 * SAVE_SECONDS, max(SAVE_SECONDS, 20 * saving))
                time = f"{duration(self.spent)} of {duration(self.budget)}"
                note(f"{time}: step {progress.steps}, loss {fmean(losses):.3f}")
                losses, saved = [], progress.seconds
            if is_over:
                return

    def _evaluate(self) -> None:
        trainer, progress = self.trainer, self.trainer.progress
        by_kind = held_out_tau(trainer.model, trainer.tables, self._held_out())
        progress.taus.append((progress.steps, by_kind))
        progress.seconds += self.clock.lap()
        trainer.save(self.folder / STATE)
        note(f"held-out τ after {progress.steps} steps: {taus(by_kind)}")

    def _end_round(self) -> None:
        """Leaves a drafter that can be used while the run goes on."""
        if self.trainer.progress.taus[-1][0] != self.trainer.progress.steps:
            self._evaluate()
        export(self.out, self.trainer.model, self.plan, self.trainer.tables)
        self._write_card({})

    def _write_card(self, measured: dict[str, dict[str, float]]) -> None:
        progress = (self.data.progress, self.trainer.progress)
        card = model_card(self.plan, *progress, len(self._held_out()), measured)
        write_text(self.out / "README.md", card)

    def _measure(self) -> dict[str, dict[str, float]]:
        """Decodes the held-out prompts with the file that will be served."""
        self.trainer.move_to(torch.device("cpu"))
        documents, measured = self._held_out(), {}
        asks = [
            {"tokens": own.tokens[: own.prompt_len].tolist(), "max_tokens": own.anchor_count + 1}
            for own in documents
        ]
        with self.engine.serving("measure", self.out / GGUF) as serve:
            for shape in ["chain", "tree"]:
                job = {"asks": asks, "width": self.plan.shape.block, "is_chain": shape == "chain"}
                passes = [len(reply["drafts"]) for reply in serve(job)]
                measured[shape] = tau_by_kind(documents, passes)
                note(f"held-out τ in the engine, as a {shape}: {taus(measured[shape])}")
        return measured
