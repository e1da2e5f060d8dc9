"""Starts or resumes a run: settles its plan, and hands over to the rounds."""

from argparse import Namespace
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from .disk import Disk, parameter_count
from .engine import Engine
from .errors import Refusal, UsageError
from .files import remove_partial_files
from .plan import Plan
from .prompts import UserPrompts
from .report import note
from .rounds import PARENT, STATE, TABLES, Rounds
from .shape import Shape
from .start import Parent
from .target import Target

STATE_FOLDER = "run"


def run(flags: Namespace, program: str) -> None:
    out: Path = flags.out
    folder = out / STATE_FOLDER
    lock = folder / "train.lock"
    is_run = lock.exists() or (folder / "plan.json").exists()
    if out.exists() and not is_run and (not out.is_dir() or any(out.iterdir())):
        raise UsageError(f"{out} exists and holds no run; choose another --out")
    device = choose_device(flags.device)
    if flags.threads:
        torch.set_num_threads(flags.threads)

    kept = Plan.load(folder / "plan.json") if (folder / "plan.json").exists() else None
    if kept is None and flags.model is None:
        raise UsageError(f"{out} holds no run to resume, and a new one needs --model")
    own_flags = {"model": flags.model, "quant": flags.quant}
    if kept:
        own_flags = {"model": flags.model or kept.model, "quant": kept.recipe.quant}
    machine = {"device": flags.device, "threads": flags.threads}
    engine = Engine(program, own_flags | machine, flags.batch)
    # Whatever the engine would refuse is refused before anything is written.
    target = Target(**engine.call("describe", drafter="none" if kept else flags.start or "none"))
    workloads = engine.call("prompts", "--", *flags.prompts) if flags.prompts else None
    if workloads is not None:
        UserPrompts(workloads, 1)
    plan = kept.resumed(flags, target, workloads) if kept else None
    cores = torch.get_num_threads() if device.type == "cpu" else None
    plan = plan or Plan.new(flags, target, Shape.usual(target), workloads, cores)

    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(lock, blocking=False):
            remove_partial_files(out)
            remove_partial_files(folder)
            if plan.recipe.start and not (folder / STATE).exists():
                engine.call("drafter", "--", plan.recipe.start, folder / PARENT)
                shape = Parent.load(folder / PARENT, plan.recipe.start, target).shape
                plan = plan if kept else Plan.new(flags, target, shape, workloads)
            disk = Disk.of(plan, out)
            plan.save(folder / "plan.json")
            size = f"{parameter_count(plan):,} parameters (--layers {plan.shape.layers})"
            note(f"drafter: {size}, trained on {device}")
            note(disk)
            if not (folder / TABLES).exists():
                engine.call("target", "--", folder / TABLES)
            Rounds(folder, plan, engine, disk, device, flags.engines).finish()
    except Timeout:
        raise Refusal(f"another command is training in {out}") from None


def choose_device(wanted: str) -> torch.device:
    if wanted != "cpu" and torch.cuda.is_available():
        return torch.device("cuda")
    if wanted == "cuda":
        raise Refusal("PyTorch finds no CUDA device; it needs a driver for CUDA 13")
    return torch.device("cpu")
