"""The defaults that a new run gets."""

from dataclasses import replace

import pytest

from blockdraft_train.flags import parser
from blockdraft_train.plan import Plan
from blockdraft_train.shape import Shape
from blockdraft_train.target import Target

SMALL = Target("", 0, "llama", 32, 960, 49152, 8192, 2560, 15, 5, 64, 1.0, None, [2])


@pytest.mark.parametrize(
    ("target", "flags", "cores", "expected"),
    [
        (SMALL, "--hours 1", 2, (1, 1536, 512, 0.75)),
        (SMALL, "", 2, (1, 1536, 512, 0.75)),
        (replace(SMALL, mlp=1024), "", 1, (1, 1024, 512, 0.75)),
        (SMALL, "--layers 3 --short-share 0", 2, (3, 1536, 512, 0.0)),
        (SMALL, "--hours 2.1", 2, (2, 2560, 768, 0.0)),
        (SMALL, "--hours 1", 8, (2, 2560, 768, 0.0)),
        (SMALL, "--hours 1", None, (2, 2560, 768, 0.0)),
        (SMALL, "--hours 1 --from parent", 2, (2, 2560, 768, 0.0)),
        (replace(SMALL, hidden=2048), "--hours 1", 2, (5, 2560, 768, 0.0)),
    ],
)
def test_only_a_brief_run_on_a_cpu_gets_the_cheap_defaults(target, flags, cores, expected):
    flags = parser().parse_args(f"--model m --out d {flags}".split())
    plan = Plan.new(flags, target, Shape.usual(target), None, cores)
    shape, recipe = plan.shape, plan.recipe
    assert (shape.layers, shape.mlp, recipe.anchors, recipe.short_share) == expected
