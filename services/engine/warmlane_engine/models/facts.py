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

    def measure() -> dict[str, Any]:
        with Model(path, load="shape") as model:
            return dataclasses.asdict(model.shape())

    path = pull(source)
    return path, kept("shape", path, measure, lambda fact: Shape(**fact))


def recall(source: str) -> tuple[Path, Shape] | None:
    with contextlib.suppress(OSError, ValueError, TypeError, UserError):
        if path := locate(source):
            return shards(path)[0], Shape(**json.loads(_file("shape", path).read_bytes()))
    return None


def digest_of(path: Path) -> str:
    def compute() -> dict[str, Any]:
        digest = hashlib.sha256()
        for shard in shards(path):
            with shard.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        return {"digest": f"sha256:{digest.hexdigest()}"}

    return kept("digest", path, compute, lambda fact: str(fact["digest"]))


def kept(
    kind: str,
    path: Path,
    compute: Callable[[], dict[str, Any]],
    read: Callable[[dict[str, Any]], Fact],
) -> Fact:
    """Calls `compute` only if no earlier result is there that `read` accepts."""
    file = _file(kind, path)
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        return read(json.loads(file.read_bytes()))
    fact = compute()
    with contextlib.suppress(OSError):  # The cache may be read-only.
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(fact))
    return read(fact)


def _file(kind: str, path: Path) -> Path:
    """Its name changes with any write to the model, even one that restores the time of change."""
    states = [
        (os.fspath(f), (s := f.stat()).st_ino, s.st_size, s.st_ctime_ns) for f in shards(path)
    ]
    name = hashlib.sha256(ascii(states).encode()).hexdigest()[:32]
    return cache.home() / "facts" / f"v{FORMAT_VERSION}" / f"{name}.{kind}.json"
