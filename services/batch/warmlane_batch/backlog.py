"""Compares the input with the records that exist, and finds what is left to do."""

import contextlib
import hashlib
import heapq
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

from warmlane_batch.disk_sort import DiskSort
from warmlane_batch.input_file import InputFile, digest_of
from warmlane_batch.openai_lines import custom_id_of
from warmlane_batch.order import prefix_key
from warmlane_batch.output_file import OutputFile
from warmlane_batch.records import Outcome, Receipt
from warmlane_common.errors import UserError
from warmlane_common.files import Line


class _Pending(NamedTuple):
    key: bytes
    number: int
    offset: int
    digest: str


class _Stale(NamedTuple):
    offset: int


class _Named(NamedTuple):
    id_digest: bytes
    number: int


@dataclass(frozen=True)
class Backlog:
    done: Counter[str]  # Lines, by outcome.
    dropped_errors: int  # Error records that were removed because their lines changed.
    pending_count: int
    pending: Iterator[Line]  # In the order in which to send them.


@contextlib.contextmanager
def find_backlog(source: InputFile, output: OutputFile) -> Iterator[Backlog]:
    """Leaves `output` ready for more records, or raises and leaves it as it was."""
    done = Counter[str]()
    with DiskSort(_Pending) as pending:
        with DiskSort(Receipt) as receipts, DiskSort(_Stale) as stale, DiskSort(_Named) as named:
            for receipt in output.receipts():
                receipts.add(receipt)
            for line, found in _pairs(source, receipts, output):
                if line and (custom_id := custom_id_of(line.content)) is not None:
                    named.add(_Named(hashlib.sha256(str(custom_id).encode()).digest(), line.number))
                if line and found and digest_of(line) == found.digest:
                    done[found.outcome] += 1
                    continue
                if found:
                    if found.outcome != Outcome.FAILED:
                        raise UserError(
                            f"{output.path} has an answer for line {found.line}, but not for the "
                            f"line {found.line} that {source.path} has now. Restore the input, "
                            "or name another file for the output."
                        )
                    stale.add(_Stale(found.offset))
                if line:
                    key = prefix_key(line.content)
                    pending.add(_Pending(key, line.number, line.offset, digest_of(line)))
            if pending.count:
                _check_unique(named, source)
            output.repair(row.offset for row in stale)
        lines = (source.read_again(row.number, row.offset, row.digest) for row in pending)
        yield Backlog(done, stale.count, pending.count, lines)


def _check_unique(named: DiskSort[_Named], source: InputFile) -> None:
    """An error record would not do: in a table by custom_id, it would replace the answer."""
    pairs = itertools.pairwise(named)
    repeats = ((b.number, a.number) for a, b in pairs if a.id_digest == b.id_digest)
    if first := min(repeats, default=None):
        raise UserError(
            f"{source.path}: line {first[0]} has the same custom_id as line {first[1]}. "
            "Give each line its own, since answers are matched by it."
        )


def _pairs(
    source: InputFile, receipts: DiskSort[Receipt], output: OutputFile
) -> Iterator[tuple[Line | None, Receipt | None]]:
    """Yields the input line and the record for each line number. Either may be missing."""
    merged: Iterator[Line | Receipt] = iter(heapq.merge(source, receipts, key=itemgetter(0)))
    for number, rows in itertools.groupby(merged, key=itemgetter(0)):
        line, receipt = None, None
        for row in rows:
            if isinstance(row, Line):
                line = row
            elif receipt is None:
                receipt = row
            else:
                raise UserError(f"{output.path} has two records for line {number}. Delete one.")
        yield line, receipt
