"""Looks for a tensor in a GGUF file. The gguf package would first spend seconds on its tokens."""

import ctypes
import os
from pathlib import Path

import llama_cpp


class _Params(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("context", ctypes.c_void_p))


_LIBRARY = llama_cpp.llama_cpp._lib  # It also finds the functions of ggml, which it links to.
_open = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, _Params)(
    ("gguf_init_from_file", _LIBRARY)
)
_find = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_char_p)(
    ("gguf_find_tensor", _LIBRARY)
)
_free = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(("gguf_free", _LIBRARY))


def has_tensor(path: Path, name: str) -> bool:
    if not (header := _open(os.fsencode(path), _Params(no_alloc=True))):
        return False
    index: int = _find(header, name.encode())
    _free(header)
    return index >= 0
