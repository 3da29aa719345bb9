"""llama.cpp explains a failure only in its log, so its errors are kept for our messages."""

import ctypes
from collections import deque
from collections.abc import Callable

import llama_cpp

_GGML_LOG_LEVEL_ERROR = 4
_errors: deque[str] = deque(maxlen=16)


def _receive(level: int, text: bytes, _user_data: object) -> None:
    if level == _GGML_LOG_LEVEL_ERROR:
        _errors.append(" ".join(text.decode(errors="replace").split()))


# Held here for the life of the process, since llama.cpp keeps only its address.
_callback: Callable[..., None] = llama_cpp.llama_log_callback(_receive)
llama_cpp.llama_log_set(_callback, ctypes.c_void_p(0))
llama_cpp.llama_backend_init()


def take_cause() -> str:
    """Returns the first error since the last time. Those after it are its consequences."""
    cause = _errors[0] if _errors else "llama.cpp gave no reason"
    _errors.clear()
    return cause
