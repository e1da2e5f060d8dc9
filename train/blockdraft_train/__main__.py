"""Runs the command, and turns failures into messages."""

import os
import sys

import torch

from .engine import PROGRAM_VARIABLE
from .errors import Refusal
from .flags import parser
from .hardware import keep_freed_memory
from .run import run

RESUME = "the same command resumes the run"


def main() -> int:
    keep_freed_memory()
    try:
        run(parser().parse_args(), os.environ.get(PROGRAM_VARIABLE, "blockdraft"))
    except Refusal as refusal:
        print(f"error: {refusal}", file=sys.stderr)
        return refusal.status
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except (torch.OutOfMemoryError, MemoryError):
        print("error: out of memory; try fewer --layers, or --device cpu", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"stopped; {RESUME}", file=sys.stderr)
        return 130
    return 0


sys.exit(main())
