"""The model card."""

from collections.abc import Sequence
from statistics import fmean

from . import data, trainer
from .disk import LABELS, parameter_count
from .export import GGUF, short_name
from .plan import Plan
from .report import duration


def model_card(
    plan: Plan,
    made: data.Progress,
    trained: trainer.Progress,
    held_out: int,
    measured: dict[str, dict[str, float]],
) -> str:
    """`measured` has the engine's τ for each way of drafting, once the run is over."""
    shape, recipe, model = plan.shape, plan.recipe, short_name(plan.model)
    start = f"`{short_name(recipe.start)}`" if recipe.start else "random weights"
    prompts = (
        "that the model wrote"
        if plan.workloads is None
        else "from " + ", ".join(f"`{short_name(name)}`" for name, _ in plan.workloads)
    )
    ends = {steps: taus for steps, taus in [trained.taus[0], trained.taus[-1]]}
    rows = {f"chain, after {steps:,} steps": taus for steps, taus in ends.items()} | measured
    kinds = list(trained.taus[0][1])
    table = [["Draft", *kinds, "Mean"]]
    for name, taus in rows.items():
        values = [*(taus.get(kind, 0.0) for kind in kinds), fmean(taus.values())]
        table.append([name, *(f"{tau:.2f}" for tau in values)])
    sizes = {
        "Target": f"fingerprint {plan.target.fingerprint}, `--quant` {recipe.quant or 'default'}",
        "Parameters": f"{parameter_count(plan):,}",
        "Layers": f"{shape.layers}, non-causal, window {shape.window}; width {shape.hidden}, "
        f"{shape.heads}/{shape.kv_heads} heads of {shape.head_dim}, MLP {shape.mlp}",
        "Block": f"{shape.block} rows; mask token {shape.mask_token}",
        "Taps": f"after the target's layers {', '.join(map(str, shape.taps))}",
        "Convolutions": f"{shape.kernel} taps, groups of {shape.group}",
        "Selector": f"rank {shape.rank}, top {shape.top_k}",
    }
    training = {
        "Start": f"{start}; seed {recipe.seed}",
        "Data": f"{made.tokens:,} tokens in {made.answers:,} of the target's answers, each of up "
        f"to {recipe.answer_tokens} tokens, to prompts {prompts}",
        "Sampling": f"{recipe.sampled_share:.0%} of first answers and all repeats at temperature "
        f"{data.TEMPERATURE}, the rest greedy",
        "Loss": f"divergence from the target's top {LABELS} at temperature "
        f"{recipe.label_temperature} under a sampled softmax, plus the selector's cross-entropy, "
        f"plus {recipe.copy_weight} of the loss for copying; rows weighted by {recipe.weighting}",
        "Optimiser": f"Muon and AdamW at {recipe.learning_rate}; {trained.steps:,} steps, "
        f"{trained.anchors:,} anchors, {recipe.short_share:.0%} of them with half a block",
        "Time": f"{duration(made.seconds)} for data, {duration(trained.seconds)} for training",
    }
    return f"""\
---
tags: [dflash, speculative-decoding]
---

# A DFlash2 drafter for {model}

Made by blockdraft's `cargo xtask train`{"" if measured else ", in a run that has not finished"}.
It borrows its target's embedding and output head, and changes only the speed of decoding. The
folder is a bf16 checkpoint in z-lab's layout, and `{GGUF}` is the same drafter.

    blockdraft generate --model {model} --draft {GGUF}+lookup --prompt ...

## Tokens per verify pass

On {held_out} held-out prompts, greedy, with {shape.block} rows and no lookup. Rows that count steps
are the trainer's replay of the answers, and the others are the engine's decoding with the GGUF.

{markdown(table)}

## Shape

{markdown([("", ""), *sizes.items()])}

## Recipe

{markdown([("", ""), *training.items()])}
"""


def markdown(rows: Sequence[Sequence[str]]) -> str:
    """A table, whose first row is its header."""
    ruled = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join(f"| {' | '.join(row)} |" for row in ruled)
