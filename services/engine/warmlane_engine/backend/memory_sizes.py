"""Asks llama.cpp what a model's cells and recurrent states take, without allocating them.

Which layers have which depends on rules for each architecture. llama.cpp applies them when it
makes a context, and gives the sizes only in its log.
"""

import math
import re
from typing import NamedTuple

import llama_cpp

from warmlane_engine.backend import native_log

# The log has hundredths of a MiB. At this size, that gives a cell's bytes exactly.
_CELLS, _SEQUENCE_IDS = 2**15, 256
_SIZE = re.compile(r"^(\w+): .*?(?<!buffer )size = +([\d.]+) MiB", re.MULTILINE)


class MemorySizes(NamedTuple):
    cell_bytes: int
    state_bytes: int
    rolls_back: bool


def measure(model: llama_cpp.llama_model_p) -> MemorySizes | None:
    """The model must have been loaded with `no_alloc`. None if llama.cpp refuses to run it."""
    params = llama_cpp.llama_context_default_params()
    params.n_ctx, params.n_seq_max, params.n_rs_seq = _CELLS, _SEQUENCE_IDS, 1
    params.kv_unified = True
    params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
    with native_log.recording() as lines:
        context = llama_cpp.llama_init_from_model(model, params)
    if not context:
        return None
    rollback_states = llama_cpp.llama_n_rs_seq(context)
    llama_cpp.llama_free(context)
    cells_bytes = states_bytes = 0.0
    for owner, mebibytes in _SIZE.findall("".join(lines)):
        if owner == "llama_kv_cache":
            cells_bytes += float(mebibytes) * 2**20
        else:
            states_bytes += float(mebibytes) * 2**20
    return MemorySizes(
        cell_bytes=round(cells_bytes / _CELLS),
        state_bytes=math.ceil(states_bytes / _SEQUENCE_IDS / (1 + rollback_states)),
        rolls_back=rollback_states > 0,
    )
