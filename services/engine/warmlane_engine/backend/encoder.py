"""Runs an embedding model's plans. Only the step loop's thread may use an encoder."""

import bisect
import ctypes
import itertools
import time
from typing import Self

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from warmlane_common.errors import UserError
from warmlane_engine.backend import native_log
from warmlane_engine.backend.model import NORMALIZE_KEY, Model
from warmlane_engine.limits import Limits
from warmlane_engine.scheduling.plan import Chunk, Plan, Sequence

_WARM_UP_TOKENS = 128


class Encoder:
    """Owns a native context and its batch."""

    def __init__(self, model: Model, limits: Limits, threads: int) -> None:
        self._batch_tokens = limits.max_batch_total_tokens
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = params.n_batch = params.n_ubatch = self._batch_tokens
        params.n_seq_max = limits.max_sequences
        params.n_threads = params.n_threads_batch = threads
        params.embeddings = params.kv_unified = True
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
        self._warm_up_input = [0] * min(_WARM_UP_TOKENS, limits.max_input_length)
        self.decode_seconds = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._handle)

    def run(self, plan: Plan) -> tuple[dict[Sequence, NDArray[np.float32]], list[float]]:
        """Each chunk yields a vector for each of its inputs."""
        if not plan.calls:
            return {}, []
        start = time.monotonic()
        inputs = {chunk.sequence: _inputs(chunk) for chunk in plan.chunks}
        vectors = self.embed([tokens for own in inputs.values() for tokens in own])
        ends = itertools.accumulate(map(len, inputs.values()))
        rows = {s: vectors[end - len(inputs[s]) : end] for s, end in zip(inputs, ends, strict=True)}
        return rows, [time.monotonic() - start]

    def set_threads(self, threads: int) -> None:
        llama_cpp.llama_set_n_threads(self._handle, threads, threads)

    def calibrate(self) -> float:
        """Pages the weights in, then returns the seconds that a token takes."""
        for _ in range(2):
            self.decode_seconds = 0
            self.embed([self._warm_up_input])
        seconds, self.decode_seconds = self.decode_seconds, 0
        return seconds / len(self._warm_up_input)

    def embed(self, inputs: list[list[int]]) -> NDArray[np.float32]:
        self._fill_batch(inputs)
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
