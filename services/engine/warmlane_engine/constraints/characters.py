"""Sets of characters, as ranges of code points."""

import itertools
from collections.abc import Iterable

Ranges = tuple[tuple[int, int], ...]
"""Sorted and apart. Both ends of each are included."""

_LAST = 0x10FFFF
_SURROGATES = (0xD800, 0xDFFF)  # UTF-8 has no bytes for them.


def ranges_of(spans: Iterable[tuple[int, int]], negated: bool = False) -> Ranges:
    return _gaps([*(spans if negated else _gaps(spans)), _SURROGATES])


def holds(ranges: Ranges, point: int) -> bool:
    return any(low <= point <= high for low, high in ranges)


def alphabet_of(sets: Iterable[Ranges]) -> list[Ranges]:
    """Groups the characters that none of these sets tells apart."""
    distinct = list(dict.fromkeys([ANY, *sets]))
    cuts = sorted({cut for ranges in distinct for low, high in ranges for cut in (low, high + 1)})
    groups: dict[tuple[bool, ...], list[tuple[int, int]]] = {}
    for low, end in itertools.pairwise(cuts):
        if holds(ANY, low):
            groups.setdefault(tuple(holds(s, low) for s in distinct), []).append((low, end - 1))
    return [tuple(spans) for spans in groups.values()]


def as_regex(ranges: Ranges) -> str:
    """In the syntax of Rust, which llguidance reads."""
    spans = (_escape(low) + f"-{_escape(high)}" * (high > low) for low, high in ranges)
    return f"[{''.join(spans)}]" if ranges else r"[^\s\S]"


def _escape(point: int) -> str:
    if point < 128 and chr(point).isalnum():
        return chr(point)
    return f"\\x{point:02x}" if point < 256 else f"\\U{point:08x}"


def _gaps(spans: Iterable[tuple[int, int]]) -> Ranges:
    gaps, start = [], 0
    for low, high in [*sorted(s for s in spans if s[0] <= min(s[1], _LAST)), (_LAST + 1, _LAST)]:
        if low > start:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return tuple(gaps)


ANY = ranges_of([], negated=True)
