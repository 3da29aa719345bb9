"""Loads the library that is compiled from native/, and selects the operations that it computes."""

import ctypes
import functools
import hashlib
import itertools
import os
from pathlib import Path
from typing import NamedTuple

import llama_cpp

from warmlane_common.machine import cpu_description
from warmlane_engine.backend.kernels import ggml

PATH = Path(__file__).with_name("libwarmlane_kernels.so")
STOCK = "stock"
WEIGHT_TYPES = ("F16", "Q4_0", "Q5_0", "Q8_0", "MXFP4", "Q4_K", "Q5_K", "Q6_K")
# The library relies on the layout of ggml's internal structs, which any release may change.
PINNED_BINDING, PINNED_GGML, PINNED_COMMIT = "0.3.38", "1.0.0", "f5e6915"


class Kernels(NamedTuple):
    name: str  # An instruction set, or STOCK.
    weight_types: tuple[str, ...] = WEIGHT_TYPES
    attention: bool = True


STOCK_KERNELS = Kernels(STOCK, (), attention=False)
_active = STOCK_KERNELS


class Unavailable(Exception):
    """Says why only the stock kernels can run."""


def instruction_sets() -> list[str]:
    """Returns the instruction sets that this CPU has, the best first."""
    names = (load().warmlane_set_name(ctypes.c_size_t(n)) for n in itertools.count())
    if not (sets := [name.decode() for name in itertools.takewhile(bool, names)]):
        raise Unavailable("this CPU has neither AVX2 nor Arm's dot-product instructions")
    return sets


def active() -> Kernels:
    return _active


def fingerprint(kernels: Kernels) -> str:
    """Changes with the CPU, with our kernels, and with what llama.cpp was built for."""
    build = PATH.read_bytes() if PATH.exists() else b""
    facts = kernels, cpu_description(), llama_cpp.llama_print_system_info()
    return hashlib.sha256(ascii(facts).encode() + build).hexdigest()[:32]


def activate(kernels: Kernels, packing_threads: int = 1) -> None:
    """Selects the kernels for the models and contexts that are created from now on."""
    global _active
    # GCC 12 drops their tile configuration, so they crash. Built well, they are slower than ours.
    ggml.withdraw_buffer_type("AMX")
    if kernels == _active == STOCK_KERNELS:  # The library may be unable to load.
        return
    _active = kernels
    types = ctypes.c_uint64(sum(1 << ggml.type_id(name) for name in kernels.weight_types))
    name, attention = kernels.name.encode(), ctypes.c_bool(kernels.attention)
    load().warmlane_select(ggml.cpu_device(), name, types, attention, packing_threads)


def is_available() -> bool:
    try:
        return bool(load())
    except Unavailable:
        return False


@functools.cache
def load() -> ctypes.CDLL:
    _check_llama_cpp()
    if not PATH.exists():
        raise Unavailable(
            "warmlane was installed without its kernels. Install it again with GCC 11, Clang 14 "
            "or a newer C++ compiler"
        )
    try:
        library = ctypes.CDLL(str(PATH))
    except OSError as error:
        raise Unavailable(f"cannot load the kernels: {error}") from error
    library.warmlane_set_name.restype = ctypes.c_char_p
    library.warmlane_new_adapter.restype = ctypes.c_void_p
    return library


def _check_llama_cpp() -> None:
    version, commit = ggml.version()
    # Built without git, llama.cpp knows no commit. The binding's own copy is still the pinned one.
    vendored = commit == "unknown" and "LLAMA_CPP_LIB_PATH" not in os.environ
    found = llama_cpp.__version__, version
    if found != (PINNED_BINDING, PINNED_GGML) or not (vendored or commit.startswith(PINNED_COMMIT)):
        raise Unavailable(
            f"the kernels need llama-cpp-python {PINNED_BINDING} with its own llama.cpp "
            f"({PINNED_COMMIT}), but this is {llama_cpp.__version__} with llama.cpp {commit}"
        )
