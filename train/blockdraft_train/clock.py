"""Time spent working."""

import time

import psutil


class Clock:
    """Runs with the wall clock, but no faster than this process and its engine get CPU time. A
    run that is suspended or starved therefore keeps its budget."""

    def __init__(self) -> None:
        self._last = self._read()

    @staticmethod
    def _read() -> tuple[float, float]:
        own = psutil.Process()
        return time.monotonic(), sum(
            sum(process.cpu_times()[:4]) for process in [own, *own.children()]
        )

    def lap(self) -> float:
        """The seconds since the last lap."""
        before, self._last = self._last, self._read()
        return max(0.0, min(now - then for now, then in zip(self._last, before, strict=True)))
