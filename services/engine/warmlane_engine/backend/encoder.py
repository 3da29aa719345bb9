"""Runs an embedding model's plans. Only the step loop's thread may use an encoder."""

import bisect
import ctypes
import itertools
import queue
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from warmlane_common.errors import UserError
from warmlane_engine.backend import native_log
from warmlane_engine.backend.model import NORMALIZE_KEY, Model
from warmlane_engine.limits import Limits
from warmlane_engine.scheduling.plan import Chunk, Plan, Sequence

Rows = NDArray[np.float32]
Outcome = tuple[dict[Sequence, Rows], list[float]]

_WARM_UP_TOKENS = 128


class Encoder:
    """Runs plans side by side, each in a context of its own on the same weights."""

    def __init__(self, model: Model, limits: Limits, threads: int) -> None:
        self._model = model
        self._limits = limits
        self._all: list[_Context] = []
        self._idle: queue.SimpleQueue[_Context] = queue.SimpleQueue()
        self._pool = ThreadPoolExecutor()
        self.set_threads(threads)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)
        for context in self._all:
            context.close()

    @property
    def decode_seconds(self) -> float:
        return sum(context.decode_seconds for context in self._all) / self.contexts

    def set_threads(self, threads: int) -> None:
        self._pool.shutdown()
        self.contexts, self._threads_each = self._limits.divide(threads)
        self._pool = ThreadPoolExecutor(self.contexts, "encoder")
        while len(self._all) < self.contexts:
            self._all.append(_Context(self._model, self._limits))
            self._idle.put(self._all[-1])

    def start(self, plan: Plan) -> Future[Outcome]:
        return self._pool.submit(self.run, plan)

    def run(self, plan: Plan) -> Outcome:
        """Each chunk yields a vector for each of its inputs."""
        start = time.monotonic()
        inputs = {chunk.sequence: _inputs(chunk) for chunk in plan.chunks}
        vectors = self.embed([tokens for own in inputs.values() for tokens in own])
        ends = itertools.accumulate(map(len, inputs.values()))
        rows = {s: vectors[end - len(inputs[s]) : end] for s, end in zip(inputs, ends, strict=True)}
        return rows, [time.monotonic() - start]

    def embed(self, inputs: list[list[int]]) -> Rows:
        context = self._idle.get()
        try:
            return context.embed(inputs, self._threads_each)
        finally:
            self._idle.put(context)

    def calibrate(self) -> float:
        """Pages in the weights and every context, then returns a token's thread-seconds."""
        tokens = min(_WARM_UP_TOKENS, self._limits.max_input_length)
        for _ in range(2):
            start = time.monotonic()
            list(self._pool.map(self.embed, [[[0] * tokens]] * self.contexts))
        for context in self._all:
            context.decode_seconds = 0
        return (time.monotonic() - start) * self._threads_each / tokens


class _Context:
    """Owns a native context and its batch."""

    def __init__(self, model: Model, limits: Limits) -> None:
        self._batch_tokens = limits.max_batch_total_tokens // limits.contexts
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = params.n_batch = params.n_ubatch = self._batch_tokens
        params.n_seq_max = limits.max_sequences
        params.embeddings = params.kv_unified = True
        # Without it, attention costs the square of all the tokens in a step.
        params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
        params.offload_kqv = params.op_offload = False
        handle = llama_cpp.llama_init_from_model(model.handle, params)
        if not handle:
            raise UserError(f"cannot start {model.path}: {native_log.take_cause()}")
        self._handle = handle
        self._memory = llama_cpp.llama_get_memory(handle)  # Only a decoder has one.
        self._batch = llama_cpp.llama_batch_init(self._batch_tokens, 0, 1)
        self._dimensions = llama_cpp.llama_model_n_embd_out(model.handle)
        self._normalizes = model.metadata(NORMALIZE_KEY) != "false"
        self.decode_seconds = 0.0

    def close(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._handle)

    def embed(self, inputs: list[list[int]], threads: int) -> Rows:
        self._fill_batch(inputs)
        llama_cpp.llama_set_n_threads(self._handle, threads, threads)
        start = time.monotonic()
        if status := llama_cpp.llama_decode(self._handle, self._batch):
            raise RuntimeError(f"llama_decode returned {status}: {native_log.take_cause()}")
        self.decode_seconds += time.monotonic() - start
        vectors = np.empty((len(inputs), self._dimensions), np.float32)
        for slot, vector in enumerate(vectors):
            pooled = llama_cpp.llama_get_embeddings_seq(self._handle, slot)
            ctypes.memmove(vector.ctypes.data, pooled, vector.nbytes)
        if self._memory:
            llama_cpp.llama_memory_clear(self._memory, False)
        if self._normalizes:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors

    def _fill_batch(self, inputs: list[list[int]]) -> None:
        batch = self._batch
        batch.n_tokens = sum(map(len, inputs))
        assert batch.n_tokens <= self._batch_tokens
        tokens, positions, outputs = batch.token, batch.pos, batch.logits
        slot_counts, slots = batch.n_seq_id, batch.seq_id
        row = 0
        for slot, ids in enumerate(inputs):
            for position, token in enumerate(ids):
                tokens[row], positions[row], outputs[row] = token, position, True
                slot_counts[row], slots[row][0] = 1, slot
                row += 1


def _inputs(chunk: Chunk) -> list[list[int]]:
    sequence, ends = chunk.sequence, chunk.sequence.input_ends
    first, last = (bisect.bisect(ends, at) for at in (chunk.start, chunk.start + len(chunk.tokens)))
    bounds = itertools.pairwise([chunk.start, *ends[first:last]])
    return [sequence.tokens[start:end] for start, end in bounds]
