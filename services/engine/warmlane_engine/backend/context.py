"""Runs plans with `llama_decode`. Only the step loop's thread may use a context."""

import ctypes
import itertools
import sys
import time
from typing import Self

import llama_cpp
import numpy as np

from warmlane_common.errors import UserError
from warmlane_engine.backend import calibration, native_log
from warmlane_engine.backend.kernels import library
from warmlane_engine.backend.model import Model
from warmlane_engine.limits import Limits
from warmlane_engine.output.sampling import Logits
from warmlane_engine.scheduling.costs import CostModel
from warmlane_engine.scheduling.plan import Call, Copy, Drop, Plan, Sequence
from warmlane_engine.scheduling.speculation import MOST_STEP_TOKENS

LAYOUT = (
    f"llama-cpp-python {llama_cpp.__version__}, unified F16 KV, flash attention, {sys.byteorder}"
)
"""With a model's digest, all that the bytes of a snapshot depend on."""


class Context:
    """Owns a native context, its KV cache and its batch."""

    def __init__(self, model: Model, limits: Limits, threads: int) -> None:
        self._scratch_slot = limits.slots
        sequence_ids = limits.slots + limits.partial_hits
        largest_step = limits.max_batch_prefill_tokens + limits.max_sequences
        logit_rows = max(sequence_ids, MOST_STEP_TOKENS)
        self._batch_tokens = max(largest_step, logit_rows)
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = max(limits.max_batch_total_tokens, self._batch_tokens)
        params.n_batch = self._batch_tokens
        params.n_ubatch = min(self._batch_tokens, 512)
        params.n_seq_max, params.n_outputs_max = sequence_ids, logit_rows
        params.n_threads = params.n_threads_batch = threads
        # One pool of cells for all sequences. Only flash attention skips the cells of others.
        params.kv_unified = True
        params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
        params.offload_kqv = params.op_offload = False
        handle = llama_cpp.llama_init_from_model(model.handle, params)
        if not handle:
            raise UserError(f"cannot start {model.path}: {native_log.take_cause()}")
        self._handle = handle
        memory = llama_cpp.llama_get_memory(handle)
        assert memory is not None
        self._memory = memory
        self._batch = llama_cpp.llama_batch_init(self._batch_tokens, 0, 1)
        self._vocabulary_size = model.vocabulary_size
        self.decode_seconds = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._handle)

    def run(self, plan: Plan) -> tuple[dict[Sequence, Logits], list[float]]:
        for edit in plan.edits:
            if isinstance(edit, Copy):
                llama_cpp.llama_memory_seq_cp(self._memory, edit.source, edit.slot, 0, edit.length)
            else:
                llama_cpp.llama_memory_seq_rm(self._memory, edit.slot, edit.start or -1, -1)
        logits: dict[Sequence, Logits] = {}
        call_seconds = []
        for call in plan.calls:
            start = time.monotonic()
            logits |= self._decode(call)
            call_seconds.append(time.monotonic() - start)
        return logits, call_seconds

    def save_cells(self, slot: int, start: int, end: int) -> bytes:
        """llama.cpp saves and restores whole sequences only, so both go through a scratch one."""
        llama_cpp.llama_memory_seq_cp(self._memory, slot, self._scratch_slot, start, end)
        size = llama_cpp.llama_state_seq_get_size(self._handle, self._scratch_slot)
        buffer = (ctypes.c_uint8 * size)()
        size = llama_cpp.llama_state_seq_get_data(self._handle, buffer, size, self._scratch_slot)
        self.run(Plan([Drop(self._scratch_slot, 0)]))
        return ctypes.string_at(buffer, size)

    def load_cells(self, state: bytes, slot: int, start: int) -> bool:
        """Needs free cells for all of `state`, but keeps only those from `start` on."""
        buffer = (ctypes.c_uint8 * len(state)).from_buffer_copy(state)
        read = llama_cpp.llama_state_seq_set_data(
            self._handle, buffer, len(state), self._scratch_slot
        )
        if read:
            llama_cpp.llama_memory_seq_cp(self._memory, self._scratch_slot, slot, start, -1)
        self.run(Plan([Drop(self._scratch_slot, 0)]))
        return bool(read)

    def set_threads(self, threads: int) -> None:
        llama_cpp.llama_set_n_threads(self._handle, threads, threads)

    def calibrate(self) -> CostModel:
        own_attention = library.active().attention
        attention = calibration.OWN_ATTENTION if own_attention else calibration.STOCK_ATTENTION
        costs = calibration.calibrate(self._time_prompt, self._batch_tokens, attention)
        self.decode_seconds = 0
        return costs

    def _time_prompt(self, tokens: int) -> float:
        """Reads a prompt of that length in slot 0, which must be empty and is left so."""
        chunk = Sequence([0] * tokens, slot=0).next_chunk(tokens)
        _, (seconds,) = self.run(Plan(calls=[[chunk]]))
        self.run(Plan([Drop(0, 0)]))
        return seconds

    def _decode(self, chunks: Call) -> dict[Sequence, Logits]:
        batch = self._batch
        batch.n_tokens = sum(len(chunk.tokens) for chunk in chunks)
        assert batch.n_tokens <= self._batch_tokens
        tokens, positions, outputs = batch.token, batch.pos, batch.logits
        slot_counts, slots = batch.n_seq_id, batch.seq_id
        row = -1
        for chunk in chunks:
            for position, token in enumerate(chunk.tokens, start=chunk.start):
                row += 1
                tokens[row], positions[row], outputs[row] = token, position, False
                slot_counts[row], slots[row][0] = 1, chunk.slot
            for earlier in range(chunk.logits):
                outputs[row - earlier] = True
        # The scheduler has counted the cells, so a failure is a bug. The engine exits on it
        # rather than go on with a cache that is half written.
        start = time.monotonic()
        if status := llama_cpp.llama_decode(self._handle, batch):
            raise RuntimeError(f"llama_decode returned {status}: {native_log.take_cause()}")
        self.decode_seconds += time.monotonic() - start
        return self._logits([chunk for chunk in chunks if chunk.logits])

    def _logits(self, chunks: Call) -> dict[Sequence, Logits]:
        """A copy, since the next call overwrites llama.cpp's buffer. Its rows are in order."""
        if not chunks:
            return {}
        ends = list(itertools.accumulate(chunk.logits for chunk in chunks))
        rows = np.empty((ends[-1], self._vocabulary_size), np.float32)
        ctypes.memmove(rows.ctypes.data, llama_cpp.llama_get_logits(self._handle), rows.nbytes)
        return {c.sequence: rows[end - c.logits : end] for c, end in zip(chunks, ends, strict=True)}
