"""Hands LoRA adapters to the kernels, which apply each to its own tokens of a batch."""

import contextlib
import ctypes
import weakref
from collections.abc import Iterable, Iterator
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmlane_engine.backend.kernels import library
from warmlane_engine.data.plan import Pass

MAX_RANK, RANK_MULTIPLE, WIDTH_MULTIPLE = 512, 4, 16  # As in native/kernels.h.


class Delta(NamedTuple):
    """What an adapter adds to one of its base's matrices: `b @ a * scale`."""

    matrix: str
    a: NDArray[np.float32]
    b: NDArray[np.float32]
    scale: float


class _LowRank(ctypes.Structure):
    _fields_ = (
        ("a", c_void_p),
        ("b", c_void_p),
        ("rows", c_int64),
        ("columns", c_int64),
        ("rank", c_int),
        ("scale", c_float),
    )


class NativeAdapter:
    """It is freed with its last reference, so a sequence can go on with one that was removed."""

    def __init__(self, digest: str, deltas: Iterable[Delta]) -> None:
        native = library.load()
        self.digest = digest
        self.address: int = native.warmlane_new_adapter()
        weakref.finalize(self, native.warmlane_free_adapter, c_void_p(self.address)).atexit = False
        self._arrays = []
        for delta in deltas:
            self._arrays.append(arrays := pack(delta.a, delta.b))
            (rank, columns), rows = arrays[0].shape, len(delta.b)
            op = _LowRank(*(each.ctypes.data for each in arrays), rows, columns, rank, delta.scale)
            name = delta.matrix.encode()
            native.warmlane_add_low_rank(c_void_p(self.address), name, ctypes.byref(op))

    @property
    def size_bytes(self) -> int:
        return sum(a.nbytes + b.nbytes for a, b in self._arrays)


def pack(
    a: NDArray[np.float32], b: NDArray[np.float32]
) -> tuple[NDArray[np.float16], NDArray[np.float16]]:
    """In the layout of `LowRank`."""
    padding = -len(a) % RANK_MULTIPLE
    a, b = np.pad(a, ((0, padding), (0, 0))), np.pad(b, ((0, 0), (0, padding)))
    blocks = b.reshape(-1, WIDTH_MULTIPLE, len(a)).swapaxes(1, 2)
    return np.ascontiguousarray(a, np.float16), np.ascontiguousarray(blocks, np.float16)


@contextlib.contextmanager
def applied(chunks: Pass) -> Iterator[None]:
    """For this thread's next batch. If their adapters differ, it must run as one graph."""
    addresses = [chunk.adapter.address if chunk.adapter else None for chunk in chunks]
    if not any(addresses):
        yield
        return
    adapters, has_logits = addresses[:1], [True]
    if len(set(addresses)) > 1:
        adapters = [a for a, chunk in zip(addresses, chunks, strict=True) for _ in chunk.tokens]
        has_logits = [n < c.rows for c in chunks for n in reversed(range(len(c.tokens)))]
    count, adapt = len(adapters), library.load().warmlane_adapt
    adapt((c_void_p * count)(*adapters), (c_bool * count)(*has_logits), c_size_t(count))
    try:
        yield
    finally:
        adapt(None, None, c_size_t(0))
