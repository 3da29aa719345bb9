"""Builds and runs small ggml graphs, with no model, to time and to test single operations."""

import contextlib
import ctypes
import itertools
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any, Self

import llama_cpp
import numpy as np
from llama_cpp.llama_cpp import _lib
from numpy.typing import NDArray

Tensor = c_void_p
_LIBRARY = ctypes.CDLL(_lib._name)  # Its symbols include those of ggml.
_TYPES = {"float32": "F32", "float16": "F16", "int32": "I32", "int64": "I64"}
_CONTEXT_BYTES = 2**20  # For the descriptions of tensors, not their data.
_BUFFER_OFFSET = 8  # The offset of `buffer` in ggml's tensor struct.


class _InitParams(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


def call(name: str, *arguments: Any, returns: Any = c_void_p) -> Any:
    """Calls `ggml_<name>`. A Python int is a C int, and a Python float is a C float."""
    function = _LIBRARY[f"ggml_{name}"]
    function.restype = returns
    result = function(*(c_float(a) if isinstance(a, float) else a for a in arguments))
    return c_void_p(result) if returns is c_void_p else result


def type_id(name: str) -> int:
    return int(getattr(llama_cpp, f"GGML_TYPE_{name}"))


def cpu_device() -> c_void_p:
    device: c_void_p = call("backend_dev_by_type", 0)
    return device


def extra_buffer_types() -> dict[str, c_void_p]:
    """The CPU's layouts for weights, by name, in the order in which llama.cpp tries them."""
    offered = _offered_buffer_types()
    kinds = map(c_void_p, itertools.takewhile(bool, (offered[n] for n in itertools.count())))
    return {call("backend_buft_name", kind, returns=c_char_p).decode(): kind for kind in kinds}


def withdraw_buffer_type(name: str) -> None:
    """Keeps llama.cpp from storing weights in that layout, and so from running its kernels."""
    kept = [kind for own_name, kind in extra_buffer_types().items() if own_name != name]
    for index, kind in enumerate([*kept, None]):
        _offered_buffer_types()[index] = kind


def _offered_buffer_types() -> Any:
    """ggml's own array, which a null ends."""
    return _cpu_function("dev_get_extra_bufts", ctypes.POINTER(c_void_p), c_void_p)(cpu_device())


def _cpu_function(name: str, *signature: Any) -> Any:
    registry = call("backend_dev_backend_reg", cpu_device())
    address = call("backend_reg_get_proc_address", registry, f"ggml_backend_{name}".encode())
    return ctypes.CFUNCTYPE(*signature)(address.value)


class Graph:
    """Owns the tensors that it makes. Shapes are NumPy's: the fastest axis is the last."""

    def __init__(self, threads: int) -> None:
        self._owned = contextlib.ExitStack()
        self._context = self._new_context()
        self._backend = self._own(call("backend_dev_init", cpu_device(), None), "backend_free")
        _cpu_function("set_n_threads", None, c_void_p, c_int)(self._backend, threads)
        self._graph = call("new_graph", self._context)
        self._scheduler: c_void_p | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._owned.close()

    def op(self, name: str, *arguments: Any) -> Tensor:
        node: Tensor = call(name, self._context, *arguments)
        return node

    def tensor(self, array: NDArray[Any]) -> Tensor:
        context = self._new_context()
        tensor = _describe(context, type_id(_TYPES[array.dtype.name]), array.shape)
        self._fill(context, tensor, call("backend_cpu_buffer_type"), array)
        return tensor

    def weights(
        self, kind: int, shape: tuple[int, ...], blocks: NDArray[Any], repack: bool = True
    ) -> Tensor:
        """Stores a matrix as llama.cpp would: in the first buffer type that can multiply it."""
        context = self._new_context()
        tensor = _describe(context, kind, shape)
        scratch = self._new_context()
        inputs = _describe(scratch, type_id("F32"), (512, 1, shape[-1]))
        if len(shape) == 2:
            probe = call("mul_mat", scratch, tensor, inputs)
        else:
            ids = _describe(scratch, type_id("I32"), (512, 1))
            probe = call("mul_mat_id", scratch, tensor, inputs, ids)
        extra_types = extra_buffer_types().values() if repack else ()
        fitting = (each for each in extra_types if _supports(each, tensor, probe))
        self._fill(context, tensor, next(fitting, call("backend_cpu_buffer_type")), blocks)
        return tensor

    def add_output(self, node: Tensor) -> None:
        call("set_output", node)
        call("build_forward_expand", self._graph, node)

    def run(self) -> None:
        """Runs the graph through ggml's scheduler, which orders the nodes and reuses memory."""
        if not self._scheduler:
            backends, size = ctypes.byref(self._backend), c_size_t(4096)
            scheduler = call("backend_sched_new", backends, None, 1, size, False, False)
            self._scheduler = self._own(scheduler, "backend_sched_free")
        if status := call(
            "backend_sched_graph_compute", self._scheduler, self._graph, returns=c_int
        ):
            raise RuntimeError(f"ggml's graph ended with status {status}")

    def read(self, node: Tensor) -> NDArray[np.float32]:
        values = np.empty(call("nelements", node, returns=c_int64), np.float32)
        ctypes.memmove(values.ctypes.data, call("get_data", node), values.nbytes)
        return values

    def _own(self, handle: c_void_p, destructor: str) -> c_void_p:
        self._owned.callback(call, destructor, handle)
        return handle

    def _new_context(self) -> c_void_p:
        return self._own(call("init", _InitParams(_CONTEXT_BYTES, None, True)), "free")

    def _fill(self, context: c_void_p, tensor: Tensor, kind: c_void_p, data: NDArray[Any]) -> None:
        self._own(call("backend_alloc_ctx_tensors_from_buft", context, kind), "backend_buffer_free")
        data = np.ascontiguousarray(data)
        call(
            "backend_tensor_set",
            tensor,
            c_void_p(data.ctypes.data),
            c_size_t(0),
            c_size_t(data.nbytes),
        )


def version() -> tuple[str, str]:
    """ggml's version, and the commit of llama.cpp that it was built from."""
    return call("version", returns=c_char_p).decode(), call("commit", returns=c_char_p).decode()


def _describe(context: c_void_p, kind: int, shape: tuple[int, ...]) -> Tensor:
    sizes = (c_int64 * len(shape))(*reversed(shape))
    tensor: Tensor = call("new_tensor", context, int(kind), len(shape), sizes)
    return tensor


def _supports(buffer_type: c_void_p, weights: Tensor, node: Tensor) -> bool:
    assert weights.value
    field = c_void_p.from_address(weights.value + _BUFFER_OFFSET)
    empty = call("backend_buft_alloc_buffer", buffer_type, c_size_t(0))
    field.value = empty.value
    supported: bool = call("backend_dev_supports_op", cpu_device(), node, returns=c_bool)
    field.value = None
    call("backend_buffer_free", empty)
    return supported
