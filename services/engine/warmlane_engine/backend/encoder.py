"""Runs the plans of an embedder or a reranker. Only the step loop's thread may use an encoder."""

import ctypes
import itertools
import queue
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import llama_cpp
import numpy as np

from warmlane_engine.backend.model import Model
from warmlane_engine.backend.native_context import NativeContext
from warmlane_engine.data.plan import Chunk, Output, Plan, Rows
from warmlane_engine.limits import Limits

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

    def start(self, plan: Plan) -> Future[Output]:
        return self._pool.submit(self.run, plan)

    def run(self, plan: Plan) -> Output:
        """Each chunk yields a vector for each of its inputs. A reranker's holds only the logit."""
        start = time.monotonic()
        inputs = [_inputs(chunk) for chunk in plan.chunks]
        vectors = self.embed([tokens for own in inputs for tokens in own])
        parts = np.split(vectors, list(itertools.accumulate(map(len, inputs[:-1]))))
        rows = {chunk.sequence_id: part for chunk, part in zip(plan.chunks, parts, strict=True)}
        return Output(rows, [time.monotonic() - start])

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


class _Context(NativeContext):
    def __init__(self, model: Model, limits: Limits) -> None:
        batch_tokens = limits.max_batch_total_tokens // limits.contexts
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = params.n_batch = params.n_ubatch = batch_tokens
        params.n_seq_max, params.embeddings = limits.max_sequences, True
        self._dimensions = llama_cpp.llama_model_n_embd_out(model.handle)
        if reranks := model.task == "rerank":
            params.pooling_type = llama_cpp.LLAMA_POOLING_TYPE_RANK
            self._dimensions = llama_cpp.llama_model_n_cls_out(model.handle)
        super().__init__(model, params)
        self._memory = llama_cpp.llama_get_memory(self._handle)  # Only a decoder has one.
        self._normalizes = model.normalizes and not reranks
        self._undoes_softmax = model.scores_by_softmax and reranks

    def embed(self, inputs: list[list[int]], threads: int) -> Rows:
        self.set_threads(threads)
        self._decode([Chunk(0, slot, 0, ids, logits=len(ids)) for slot, ids in enumerate(inputs)])
        vectors = np.empty((len(inputs), self._dimensions), np.float32)
        for slot, vector in enumerate(vectors):
            pooled = llama_cpp.llama_get_embeddings_seq(self._handle, slot)
            ctypes.memmove(vector.ctypes.data, pooled, vector.nbytes)
        if self._memory:
            llama_cpp.llama_memory_clear(self._memory, False)
        if self._undoes_softmax:
            # "yes" alone rounds to 1 for every good document, and "no" still tells them apart.
            logs: Rows = np.log(np.maximum(vectors, np.finfo(np.float32).tiny))
            return logs[:, :1] - logs[:, 1:]
        return normalized(vectors) if self._normalizes else vectors


def normalized(vectors: Rows) -> Rows:
    lengths: Rows = np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return vectors / lengths


def _inputs(chunk: Chunk) -> list[list[int]]:
    bounds = itertools.accumulate(chunk.input_lengths, initial=0)
    return [chunk.tokens[start:end] for start, end in itertools.pairwise(bounds)]
