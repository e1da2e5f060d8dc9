"""Has the engine write shards, and keeps the latest of them."""

import hashlib
import json
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .clock import Clock
from .disk import LABELS, Disk
from .engine import Serve
from .errors import Refusal
from .files import read_json, write_json
from .plan import Plan
from .prompts import Prompt, Source, UserPrompts, WrittenPrompts
from .report import note

TEMPERATURE = 0.8
SHARD_SECONDS = 90.0
"""About the most that a kill loses."""
HELD_OUT_AT_ONCE = 32
HELD_OUT_TOKENS = 128
MOST_FAILURES = 20


@dataclass
class Progress:
    seconds: float = 0.0
    shards: int = 0
    prompts: int = 0
    answers: int = 0
    tokens: int = 0
    """Of the answers."""
    held_out_seconds: float = 0.0
    """A part of `seconds`."""
    held_out_prompts: int = 0
    held_out_hashes: list[str] = field(default_factory=list)


def digest(prompt: Prompt) -> str:
    return hashlib.sha256(json.dumps(prompt.messages).encode()).hexdigest()[:16]


def bytes_of(paths: list[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


class Data:
    def __init__(self, folder: Path, plan: Plan, disk: Disk, clock: Clock) -> None:
        self.folder, self.plan, self.disk, self.clock = folder, plan, disk, clock
        self.source: Source = (
            WrittenPrompts(plan.recipe.seed, plan.held_out)
            if plan.workloads is None
            else UserPrompts(plan.workloads, plan.held_out)
        )
        self._file = folder / "data.json"
        self.progress = Progress(**read_json(self._file)) if self._file.exists() else Progress()
        # Shards that were written just before a kill are not on record, and will be written again.
        for path in self.shards():
            if path >= self._path(self.progress.shards):
                path.unlink()
        self._make_room(0)

    def _path(self, number: int) -> Path:
        return self.folder / f"shard-{number:06}.safetensors"

    def shards(self) -> list[Path]:
        """Oldest first."""
        return sorted(self.folder.glob("shard-*.safetensors"))

    def held_out(self) -> list[Path]:
        return sorted(self.folder.glob("held-out-*.safetensors"))

    def _room(self) -> int:
        """For the shards of training."""
        return self.disk.shards - bytes_of(self.held_out())

    def _make_room(self, needed: int) -> None:
        if needed > self._room():
            raise Refusal("--disk leaves no room beside the held-out answers; raise it")
        shards = self.shards()
        while bytes_of(shards) + needed > self._room():
            shards.pop(0).unlink()

    def _record(
        self, serve: Serve, path: Path, asks: list[dict[str, object]], room: int
    ) -> list[int]:
        """Returns the answers' lengths."""
        shard = {
            "path": str(path),
            "taps": self.plan.shape.taps,
            "labels": LABELS,
            "most_tokens": room // self.disk.token,
            "is_exact": False,
        }
        return [reply["tokens"] for reply in serve({"asks": asks, "shard": shard}) if reply]

    def _save(self, is_held_out: bool = False) -> None:
        self.progress.seconds += (lap := self.clock.lap())
        self.progress.held_out_seconds += lap * is_held_out
        write_json(self._file, asdict(self.progress))

    def hold_out(self, serve: Serve) -> None:
        """Writes what is missing of the held-out answers, in a quarter of the room at most."""
        progress, total = self.progress, self.source.most_held_out
        length = min(HELD_OUT_TOKENS, self.plan.recipe.answer_tokens)
        for first in range(0, total, HELD_OUT_AT_ONCE):
            path, end = self.folder / f"held-out-{first:03}.safetensors", first + HELD_OUT_AT_ONCE
            if path.exists() and first < progress.held_out_prompts:
                continue
            path.unlink(missing_ok=True)
            if (room := self.disk.shards // 4 - bytes_of(self.held_out())) <= 0:
                break
            prompts = self.source.take(serve, first, min(end, total) - first, is_held_out=True)
            asks = [{**asdict(prompt), "max_tokens": length} for prompt in prompts]
            answers = self._record(serve, path, asks, room)
            progress.held_out_prompts = max(progress.held_out_prompts, end)
            progress.held_out_hashes = sorted({*progress.held_out_hashes, *map(digest, prompts)})
            self._save(is_held_out=True)
            if answers:
                note(f"data: {len(answers)} held-out answers, of {sum(answers):,} tokens")

    def _answer(self, serve: Serve, path: Path, first: int, count: int) -> tuple[list[int], int]:
        """Writes a shard. Returns its answers' lengths, and how many prompts had no room."""
        recipe = self.plan.recipe
        rng = random.Random(f"answers {recipe.seed} {first}")
        asks = [
            {
                **asdict(prompt),
                "max_tokens": recipe.answer_tokens,
                "temperature": TEMPERATURE
                * (prompt.is_repeat or rng.random() < recipe.sampled_share),
                "min_p": 0.05,
                "seed": rng.getrandbits(63),
            }
            for prompt in self.source.take(serve, first, count, False)
            if digest(prompt) not in self.progress.held_out_hashes
        ]
        answers = self._record(serve, path, asks, self.disk.shard)
        return answers, len(asks) - len(answers)

    def grow(self, serves: list[Serve], until: float) -> None:
        """Adds shards until all data have taken `until` seconds, or new ones fill the room."""
        progress, fresh, failures = self.progress, 0, 0
        while True:
            engines = min(len(serves), (self._room() - fresh) // self.disk.shard)
            if self.shards() and (progress.seconds >= until or engines < 1):
                return
            engines = max(1, engines)
            self._make_room(engines * self.disk.shard)
            count = self._count(until, engines)
            paths = [self._path(progress.shards + index) for index in range(engines)]
            firsts = range(progress.prompts, progress.prompts + engines * count, count)
            # Not waited for, so that an interrupt goes on to stop the engines.
            threads = ThreadPoolExecutor(engines)
            made = list(threads.map(self._answer, serves, paths, firsts, [count] * engines))
            threads.shutdown()
            answers = [length for lengths, _ in made for length in lengths]
            progress.prompts += engines * count
            progress.shards += engines
            progress.answers += len(answers)
            progress.tokens += sum(answers)
            self._save()
            fresh += bytes_of([path for path in paths if path.exists()])
            failures = 0 if answers else failures + 1
            if failures == MOST_FAILURES:
                raise Refusal("no prompt fits the model's context and a quarter of --disk")
            left_out = sum(own for _, own in made)
            note(
                f"data: {progress.answers:,} answers, of {progress.tokens:,} tokens"
                + (f"; {left_out} prompts had no room" if left_out else "")
            )

    def _count(self, until: float, engines: int) -> int:
        """The number of prompts for a shard, from how long those so far took."""
        progress = self.progress
        rate = (progress.prompts + self.source.most_held_out) / max(progress.seconds, 1e-3)
        timely = round(rate * min(SHARD_SECONDS, until - progress.seconds) / engines)
        roomy = self.disk.shard // self.disk.token // (self.plan.recipe.answer_tokens + 192)
        return max(1, min(max(8, timely), roomy))
