"""The five limits of an engine, from the operator's settings, the model and the memory budget."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

from warmlane_common.config.schema import LimitSettings, LoadSettings
from warmlane_common.config.units import format_bytes
from warmlane_common.errors import UserError

DEFAULT_CELLS = 32_768
_DEFAULT_EMBEDDING_CELLS = 16_384
_MOST_CONTEXTS = 8
_DEFAULT_INPUT_TOKENS = 8192  # Of an embedding model. A longer input holds everyone up.
# Python, gRPC, and llama.cpp's buffers for activations and logits.
OVERHEAD_BYTES = 400 * 10**6
_CELL_BLOCK = 256  # llama.cpp allocates cells in blocks of this many.
_SEQUENCE_IDS = 256  # The most that it allows.
_MOST_SEQUENCES = 128
# Each sequence id of a recurrent model costs a whole state, used or not. Such a model runs as many
# sequences as these bytes have states for, and if the budget allows, no fewer than this.
_STATES_BYTES, _RECURRENT_SEQUENCES = 2**30, 32
_ROLLBACK_TOKENS = 3  # Each costs one more state for every sequence id.

Task = Literal["generate", "embed", "rerank"]


@dataclass(frozen=True)
class Shape:
    """What sizing needs to know of a model."""

    context_tokens: int
    weights_bytes: int
    cell_bytes: int
    task: Task = "generate"
    recurrent: bool = False
    sliding_window: bool = False
    embedding_dimensions: int = 0
    input_tokens: int = 0  # Where the makers of an embedder or reranker cut inputs, if they say.
    state_bytes: int = 0  # Of one sequence's recurrent state.
    rolls_back: bool = False  # Whether llama.cpp can take that state back by a few tokens.
    head_size: int = 0  # Of its keys, or of its values if those do not suit 8-bit cells.

    @property
    def partial_hits(self) -> bool:
        return not (self.recurrent or self.sliding_window)

    @property
    def cache_kind(self) -> str:
        """What its engines can reuse of an earlier prompt, in words for an operator."""
        if self.task != "generate":
            return "none"
        parts = ["sliding window"] * self.sliding_window + ["recurrent state"] * self.recurrent
        return f"checkpoints of its {' and '.join(parts)}" if parts else "every prefix"


@dataclass(frozen=True)
class Limits:
    max_input_length: int
    max_total_tokens: int
    max_batch_prefill_tokens: int
    max_batch_total_tokens: int
    max_waiting_tokens: int
    max_sequences: int
    partial_hits: bool = True  # Whether a cached state can be cut anywhere, or needs checkpoints.
    rollback_tokens: int | None = None  # How far a recurrent state can go back, if there is one.

    @property
    def contexts(self) -> int:
        """How many an embedding model has. Each runs one step at a time, of any size."""
        context_tokens = max(self.max_input_length, self.max_batch_prefill_tokens)
        return self.max_batch_total_tokens // context_tokens

    def divide(self, threads: int) -> tuple[int, int]:
        """Splits an embedding model's threads: the contexts to use, and the threads of each."""
        each = math.ceil(threads / self.contexts)
        return threads // each, each

    @property
    def slots(self) -> int:
        """Sequence ids, for running and cached sequences. Snapshots use one more."""
        return _sequence_ids(self.max_sequences) - 1


def as_loaded(shape: Shape, settings: LoadSettings, draft: Shape | None = None) -> Shape:
    """The shape with its type of cells, and with its draft model's weights and cells added."""
    if shape.task != "generate" and (settings.draft or settings.kv_type != "f16"):
        name = "draft" if settings.draft else "kv_type"
        raise UserError(f"{name} is only for a model that generates text.")
    if settings.kv_type == "q8_0":  # 34 bytes for 32 values, instead of 64.
        if shape.head_size % 32:
            raise UserError(
                'kv_type "q8_0" needs a head size that is a multiple of 32, and this model\'s is '
                f"{shape.head_size}. Remove kv_type."
            )
        shape = replace(shape, cell_bytes=shape.cell_bytes * 34 // 64)
    if not draft:
        return shape
    if draft.task != "generate" or draft.recurrent:
        raise UserError("a draft model must generate text, and cannot have a recurrent state.")
    weights_bytes = shape.weights_bytes + draft.weights_bytes
    return replace(
        shape, weights_bytes=weights_bytes, cell_bytes=shape.cell_bytes + draft.cell_bytes
    )


def resolve_limits(settings: LimitSettings, shape: Shape, memory_bytes: int) -> Limits:
    """Fills in what `settings` leaves unset, and refuses what the model or memory cannot do."""
    if shape.task != "generate":
        return _embedding_limits(settings, shape, memory_bytes)
    at_least = settings.max_total_tokens or (settings.max_input_length or 0) + 1
    if at_least > shape.context_tokens:
        name = "max_total_tokens" if settings.max_total_tokens else "max_input_length"
        raise UserError(
            f"{name} is {getattr(settings, name):,}, but the model was trained on "
            f"{shape.context_tokens:,} tokens, prompt and answer together. Lower it."
        )

    sequences, rollback_tokens = _fit_states(settings, shape, memory_bytes, at_least)
    states = _states_bytes(shape, sequences, rollback_tokens)
    fitting = _fitting_cells(shape, memory_bytes - states)
    cells = settings.max_batch_total_tokens or max(
        at_least, _CELL_BLOCK, min(DEFAULT_CELLS, fitting)
    )
    if cells > fitting:
        raise UserError(
            f"the weights{', recurrent states' if states else ''} and {cells:,} KV cells "
            "(max_batch_total_tokens) need "
            f"{format_bytes(_bytes_with(shape, cells) + states)}, but this engine's part of "
            f"memory_budget is {format_bytes(memory_bytes)}. Raise the budget, or use a smaller "
            "model or cache."
        )

    total = settings.max_total_tokens or min(shape.context_tokens, cells)
    return Limits(
        max_input_length=settings.max_input_length or total - 1,
        max_total_tokens=total,
        max_batch_prefill_tokens=min(settings.max_batch_prefill_tokens, cells),
        max_batch_total_tokens=cells,
        max_waiting_tokens=settings.max_waiting_tokens,
        max_sequences=min(sequences, cells),
        partial_hits=shape.partial_hits,
        rollback_tokens=rollback_tokens,
    )


def describe(shape: Shape, limits: Limits) -> dict[str, Any]:
    """The fields of the API's `Model` that are known before it has loaded."""
    return {
        "max_input_length": limits.max_input_length,
        "max_total_tokens": limits.max_total_tokens,
        "embedding_dimensions": shape.embedding_dimensions,
        "reranks": shape.task == "rerank",
    }


def engine_bytes(shape: Shape, limits: Limits) -> int:
    return shape.weights_bytes + cache_bytes(shape, limits) + OVERHEAD_BYTES


def cache_bytes(shape: Shape, limits: Limits) -> int:
    """The cells and the recurrent states, those of checkpoints too."""
    states = _states_bytes(shape, limits.max_sequences, limits.rollback_tokens)
    return limits.max_batch_total_tokens * shape.cell_bytes + states


def useful_bytes(settings: LimitSettings, shape: Shape) -> int | None:
    """The most memory that an engine has a use for. None for one with a cache to grow."""
    if shape.task == "generate":
        return None
    cells = max(_wanted_input_tokens(settings, shape), settings.max_batch_prefill_tokens)
    return _bytes_with(shape, _wanted_contexts(settings, cells) * cells + _CELL_BLOCK)


def _fit_states(
    settings: LimitSettings, shape: Shape, memory_bytes: int, request_tokens: int
) -> tuple[int, int | None]:
    """How many sequences may run, and `rollback_tokens`. The cells get half the room first."""
    if not shape.recurrent:
        return _MOST_SEQUENCES, None
    spare_bytes = memory_bytes - _bytes_with(shape, cells=0)
    cell_bytes, state_bytes = max(1, shape.cell_bytes), max(1, shape.state_bytes)
    usual_cells = min(DEFAULT_CELLS, spare_bytes // 2 // cell_bytes)
    cells = settings.max_batch_total_tokens or max(request_tokens, usual_cells)
    room_bytes = spare_bytes - math.ceil(cells / _CELL_BLOCK) * _CELL_BLOCK * cell_bytes
    wanted = min(_MOST_SEQUENCES, max(_RECURRENT_SEQUENCES, _STATES_BYTES // state_bytes // 2))
    sequences = max(1, min(wanted, (room_bytes // state_bytes - 1) // 2))
    affordable = _states_bytes(shape, sequences, _ROLLBACK_TOKENS) <= room_bytes // 2
    return sequences, _ROLLBACK_TOKENS if shape.rolls_back and affordable else 0


def _states_bytes(shape: Shape, sequences: int, rollback_tokens: int | None) -> int:
    return _sequence_ids(sequences) * (1 + (rollback_tokens or 0)) * shape.state_bytes


def _sequence_ids(sequences: int) -> int:
    return min(_SEQUENCE_IDS, 2 * sequences + 1)


def _bytes_with(shape: Shape, cells: int) -> int:
    return shape.weights_bytes + cells * shape.cell_bytes + OVERHEAD_BYTES


def _embedding_limits(settings: LimitSettings, shape: Shape, memory_bytes: int) -> Limits:
    """Also a reranker's. An input is read in one piece, and nothing stays after its step."""
    tokens = _wanted_input_tokens(settings, shape)
    if tokens > shape.context_tokens:
        raise UserError(
            f"max_input_length is {tokens:,}, but the model reads at most "
            f"{shape.context_tokens:,} tokens. Lower it."
        )
    fitting = _fitting_cells(shape, memory_bytes)
    if not settings.max_input_length:
        tokens = min(tokens, max(fitting, _CELL_BLOCK))
    if tokens > fitting:
        needed_bytes = _bytes_with(shape, max(tokens, _CELL_BLOCK))
        raise UserError(
            f"the weights and an input of {tokens:,} tokens (max_input_length) need "
            f"{format_bytes(needed_bytes)}, but this engine's part of memory_budget is "
            f"{format_bytes(memory_bytes)}. Raise the budget, or use a smaller model or limit."
        )
    step_tokens = min(settings.max_batch_prefill_tokens, fitting)
    context_tokens = max(tokens, step_tokens)
    contexts = min(_wanted_contexts(settings, context_tokens), fitting // context_tokens)
    return Limits(
        max_input_length=tokens,
        max_total_tokens=tokens,
        max_batch_prefill_tokens=step_tokens,
        max_batch_total_tokens=contexts * context_tokens,
        max_waiting_tokens=0,
        max_sequences=min(16 if shape.recurrent else _MOST_SEQUENCES, step_tokens),
    )


def _wanted_input_tokens(settings: LimitSettings, shape: Shape) -> int:
    usual_tokens = min(shape.input_tokens or _DEFAULT_INPUT_TOKENS, shape.context_tokens)
    return settings.max_input_length or usual_tokens


def _wanted_contexts(settings: LimitSettings, context_tokens: int) -> int:
    cells = settings.max_batch_total_tokens or _DEFAULT_EMBEDDING_CELLS
    return max(1, min(_MOST_CONTEXTS, cells // context_tokens))


def _fitting_cells(shape: Shape, memory_bytes: int) -> int:
    spare_bytes = memory_bytes - shape.weights_bytes - OVERHEAD_BYTES
    return spare_bytes // max(1, shape.cell_bytes) // _CELL_BLOCK * _CELL_BLOCK
