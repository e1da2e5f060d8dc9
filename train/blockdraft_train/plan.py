"""What a run does, which is settled when it starts and kept in its folder."""

from argparse import Namespace
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from .errors import Refusal, UsageError
from .files import read_json, write_json
from .prompts import Messages
from .shape import Shape
from .target import Target

BRIEF_CORE_HOURS = 4.0
"""Up to this, a drafter is short of steps rather than of size."""


@dataclass(frozen=True)
class Recipe:
    """Each field is a flag."""

    answer_tokens: int
    learning_rate: float
    quant: str | None = None
    start: str | None = None
    data_share: float = 0.3
    sampled_share: float = 0.2
    label_temperature: float = 1.0
    weighting: str = "reach"
    short_share: float = 0.0
    copy_weight: float = 0.5
    anchors: int = 768
    seed: int = 0

    @staticmethod
    def usual(target: Target) -> "Recipe":
        return Recipe(192, 2e-3) if target.is_small else Recipe(768, 1e-3)


Workloads = list[tuple[str, list[Messages]]]


def given(part: Shape | Recipe, flags: Namespace) -> dict[str, Any]:
    """The flags that set fields of `part`."""
    values = {field.name: getattr(flags, field.name, None) for field in fields(part)}
    return {name: value for name, value in values.items() if value is not None}


def flag_of(field: str) -> str:
    return "--from" if field == "start" else "--" + field.replace("_", "-")


@dataclass(frozen=True)
class Plan:
    model: str
    target: Target
    shape: Shape
    recipe: Recipe
    workloads: Workloads | None
    """The user's prompts, by file."""
    held_out: int
    """The most prompts to hold out."""
    hours: float
    disk: int | None

    @staticmethod
    def new(
        flags: Namespace,
        target: Target,
        shape: Shape,
        workloads: Workloads | None,
        cores: int | None = None,
    ) -> "Plan":
        """`cores` is how many train, where no card does."""
        # llama.cpp cannot tap the last layer.
        if flags.taps and flags.taps[-1] > target.layers - 2:
            raise UsageError(f"--taps must be from 0 to {target.layers - 2} for {flags.model}")
        recipe, hours = Recipe.usual(target), flags.hours or 2.0
        if cores and cores * hours <= BRIEF_CORE_HOURS and target.is_small and not flags.start:
            shape = replace(shape, layers=1, mlp=min(shape.mlp, 1536))
            recipe = replace(recipe, anchors=512, short_share=0.75)
        return Plan(
            model=absolute(flags.model),
            target=target,
            shape=replace(shape, **given(shape, flags)),
            recipe=replace(recipe, **given(recipe, flags)),
            workloads=workloads,
            held_out=max(24, min(128, round(128 * hours))),
            hours=hours,
            disk=flags.disk,
        )

    def resumed(self, flags: Namespace, target: Target, workloads: Workloads | None) -> "Plan":
        """Refuses flags that would make it another run."""
        advice = f"to change that, start a new run with --from {flags.out} and another --out"
        if target != self.target:
            raise UsageError(f"the run in {flags.out} is for another model, {self.model}; {advice}")
        if workloads is not None and workloads != self.workloads:
            raise UsageError(f"the run in {flags.out} began with other --prompts; {advice}")
        for part in (self.shape, self.recipe):
            for field, value in given(part, flags).items():
                if (kept := getattr(part, field)) != value:
                    began = f"no {flag_of(field)}" if kept is None else f"{flag_of(field)} {kept}"
                    raise UsageError(f"the run in {flags.out} began with {began}; {advice}")
        return replace(
            self,
            model=absolute(flags.model or self.model),
            hours=flags.hours or self.hours,
            disk=self.disk if flags.disk is None else flags.disk,
        )

    def save(self, path: Path) -> None:
        write_json(path, asdict(self))

    @staticmethod
    def load(path: Path) -> "Plan":
        kept = read_json(path)
        try:
            for name, part in [("target", Target), ("shape", Shape), ("recipe", Recipe)]:
                kept[name] = part(**kept[name])
            return Plan(**kept)
        except (KeyError, TypeError) as error:
            raise Refusal(f"{path} is damaged: {error}") from error


def absolute(model: str) -> str:
    """So that a run can resume from any folder. A hub id stays as it is."""
    return str(Path(model).absolute()) if Path(model).exists() else model
