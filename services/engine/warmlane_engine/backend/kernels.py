"""Finds out whether the installed llama.cpp runs the kernels of native/."""

from llama_cpp.llama_cpp import _lib


def has_own_kernels() -> bool:
    """A build for a CPU without AVX2 has their names, but passes every call on."""
    return hasattr(_lib, "warmlane_attention") and bool(_lib.ggml_cpu_has_avx2())
