"""One sequence's place in its grammar."""

import contextlib
import time
from concurrent.futures import Executor, Future
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher

from warmlane_common.errors import Reason, RequestError, invalid, quote
from warmlane_engine.data.plan import Logits

# The step loop waits in slices, so that a pause of the whole process counts as one.
_SLICE_SECONDS, _MOST_SLICES = 0.01, 25
_MOST_CREDIT_SECONDS = 0.5
_TOKEN_CREDIT_SECONDS = 0.02  # A mask for JSON takes about 0.0001.
# For each byte of a mask, what its eight tokens get added to their logits.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_PENALTIES = np.where(_BITS, 0, -np.inf).astype(np.float32)


class Grammar(NamedTuple):
    """A compiled grammar. Sequences share it, so each advances a copy of its matcher."""

    field: str
    matcher: LLMatcher
    first_mask: bytes


def unusable(field: str, cause: str) -> RequestError:
    # Below the cause, llguidance quotes the grammar.
    lines = [line for line in cause.splitlines() if not line.startswith((" ", "<"))]
    return invalid(f"{field} cannot be enforced: {quote(' '.join(lines), 240)[1:-1].rstrip('.')}.")


class Constraint:
    """Each mask is computed on another thread, while the model computes its logits.

    So the step loop can give up on one that takes too long. A thread cannot be stopped, so such a
    mask stays among its tenant's `runaways` until it is done.
    """

    def __init__(self, grammar: Grammar, threads: Executor, runaways: set[Future[bytes]]) -> None:
        self._grammar = grammar
        self._threads = threads
        self._runaways = runaways
        self._matcher = grammar.matcher
        self._mask = grammar.first_mask
        self._next_mask: Future[bytes] | None = None
        self._credit_seconds = _MOST_CREDIT_SECONDS
        self.complete = False  # Nothing can follow.

    def restrict(self, logits: Logits) -> None:
        """Sets the logits of tokens that do not fit to minus infinity. At least one remains."""
        hurried, settled = bool(self._runaways), self.settle()
        if hurried and not settled:  # Its wait was cut short, so it may not be slow itself.
            message = "the answer broke off, since another constraint of its tenant is too slow."
            raise RequestError(Reason.ENGINE_LOST, f"{message} Retry.")
        if not settled or self._credit_seconds < 0:
            raise unusable(self._grammar.field, "it takes too long to tell which tokens may follow")
        self._check()
        penalties = _PENALTIES.take(np.frombuffer(self._mask, np.uint8), axis=0)
        logits += penalties.ravel()[: len(logits)]

    def accept(self, token_ids: list[int], ends: bool = False) -> None:
        """Takes a token that `restrict` allowed, or at first all those of a resumed answer."""
        if self._matcher is self._grammar.matcher:  # Copied late, so that queues stay small.
            self._matcher = self._matcher.deep_copy()
        self._matcher.consume_tokens(token_ids)
        self._check()
        self.complete = self._matcher.is_stopped()
        if ends and not self.complete:
            raise unusable(self._grammar.field, "it goes on after a token that ends the answer")
        if not self.complete:
            self._next_mask = self._threads.submit(self._compute_mask)

    def settle(self) -> bool:
        """Waits for the next mask, or marks it as a runaway. An answer that ends does so too."""
        mask, self._next_mask = self._next_mask, None
        if mask is None:
            return True
        # One step may have many of a tenant's sequences, and their waits would add up.
        for _ in range(1 if self._runaways else _MOST_SLICES):
            with contextlib.suppress(TimeoutError):
                self._mask = mask.result(_SLICE_SECONDS)
                return True
        self._runaways.add(mask)
        mask.add_done_callback(self._runaways.discard)
        return False

    def _compute_mask(self) -> bytes:
        start = time.thread_time()
        mask = self._matcher.compute_bitmask()
        credit = min(self._credit_seconds + _TOKEN_CREDIT_SECONDS, _MOST_CREDIT_SECONDS)
        self._credit_seconds = credit - (time.thread_time() - start)
        return mask

    def _check(self) -> None:
        check(self._grammar.field, self._matcher)


def check(field: str, matcher: LLMatcher) -> None:
    """A mask with no token in it is an error too."""
    if cause := matcher.get_error():
        dead_end = cause.startswith("NoExtension")
        raise unusable(field, "it leads to where no token fits" if dead_end else cause)
