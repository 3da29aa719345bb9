"""llama.cpp's quantizer, from one GGUF file to another."""

import ctypes
import os
import threading
from pathlib import Path

import llama_cpp

from warmlane_common.machine import usable_cores
from warmlane_engine.backend import native_log

_FILE_TYPES = {
    "Q8_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0,
    "Q4_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0,
    "Q4_K_M": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M,
}
_BUFFER_BYTES = 256 * 2**20  # The default is 8 GiB.


class QuantizeError(Exception):
    """Carries llama.cpp's own reason."""


def quantize(source: Path, target: Path, quant: str) -> None:
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = _FILE_TYPES[quant]
    params.max_buf_size = _BUFFER_BYTES
    params.nthread = usable_cores()
    statuses: list[int] = []

    def run() -> None:
        paths = os.fsencode(source), os.fsencode(target)
        statuses.append(llama_cpp.llama_model_quantize(*paths, ctypes.byref(params)))

    # This takes minutes, and on the main thread Ctrl-C would be raised in the log callback,
    # where ctypes discards it.
    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join()
    if statuses != [0]:
        raise QuantizeError(native_log.take_cause())
