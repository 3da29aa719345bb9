"""A `llama_context` and its batch, for generating and for embedding alike."""

import time

import llama_cpp

from warmlane_common.errors import UserError
from warmlane_engine.backend import native_log
from warmlane_engine.backend.model import Model
from warmlane_engine.data.plan import Pass


class NativeContext:
    def __init__(self, model: Model, params: llama_cpp.llama_context_params) -> None:
        # One pool of cells for all sequences. Only flash attention skips the cells of others.
        params.kv_unified = True
        params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
        params.offload_kqv = params.op_offload = False
        handle = llama_cpp.llama_init_from_model(model.handle, params)
        if not handle:
            raise UserError(f"cannot start {model.path}: {native_log.take_cause()}")
        self._handle = handle
        self._batch_tokens: int = params.n_batch
        self._batch = llama_cpp.llama_batch_init(self._batch_tokens, 0, 1)
        self.decode_seconds = 0.0

    def close(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._handle)

    def set_threads(self, threads: int) -> None:
        llama_cpp.llama_set_n_threads(self._handle, threads, threads)

    def _decode(self, chunks: Pass) -> None:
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
            for earlier in range(chunk.rows):
                outputs[row - earlier] = True
        # The scheduler has counted the cells, so a failure is a bug. The engine exits on it
        # rather than go on with a cache that is half written.
        start = time.monotonic()
        if status := llama_cpp.llama_decode(self._handle, batch):
            raise RuntimeError(f"llama_decode returned {status}: {native_log.take_cause()}")
        self.decode_seconds += time.monotonic() - start
