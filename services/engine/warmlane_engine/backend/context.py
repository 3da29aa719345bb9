"""Runs plans with `llama_decode`. Only the step loop's thread may use a context."""

import ctypes
import itertools
import sys
import time
from typing import Self

import llama_cpp
import numpy as np

from warmlane_common.config.schema import KvType
from warmlane_engine.backend import calibration
from warmlane_engine.backend.kernels import adapters, library
from warmlane_engine.backend.kernels.memory import lazily_resident, release_free_cells
from warmlane_engine.backend.model import Model
from warmlane_engine.backend.native_context import NativeContext
from warmlane_engine.data.plan import Chunk, Copy, Logits, Output, Pass, Plan
from warmlane_engine.data.sequence import MOST_SCORED_TOKENS
from warmlane_engine.limits import Limits
from warmlane_engine.scheduling.costs import CostModel
from warmlane_engine.scheduling.speculation import MOST_STEP_TOKENS

_KV_TYPES = {"f16": llama_cpp.GGML_TYPE_F16, "q8_0": llama_cpp.GGML_TYPE_Q8_0}
_EVERYTHING, _STATE_ONLY = 0, llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY


def layout_of(kv_type: KvType) -> str:
    """With a model's digest, all that the bytes of a snapshot depend on."""
    cells = f"unified {kv_type.upper()} KV, flash attention, {sys.byteorder}"
    return f"llama-cpp-python {llama_cpp.__version__}, {cells}"


class Context(NativeContext):
    def __init__(self, model: Model, limits: Limits, threads: int, kv_type: KvType = "f16") -> None:
        self._scratch_slot = limits.slots
        sequence_ids = limits.slots + 1
        largest_step = limits.max_batch_prefill_tokens + limits.max_sequences
        logit_rows = max(sequence_ids, MOST_STEP_TOKENS, limits.max_sequences + MOST_SCORED_TOKENS)
        params = llama_cpp.llama_context_default_params()
        params.n_batch = max(largest_step, logit_rows)
        params.n_ctx = max(limits.max_batch_total_tokens, params.n_batch)
        params.n_ubatch = self._graph_tokens = min(params.n_batch, 512)
        params.n_seq_max, params.n_outputs_max = sequence_ids, logit_rows
        params.n_rs_seq = limits.rollback_tokens or 0
        # Window layers get as many cells as the others, so one count of cells holds for both.
        params.swa_full = True
        params.n_threads = params.n_threads_batch = threads
        params.type_k = params.type_v = _KV_TYPES[kv_type]
        with lazily_resident():
            super().__init__(model, params)
        memory = llama_cpp.llama_get_memory(self._handle)
        assert memory is not None
        self._memory = memory
        self._vocabulary_size = model.vocabulary_size
        self._ids = list(range(sequence_ids))  # llama.cpp's sequence id for each slot.
        self._renumbers = llama_cpp.llama_model_is_recurrent(model.handle)
        # The recurrent state of a slot that has read nothing.
        self._no_state = None if limits.rollback_tokens is None else self._save_scratch(_STATE_ONLY)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(self, plan: Plan) -> Output:
        for edit in plan.edits:
            if isinstance(edit, Copy):
                self._copy(edit.source, edit.slot, 0, edit.length)
            else:
                self._drop(edit.slot, edit.start)
        logits: dict[int, Logits] = {}
        pass_seconds = []
        for chunks in plan.passes:
            start = time.monotonic()
            for batch in self._batches(chunks):
                with adapters.applied(batch):
                    self._decode(self._renumber(batch) if self._renumbers else batch)
                logits |= self._logits([chunk for chunk in batch if chunk.rows])
            pass_seconds.append(time.monotonic() - start)
        return Output(logits, pass_seconds)

    def release_free_cells(self) -> None:
        """Gives their memory back to the system."""
        if not library.is_available():
            return
        if all(llama_cpp.llama_memory_seq_pos_max(self._memory, each) < 0 for each in self._ids):
            llama_cpp.llama_memory_clear(self._memory, True)
        else:
            release_free_cells(self._handle)

    def save_cells(self, slot: int, start: int, end: int, is_last: bool) -> bytes:
        """llama.cpp saves and restores whole sequences only, so both go through a scratch one.

        A recurrent state belongs to the end of its slot, so only the last cells take it along.
        """
        self._copy(slot, self._scratch_slot, start, end)
        if self._no_state and not is_last:
            self._load_scratch(self._no_state, _STATE_ONLY)
        state = self._save_scratch(_EVERYTHING)
        self._drop(self._scratch_slot)
        return state

    def load_cells(self, state: bytes, slot: int, start: int) -> bool:
        """Needs free cells for all of `state`, but keeps only those from `start` on."""
        if read := self._load_scratch(state, _EVERYTHING):
            self._copy(self._scratch_slot, slot, start)
        self._drop(self._scratch_slot)
        return read

    def calibrate(self, earlier: CostModel | None = None) -> CostModel:
        own_attention = library.active().attention
        attention = calibration.OWN_ATTENTION if own_attention else calibration.STOCK_ATTENTION
        if earlier and calibration.still_holds(earlier, self._time_prompt, self._batch_tokens):
            costs = earlier
        else:
            costs = calibration.calibrate(self._time_prompt, self._batch_tokens, attention)
        self.decode_seconds = 0
        return costs

    def _batches(self, chunks: Pass) -> list[Pass]:
        """Adapters can share a batch only if llama.cpp will neither split it nor reorder it."""
        used = dict.fromkeys(chunk.adapter for chunk in chunks)
        if len(used) == 1:
            return [chunks]
        if self._no_state is not None:  # It sorts a recurrent model's tokens by sequence.
            return [[chunk for chunk in chunks if chunk.adapter is each] for each in used]
        batches: list[Pass] = []
        room = 0
        for chunk in chunks:
            if len(chunk.tokens) > room:
                batches.append([])
                room = self._graph_tokens
            batches[-1].append(chunk)
            room -= len(chunk.tokens)
        return batches

    def _copy(self, source: int, slot: int, start: int = 0, end: int = -1) -> None:
        llama_cpp.llama_memory_seq_cp(self._memory, self._ids[source], self._ids[slot], start, end)

    def _drop(self, slot: int, start: int = 0) -> None:
        if not llama_cpp.llama_memory_seq_rm(self._memory, self._ids[slot], start or -1, -1):
            raise RuntimeError(f"llama.cpp cannot take a state back to position {start}")

    def _renumber(self, chunks: Pass) -> Pass:
        """llama.cpp computes a purely recurrent model's sequences together only if their ids are
        consecutive. So slots swap their ids. Each copy replaces a reference, and moves no state."""
        ids, scratch = self._ids, self._scratch_slot
        for wanted, chunk in enumerate(chunks):
            if ids[chunk.slot] != wanted:
                other = ids.index(wanted)
                for source, slot in (other, scratch), (chunk.slot, other), (scratch, chunk.slot):
                    self._copy(source, slot)
                self._drop(scratch)
                ids[other], ids[chunk.slot] = ids[chunk.slot], wanted
        return [chunk._replace(slot=ids[chunk.slot]) for chunk in chunks]

    def _save_scratch(self, flags: int) -> bytes:
        handle, slot = self._handle, self._scratch_slot
        size = llama_cpp.llama_state_seq_get_size_ext(handle, slot, flags)
        buffer = (ctypes.c_uint8 * size)()
        size = llama_cpp.llama_state_seq_get_data_ext(handle, buffer, size, slot, flags)
        return ctypes.string_at(buffer, size)

    def _load_scratch(self, state: bytes, flags: int) -> bool:
        handle, slot = self._handle, self._scratch_slot
        buffer = (ctypes.c_uint8 * len(state)).from_buffer_copy(state)
        return bool(llama_cpp.llama_state_seq_set_data_ext(handle, buffer, len(state), slot, flags))

    def _time_prompt(self, tokens: int) -> float:
        """Reads a prompt of that length in slot 0, which must be empty and is left so."""
        chunk = Chunk(sequence_id=0, slot=0, start=0, tokens=[0] * tokens, logits=1)
        _, (seconds,) = self.run(Plan(passes=[[chunk]]))
        self._drop(0)
        return seconds

    def _logits(self, chunks: Pass) -> dict[int, Logits]:
        """A copy, since the next pass overwrites llama.cpp's buffer. Its rows are in order."""
        if not chunks:
            return {}
        ends = list(itertools.accumulate(chunk.rows for chunk in chunks))
        rows = np.empty((ends[-1], self._vocabulary_size), np.float32)
        ctypes.memmove(rows.ctypes.data, llama_cpp.llama_get_logits(self._handle), rows.nbytes)
        pairs = zip(chunks, ends, strict=True)
        return {chunk.sequence_id: rows[end - chunk.rows : end] for chunk, end in pairs}
