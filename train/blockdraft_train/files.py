"""Files that carry a version, and that a kill leaves either old or new."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from .errors import Refusal

VERSION = 1


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write, which then takes the place of `path`."""
    partial = path.with_name(path.name + ".partial")
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except (SafetensorError, RuntimeError) as error:
        raise Refusal(f"cannot write {path}: {error}") from error
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_files(folder: Path) -> None:
    # The safetensors library names its own temporary files .tmp and six characters.
    for pattern in ["*.partial", ".tmp??????"]:
        for path in folder.glob(pattern):
            path.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, fields: dict[str, Any]) -> None:
    write_text(path, json.dumps({"version": VERSION, **fields}, indent=1))


def check_version(path: Path, found: object) -> None:
    if str(found) != str(VERSION):
        raise Refusal(f"{path} has format version {found}, and this trainer reads only {VERSION}")


def read_json(path: Path) -> dict[str, Any]:
    try:
        fields = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise Refusal(f"{path} is damaged: {error}") from error
    check_version(path, fields.pop("version", None))
    return fields


def open_tensors(path: Path, kind: str) -> tuple[Any, Any]:
    """Maps a file that the engine wrote. Returns it, and the notes in it."""
    try:
        file = safe_open(path, "pt")
    except SafetensorError as error:
        raise Refusal(f"{path} is damaged ({error}); delete it, and run again") from error
    metadata = file.metadata() or {}
    if metadata.get("kind") != kind:
        raise Refusal(f"{path} is not a {kind} file; delete it, and run again")
    check_version(path, metadata.get("version"))
    return file, json.loads(metadata["notes"])
