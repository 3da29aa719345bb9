"""One sequence's place in its grammar."""

import time
from concurrent.futures import Executor, Future, wait
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher

from warmlane_common.errors import RequestError, invalid, quote
from warmlane_engine.bills import Bill
from warmlane_engine.data.plan import Logits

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
    unenforced: tuple[str, ...] = ()  # As Finish lists them.


def unusable(field: str, cause: str) -> RequestError:
    # Below the cause, llguidance quotes the grammar.
    lines = [line for line in cause.splitlines() if not line.startswith((" ", "<"))]
    return invalid(f"{field} cannot be enforced: {quote(' '.join(lines), 240)[1:-1].rstrip('.')}.")


class Constraint:
    """Each mask is computed on its tenant's thread, while the model computes its logits."""

    def __init__(self, grammar: Grammar, thread: Executor, bill: Bill) -> None:
        self._grammar = grammar
        self._thread = thread
        self._bill = bill
        self._matcher = grammar.matcher
        self._mask = Future[bytes]()
        self._mask.set_result(grammar.first_mask)
        self._credit_seconds = _MOST_CREDIT_SECONDS
        self.complete = False  # Nothing can follow.
        self.unenforced = grammar.unenforced

    def is_ready(self, patience_seconds: float = 0) -> bool:
        """Whether the next mask has been computed."""
        return self._mask.done() or bool(wait([self._mask], patience_seconds).done)

    def restrict(self, logits: Logits) -> None:
        """Sets the logits of tokens that do not fit to minus infinity. At least one remains."""
        mask = self._mask.result()
        if self._credit_seconds < 0:
            raise unusable(self._grammar.field, "it takes too long to tell which tokens may follow")
        self._check()
        penalties = _PENALTIES.take(np.frombuffer(mask, np.uint8), axis=0)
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
            self._mask = self._bill.start(self._thread, self._compute_mask)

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
