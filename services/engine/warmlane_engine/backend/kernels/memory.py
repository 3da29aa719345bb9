"""Decides where weights and KV cells lie in memory. Without our library, llama.cpp decides."""

import contextlib
import ctypes
import hashlib
import os
from collections.abc import Iterator, Sequence, Set
from pathlib import Path

import filelock
import llama_cpp
import numpy as np

from warmlane_engine.backend.kernels import ggml, library


@contextlib.contextmanager
def lazily_resident() -> Iterator[None]:
    """The buffers that are made within it take memory only as they are written."""
    if not library.is_available():
        yield
        return
    library.load().warmlane_map_lazily(ggml.cpu_device(), ctypes.c_bool(True))
    try:
        yield
    finally:
        library.load().warmlane_map_lazily(ggml.cpu_device(), ctypes.c_bool(False))


def release_free_cells(context: llama_cpp.llama_context_p) -> None:
    """For a context that was made `lazily_resident`. It misses a cache that is wholly empty."""
    # Only the cells' positions are written to this, so nearly all of it never becomes resident.
    state = np.empty(llama_cpp.llama_state_get_size(context), np.uint8)
    library.load().warmlane_begin_survey()
    llama_cpp.llama_state_get_data(context, np.ctypeslib.as_ctypes(state), len(state))
    library.load().warmlane_release_unread()


@contextlib.contextmanager
def shared_panels(folder: Path, digest: str) -> Iterator[None]:
    """The model that loads within it keeps its panels in a file, which only the first one fills."""
    build = library.PATH.stat().st_mtime_ns
    name = hashlib.sha256(f"{digest} {library.active()} {build}".encode()).hexdigest()[:16]
    packed, unfinished = folder / name, folder / f"{name}.part"
    folder.mkdir(parents=True, exist_ok=True)
    share = library.load().warmlane_share_panels
    with filelock.FileLock(folder / f"{name}.lock"):
        is_packed = packed.exists()
        with packed.open("rb") if is_packed else unfinished.open("w+b") as file:
            share(file.fileno(), ctypes.c_bool(is_packed))
            try:
                yield
                if not is_packed:
                    os.replace(unfinished, packed)
            finally:
                share(-1, ctypes.c_bool(False))
                unfinished.unlink(missing_ok=True)


def divide_into_shards(cpus_by_shard: Sequence[Set[int]]) -> None:
    """Applies to the models that load from now on. Later it can only move the shards' threads."""
    library.load().warmlane_count_shards(ctypes.c_size_t(len(cpus_by_shard)))
    for shard, cpus in enumerate(cpus_by_shard):
        listed, count = (ctypes.c_int * len(cpus))(*cpus), ctypes.c_size_t(len(cpus))
        library.load().warmlane_place_shard(ctypes.c_size_t(shard), listed, count)
