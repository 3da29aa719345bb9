"""Runs single ops in the installed ggml, on NumPy arrays."""

import ctypes
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p

import llama_cpp
import numpy as np

GGML = ctypes.CDLL(llama_cpp.llama_cpp._lib._name)  # Its symbols include those of ggml.
_TYPES = {"float32": 0, "float16": 1, "int32": 26}


class _Memory(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


def _call(name, *arguments, returns=c_void_p):
    function = GGML[name]
    function.restype = returns
    result = function(*arguments)
    return c_void_p(result) if returns is c_void_p else result


def attention(q, k, v, mask, cell_lists=None, scale=1.0, softcap=0.0, alibi=0.0, sinks=None, **how):
    """Axes are slice, head, token or cell, and dimension. The result has token before head."""
    name = "ggml_flash_attn_ext" if cell_lists is None else "ggml_flash_attn_ext_rows"

    def build(context, tensor):
        # As in llama.cpp, the heads of one token lie together in memory.
        stored = (tensor(array.swapaxes(1, 2)) for array in (q, k, v))
        inputs = [_call("ggml_permute", context, made, 0, 2, 1, 3) for made in stored]
        inputs += [tensor(array) for array in (mask, cell_lists) if array is not None]
        op = _call(name, context, *inputs, *map(c_float, (scale, alibi, softcap)))
        if sinks is not None:
            _call("ggml_flash_attn_ext_add_sinks", op, tensor(sinks))
        return op

    slices, heads, tokens, _ = q.shape
    return _run(build, **how).reshape(slices, tokens, heads, -1)


def matmul(weights, tokens, **how):
    def build(context, tensor):
        return _call("ggml_mul_mat", context, tensor(weights), tensor(tokens))

    return _run(build, **how).reshape(*tokens.shape[:-1], -1)


def _run(build, threads=2, stock=False):
    """`stock` asks for ggml's plainest kernel."""
    context = _call("ggml_init", _Memory(2**27, None, False))
    backend = _call("ggml_backend_cpu_init")
    _call("ggml_backend_cpu_set_n_threads", backend, threads)
    _call("ggml_backend_cpu_set_use_ref", backend, c_bool(stock))

    def tensor(array):
        shape = (c_int64 * array.ndim)(*reversed(array.shape))
        made = _call("ggml_new_tensor", context, _TYPES[array.dtype.name], array.ndim, shape)
        ctypes.memmove(_call("ggml_get_data", made), array.tobytes(), array.nbytes)
        return made

    try:
        op = build(context, tensor)
        result = np.full(_call("ggml_nelements", op, returns=c_int64), np.nan, np.float32)
        ctypes.memmove(_call("ggml_get_data", op), result.ctypes.data, result.nbytes)
        graph = _call("ggml_new_graph", context)
        _call("ggml_build_forward_expand", graph, op)
        assert _call("ggml_backend_graph_compute", backend, graph, returns=c_int) == 0
        ctypes.memmove(result.ctypes.data, _call("ggml_get_data", op), result.nbytes)
        return result
    finally:
        _call("ggml_backend_free", backend)
        _call("ggml_free", context)
