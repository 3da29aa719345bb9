"""llama.cpp explains a failure only in its log, so its errors are kept for our messages."""

import contextlib
import ctypes
import threading
from collections import deque
from collections.abc import Callable, Iterator

import llama_cpp

_GGML_LOG_LEVEL_ERROR = 4
_errors: deque[str] = deque(maxlen=16)
_recordings: dict[int, list[str]] = {}  # By thread.


def _receive(level: int, text: bytes, _user_data: object) -> None:
    if level == _GGML_LOG_LEVEL_ERROR:
        _errors.append(" ".join(text.decode(errors="replace").split()))
    elif (lines := _recordings.get(threading.get_ident())) is not None:
        lines.append(text.decode(errors="replace"))


# Held here for the life of the process, since llama.cpp keeps only its address.
_callback: Callable[..., None] = llama_cpp.llama_log_callback(_receive)
llama_cpp.llama_log_set(_callback, ctypes.c_void_p(0))
llama_cpp.llama_backend_init()


@contextlib.contextmanager
def recording() -> Iterator[list[str]]:
    """Collects all but errors of what this thread logs within the block."""
    try:
        yield _recordings.setdefault(threading.get_ident(), [])
    finally:
        del _recordings[threading.get_ident()]


def take_cause() -> str:
    """Returns the first error since the last time. Those after it are its consequences."""
    cause = _errors[0] if _errors else "llama.cpp gave no reason"
    _errors.clear()
    return cause
