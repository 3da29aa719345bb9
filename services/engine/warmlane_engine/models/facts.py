"""What is slow to learn of a model's files, kept in the cache so that the next start has it.

Importing this module loads no native code.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from warmlane_common.errors import UserError
from warmlane_engine.limits import Shape
from warmlane_engine.models import cache
from warmlane_engine.models.pull import locate, pull
from warmlane_engine.models.shards import shards

# Raise it whenever `Model.shape` would give another result, as with a new llama.cpp.
FORMAT_VERSION = 2

Fact = TypeVar("Fact")


def measured(source: str) -> tuple[Path, Shape]:
    """Pulls the model, unless it has been measured before."""
    if known := recall(source):
        return known
    from warmlane_engine.backend.model import Model

    with Model(path := pull(source), load="shape") as model:
        shape = model.shape()
    keep("shape", path, dataclasses.asdict(shape))
    return path, shape


def recall(source: str) -> tuple[Path, Shape] | None:
    with contextlib.suppress(OSError, ValueError, UserError):
        if (path := locate(source)) and (shape := find("shape", path, lambda fact: Shape(**fact))):
            return shards(path)[0], shape
    return None


def digest_of(path: Path) -> str:
    if known := find("digest", path, lambda fact: str(fact["digest"])):
        return known
    state = hashlib.sha256()
    for shard in shards(path):
        with shard.open("rb") as file:
            hashlib.file_digest(file, lambda: state)
    keep("digest", path, {"digest": (digest := f"sha256:{state.hexdigest()}")})
    return digest


def find(kind: str, path: Path, read: Callable[[dict[str, Any]], Fact]) -> Fact | None:
    """What `keep` was last given, unless that is gone or `read` does not accept it."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        return read(json.loads(_file(kind, path).read_bytes()))
    return None


def keep(kind: str, path: Path, fact: dict[str, Any]) -> None:
    with contextlib.suppress(OSError):  # The cache may be read-only.
        (file := _file(kind, path)).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(fact))


def _file(kind: str, path: Path) -> Path:
    """Its name changes with any write to the model, even one that restores the time of change."""
    states = [
        (os.fspath(f), (s := f.stat()).st_ino, s.st_size, s.st_ctime_ns) for f in shards(path)
    ]
    name = hashlib.sha256(ascii(states).encode()).hexdigest()[:32]
    return cache.home() / "facts" / f"v{FORMAT_VERSION}" / f"{name}.{kind}.json"
