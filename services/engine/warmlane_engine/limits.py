"""The five limits of an engine, from the operator's settings, the model and the memory budget."""

from dataclasses import dataclass

from warmlane_common.config import LimitSettings
from warmlane_common.errors import UserError
from warmlane_common.units import format_bytes

DEFAULT_CELLS = 32_768
# Python, gRPC, and llama.cpp's buffers for activations and logits.
OVERHEAD_BYTES = 400 * 10**6
_CELL_BLOCK = 256  # llama.cpp allocates cells in blocks of this many.
_SEQUENCE_IDS = 256  # The most that it allows.


@dataclass(frozen=True)
class Shape:
    """What sizing needs to know of a model."""

    context_tokens: int
    weights_bytes: int
    cell_bytes: int
    recurrent: bool = False
    sliding_window: bool = False


@dataclass(frozen=True)
class Limits:
    max_input_length: int
    max_total_tokens: int
    max_batch_prefill_tokens: int
    max_batch_total_tokens: int
    max_waiting_tokens: int
    max_sequences: int
    partial_hits: bool = True  # Whether a cached state can be shared and rewound.

    @property
    def slots(self) -> int:
        """Sequence ids, for running and cached sequences. Snapshots pass through one more."""
        if not self.partial_hits:
            return self.max_sequences
        return min(_SEQUENCE_IDS - 1, 2 * self.max_sequences)


def resolve_limits(settings: LimitSettings, shape: Shape, memory_bytes: int) -> Limits:
    """Fills in what `settings` leaves unset, and refuses what the model or memory cannot do."""
    at_least = settings.max_total_tokens or (settings.max_input_length or 0) + 1
    if at_least > shape.context_tokens:
        name = "max_total_tokens" if settings.max_total_tokens else "max_input_length"
        raise UserError(
            f"{name} is {getattr(settings, name):,}, but the model was trained on "
            f"{shape.context_tokens:,} tokens, prompt and answer together. Lower it."
        )

    spare_bytes = memory_bytes - shape.weights_bytes - OVERHEAD_BYTES
    fitting = spare_bytes // shape.cell_bytes // _CELL_BLOCK * _CELL_BLOCK
    cells = settings.max_batch_total_tokens or max(
        at_least, _CELL_BLOCK, min(DEFAULT_CELLS, fitting)
    )
    if cells > fitting:
        raise UserError(
            f"the weights and {cells:,} KV cells (max_batch_total_tokens) need "
            f"{format_bytes(engine_bytes(shape, cells))}, but this engine's part of memory_budget "
            f"is {format_bytes(memory_bytes)}. Raise the budget, or use a smaller model or cache."
        )

    total = settings.max_total_tokens or min(shape.context_tokens, cells)
    return Limits(
        max_input_length=settings.max_input_length or total - 1,
        max_total_tokens=total,
        max_batch_prefill_tokens=min(settings.max_batch_prefill_tokens, cells),
        max_batch_total_tokens=cells,
        max_waiting_tokens=settings.max_waiting_tokens,
        # In a recurrent model every sequence costs a whole state, used or not.
        max_sequences=min(16 if shape.recurrent else 128, cells),
        partial_hits=not (shape.recurrent or shape.sliding_window),
    )


def engine_bytes(shape: Shape, cells: int) -> int:
    return shape.weights_bytes + cells * shape.cell_bytes + OVERHEAD_BYTES
