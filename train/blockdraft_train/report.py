"""Progress, on stderr."""

import sys
from statistics import fmean


def note(line: object) -> None:
    print(line, file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def taus(by_kind: dict[str, float]) -> str:
    """The mean over the kinds of prompt, and then each kind's."""
    kinds = ", ".join(f"{kind} {tau:.2f}" for kind, tau in by_kind.items())
    return f"{fmean(by_kind.values()):.3f}" + (f" ({kinds})" if len(by_kind) > 1 else "")
