"""The command line. It needs only the standard library, so mistakes show before any install."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

Number = TypeVar("Number", int, float)


def within(kind: type[Number], least: Number, most: Number) -> Callable[[str], Number]:
    def parse(text: str) -> Number:
        noun = "a whole number" if kind is int else "a number"
        error = argparse.ArgumentTypeError(f"`{text}` is not {noun} from {least} to {most}")
        try:
            value = kind(text)
        except ValueError:
            raise error from None
        if not least <= value <= most:
            raise error
        return value

    return parse


def multiple_of_32(text: str) -> int:
    """Q8_0 has blocks of so many."""
    if (value := within(int, 32, 1 << 17)(text)) % 32:
        raise argparse.ArgumentTypeError(f"`{text}` is not a multiple of 32")
    return value


def layer_list(text: str) -> list[int]:
    return sorted({within(int, 0, 9999)(part) for part in text.split(",")})


def byte_count(text: str) -> int:
    number = text.lower().rstrip("kmgtib ")
    unit = text[len(number) :].strip().lower()
    units = {
        prefix + suffix: base ** (power + 1)
        for power, prefix in enumerate("kmgt")
        for suffix, base in [("", 1024), ("ib", 1024), ("b", 1000)]
    }
    if unit not in units:
        raise argparse.ArgumentTypeError(f"`{text}` is not a size such as 500MiB or 8GiB")
    return int(within(float, 0.0, 1e9)(number) * units[unit])


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="cargo xtask train",
        usage="%(prog)s --model MODEL --out FOLDER [--hours H] [options]",
        description="Trains a DFlash2 drafter on a model's own answers. Run it again to resume. "
        "Two defaults are for a model narrower than 2048, and for any other. The first kind, from "
        "random weights and in up to 4 core-hours of a CPU, gets --layers 1, an --mlp of at most "
        "1536, --anchors 512 and --short-share 0.75.",
        allow_abbrev=False,
    )
    add = top.add_argument
    add("--model", help="a GGUF file, a checkpoint folder or a hub id")
    add("--out", type=Path, required=True, metavar="FOLDER", help="a new folder, or a run's")
    add(
        "--hours",
        type=within(float, 0.001, 10_000.0),
        metavar="H",
        help="the whole run's time, earlier sittings included [2]",
    )
    add(
        "--prompts",
        action="extend",
        nargs="+",
        metavar="FILE",
        help="prompts, as `blockdraft bench` reads them [the model writes its own]",
    )
    add("--from", dest="start", metavar="DRAFTER", help="a DFlash2 path or hub id, or `bundled`")

    add = top.add_argument_group("machine (may change between sittings)").add_argument
    add("--disk", type=byte_count, metavar="SIZE", help="the most that the folder may hold")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="[auto]")
    add("--threads", type=within(int, 1, 1024), metavar="N", help="[one for each core]")
    add("--batch", type=within(int, 1, 1024), default=32, metavar="N", help="replies at once [32]")
    add("--engines", type=within(int, 1, 64), default=1, metavar="N", help="that make data [1]")

    add = top.add_argument_group("shape (by default that of --from)").add_argument
    add("--layers", type=within(int, 1, 64), metavar="N", help="[2; 5]")
    add("--mlp", type=multiple_of_32, metavar="N", help="the width of a layer's MLP [the model's]")
    add("--taps", type=layer_list, metavar="L,..", help="the model's layers to read, from 0")
    add("--block", type=within(int, 2, 64), metavar="N", help="the anchor and the drafts [8]")
    add("--rank", type=within(int, 1, 1024), metavar="N", help="of the selector [32; 256]")
    add("--window", type=within(int, 64, 1 << 20), metavar="N", help="of attention [512; 2048]")

    add = top.add_argument_group("recipe").add_argument
    share = within(float, 0.0, 1.0)
    add("--quant", metavar="FORMAT", help="as the model will be served")
    add("--answer-tokens", type=within(int, 8, 1 << 15), metavar="N", help="at most [192; 768]")
    add("--data-share", type=within(float, 0.01, 0.9), metavar="S", help="of the time [0.3]")
    add("--sampled-share", type=share, metavar="S", help="of the answers [0.2]")
    add(
        "--label-temperature",
        type=within(float, 0.0, 2.0),
        metavar="T",
        help="softens the model's probabilities; 0 keeps only its best token [1]",
    )
    add("--weighting", choices=["decay", "reach"], help="of the block's rows [reach]")
    add("--short-share", type=share, metavar="S", help="of the blocks, cut to half length [0]")
    add(
        "--copy-weight",
        type=within(float, 0.0, 10.0),
        metavar="W",
        help="of the loss that points attention at repeated text [0.5]",
    )
    add("--learning-rate", type=within(float, 1e-6, 0.1), metavar="R", help="[0.002; 0.001]")
    add("--anchors", type=within(int, 1, 1 << 20), metavar="N", help="in a step [768]")
    add("--seed", type=within(int, 0, 1 << 31), metavar="N", help="[0]")
    return top


if __name__ == "__main__":
    parser().parse_args()
