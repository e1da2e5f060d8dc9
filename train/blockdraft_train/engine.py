"""Calls `blockdraft teach`, so that the data come from the file as it will be served."""

import json
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .errors import Refusal

PROGRAM_VARIABLE = "BLOCKDRAFT_PROGRAM"

Ask = dict[str, Any]
"""A request, as crates/cli/src/commands/teach/jobs.rs reads it."""
Serve = Callable[[dict[str, Any]], list[Any]]
"""Gives a reply for each of a job's asks."""


@dataclass(frozen=True)
class Engine:
    program: str
    flags: dict[str, object]
    """Those that are None are left out."""
    batch: int = 32

    def _command(self, task: tuple[str | Path, ...], drafter: str | Path) -> list[str]:
        flags = [f"--{name}={value}" for name, value in self.flags.items() if value is not None]
        return [self.program, "teach", *flags, f"--draft={drafter}", *map(str, task)]

    def call(self, *task: str | Path, drafter: str = "none") -> Any:
        done = subprocess.run(self._command(task, drafter), capture_output=True, check=False)
        if done.returncode != 0:
            raise _failure(done.stderr, done.returncode)
        return json.loads(done.stdout) if done.stdout else None

    @contextmanager
    def serving(self, task: str, drafter: str | Path = "none") -> Iterator[Serve]:
        """Keeps the model loaded for several jobs."""
        command = self._command((task, f"--batch={self.batch}"), drafter)
        with tempfile.TemporaryFile() as errors:
            pipe = subprocess.PIPE
            process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors)

            def serve(job: dict[str, Any]) -> list[Any]:
                assert process.stdin and process.stdout
                with suppress(BrokenPipeError):
                    process.stdin.write(json.dumps(job).encode() + b"\n")
                    process.stdin.flush()
                if line := process.stdout.readline():
                    return list(json.loads(line))
                status = process.wait()
                errors.seek(0)
                raise _failure(errors.read(), status)

            try:
                yield serve
            finally:
                process.kill()
                process.communicate()


def _failure(stderr: bytes, status: int) -> Refusal:
    message = stderr.decode(errors="replace").strip().removeprefix("error: ")
    refusal = Refusal(message or f"the engine ended with status {status}; try a smaller --batch")
    refusal.status = 2 if status == 2 else 1
    return refusal
