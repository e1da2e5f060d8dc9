"""Where prompts come from: the user's files, or the model itself."""

import json
import keyword
import random
import re
import tomllib
from dataclasses import dataclass
from importlib.resources import files
from typing import Any, Protocol

from .engine import Serve
from .errors import Refusal

Messages = list[list[str]]
"""Roles and their texts."""


@dataclass(frozen=True)
class Prompt:
    kind: str
    messages: Messages
    is_repeat: bool = False
    """Its greedy answer has been used already."""


class Source(Protocol):
    most_held_out: int

    def take(self, serve: Serve, first: int, count: int, is_held_out: bool) -> list[Prompt]:
        """The prompts from number `first` on. None of those for training is a held-out one."""


class UserPrompts:
    """Holds out a tenth of the prompts, and goes round the rest."""

    def __init__(self, workloads: list[tuple[str, list[Messages]]], most_held_out: int) -> None:
        distinct = {json.dumps(own): Prompt(kind, own) for kind, all in workloads for own in all}
        if len(distinct) < 2:
            raise Refusal("--prompts needs two different prompts at least, since one is held out")
        self._prompts = list(distinct.values())
        random.Random(0).shuffle(self._prompts)
        self.most_held_out = max(1, min(most_held_out, len(distinct) // 10))

    def take(self, serve: Serve, first: int, count: int, is_held_out: bool) -> list[Prompt]:
        if is_held_out:
            return self._prompts[: self.most_held_out][first : first + count]
        rest = self._prompts[self.most_held_out :]
        places = [divmod(number, len(rest)) for number in range(first, first + count)]
        return [Prompt(rest[index].kind, rest[index].messages, lap > 0) for lap, index in places]


class WrittenPrompts:
    """Has the model finish the openings in prompts.toml, as if it were the user."""

    def __init__(self, seed: int, most_held_out: int) -> None:
        book = tomllib.loads(files(__package__).joinpath("prompts.toml").read_text("utf-8"))
        self._words: dict[str, list[str]] = book["words"]
        self._patterns: list[dict[str, Any]] = book["pattern"]
        self._seed, self.most_held_out = seed, most_held_out

    def take(self, serve: Serve, first: int, count: int, is_held_out: bool) -> list[Prompt]:
        # Runs with different seeds share their held-out prompts, so that they can be compared.
        rng = random.Random(f"held-out {first}" if is_held_out else f"{self._seed} {first}")
        weights = [pattern["weight"] for pattern in self._patterns]
        patterns = rng.choices(self._patterns, weights, k=count)
        openings = [self._fill(rng.choice(pattern["openings"]), rng) for pattern in patterns]
        asks = [
            {
                "opening": pattern.get("lead", "") + opening,
                "stops": pattern["stops"],
                "max_tokens": pattern["tokens"],
                "temperature": 0.9,
                "min_p": 0.03,
                "seed": rng.getrandbits(63),
            }
            for pattern, opening in zip(patterns, openings, strict=True)
        ]
        prompts = []
        for pattern, opening, reply in zip(patterns, openings, serve({"asks": asks}), strict=True):
            if reply is not None:
                text = opening + (reply["text"] if reply["is_whole"] else trim(reply["text"]))
                frame = self._fill(rng.choice(pattern["frames"]), rng, text.rstrip())
                prompts.append(Prompt(pattern["kind"], [["user", frame]]))
        return prompts

    def _fill(self, template: str, rng: random.Random, text: str = "") -> str:
        def choose(slot: re.Match[str]) -> str:
            if slot[1] == "text":
                return text
            if slot[1] == "number":
                return str(
                    rng.choice([rng.randint(2, 12), rng.randint(2, 60), 10 * rng.randint(2, 50)])
                )
            if slot[1] == "identifier":
                names = re.findall(r"\b[a-z_]\w*(?=[(,)]| =| in )", text)
                return rng.choice([name for name in names if not keyword.iskeyword(name)] or ["x"])
            return self._fill(rng.choice(self._words[slot[1]]), rng)

        return re.sub(r"\{(\w+)\}", choose, template)


def trim(text: str) -> str:
    """Drops the line or sentence that a token limit cut short, unless it is the only one."""
    whole = re.match(r".*(\n|[.?!](?=\s))", text, re.DOTALL)
    return whole[0] if whole else text
