"""Lists a GGUF file's tensors. The gguf package would first spend seconds on its tokens."""

import ctypes
import os
from ctypes import c_char_p, c_int64, c_void_p
from pathlib import Path
from typing import Any

import llama_cpp


class _Params(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("context", ctypes.POINTER(c_void_p)))


class _Tensor(ctypes.Structure):
    """The first fields of ggml's."""

    _fields_ = (("type", ctypes.c_int32), ("buffer", c_void_p), ("sizes", c_int64 * 4))


def _function(name: str, *signature: Any) -> Any:
    # llama.cpp's library also finds the functions of ggml, which it links to.
    return ctypes.CFUNCTYPE(*signature)((name, llama_cpp.llama_cpp._lib))


_open = _function("gguf_init_from_file", c_void_p, c_char_p, _Params)
_close = _function("gguf_free", None, c_void_p)
_first = _function("ggml_get_first_tensor", c_void_p, c_void_p)
_next = _function("ggml_get_next_tensor", c_void_p, c_void_p, c_void_p)
_name = _function("ggml_get_name", c_char_p, c_void_p)
_free = _function("ggml_free", None, c_void_p)


def tensor_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    """Each has four sizes, the fastest axis first. Empty if the file cannot be read."""
    context, shapes = c_void_p(), {}
    if not (header := _open(os.fsencode(path), _Params(True, ctypes.pointer(context)))):
        return {}
    tensor = _first(context)
    while tensor:
        shapes[_name(tensor).decode(errors="replace")] = tuple(_Tensor.from_address(tensor).sizes)
        tensor = _next(context, tensor)
    _free(context)
    _close(header)
    return shapes
