"""Rewrites a regex that has look-ahead or word boundaries, by way of a finite automaton."""

import re
import warnings
from re import _parser  # type: ignore[attr-defined]
from typing import Any, NamedTuple

from warmlane_engine.constraints.characters import ANY, Ranges, alphabet_of, as_regex, holds
from warmlane_engine.constraints.characters import ranges_of as ranges

_MOST_STATES = 300
_MOST_CHARACTERS = 20_000
_WORD = ((48, 57), (65, 90), (95, 95), (97, 122))
_SPACES = " \t\n\v\f\r\xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"
_CATEGORIES = {  # As JavaScript has them, whose patterns JSON Schema uses.
    "DIGIT": [(48, 57)],
    "WORD": list(_WORD),
    "SPACE": [(0x2000, 0x200A), *((ord(c), ord(c)) for c in _SPACES)],
}

_Items = tuple[tuple[Any, ...], ...]
_Moves = dict[int, list[int]]  # For each state, where each letter of the alphabet leads.


class _Thread(NamedTuple):
    """One way to match: what is left of the pattern, and the look-aheads that are still open."""

    items: _Items
    looks: frozenset[tuple[bool, frozenset["_Thread"]]] = frozenset()


class _Place(NamedTuple):
    after_word: bool | None  # None at the start of the text.
    point: int | None  # The next character, or None at the end.


_MATCHED = _Thread(())


def plain_regex(pattern: str) -> str | None:
    """A regex that is found in the same texts. None for a back-reference, or if it is too large."""
    sets: list[Ranges] = []
    try:
        with warnings.catch_warnings(action="ignore"):  # About what `[[` may come to mean.
            parsed = _parser.parse(re.sub(r"(?<!\\)\(\?<\w+>", "(", pattern))
        if parsed.state.flags != re.UNICODE:
            return None
        items = (("repeat", 0, _parser.MAXREPEAT, (("set", ANY),)), *_read(parsed, sets))
        alphabet = alphabet_of(sets)
        return f"^{_write(*_explore(items, alphabet, _WORD in sets), alphabet)}$"
    except (re.error, OverflowError, NotImplementedError):
        return None


def _read(parsed: Any, sets: list[Ranges]) -> _Items:
    items: list[tuple[Any, ...]] = []
    for operation, value in parsed:
        match str(operation), value:
            case (("LITERAL" | "NOT_LITERAL" | "ANY" | "IN") as name, _):
                sets.append(_read_set(name, value))
                items.append(("set", sets[-1]))
            case "SUBPATTERN", (_, 0, 0, body):
                items += _read(body, sets)
            case "BRANCH", (_, options):
                items.append(("choice", *(_read(option, sets) for option in options)))
            case (("MAX_REPEAT" | "MIN_REPEAT"), (least, most, body)):
                items.append(("repeat", least, most, _read(body, sets)))
            case (("ASSERT" | "ASSERT_NOT") as name, (1, body)):
                items.append(("look", name == "ASSERT", _read(body, sets)))
            case "FAILURE", _:
                items.append(("choice",))
            case "AT", _:
                sets += [_WORD] * ("BOUNDARY" in str(value))
                items.append(("at", str(value).removesuffix("_STRING")))
            case _:
                raise NotImplementedError
    return tuple(items)


def _read_set(name: str, value: Any) -> Ranges:
    match name:
        case "LITERAL" | "NOT_LITERAL":
            return ranges([(value, value)], negated=name != "LITERAL")
        case "RANGE":
            return ranges([value])
        case "CATEGORY":
            return ranges(_CATEGORIES[str(value).rpartition("_")[2]], negated="NOT" in str(value))
        case "IN":
            negated = str(value[0][0]) == "NEGATE"
            return ranges([s for k, v in value[negated:] for s in _read_set(str(k), v)], negated)
    return ranges([(10, 10)], negated=True)


def _step(threads: frozenset[_Thread], place: _Place) -> frozenset[_Thread]:
    """The threads that are left once the place's character is read."""
    stepped, seen = set(), set()
    pending = [(thread.items, _step_looks(thread.looks, place)) for thread in threads]
    while pending:
        items, looks = entry = pending.pop()
        if looks is None or entry in seen:
            continue
        seen.add(entry)
        rest = items[1:]
        match items[0] if items else None:
            case None:
                stepped.add(_Thread((), looks))
            case "set", characters if place.point is not None and holds(characters, place.point):
                stepped.add(_Thread(rest, looks))
            case "choice", *options:
                pending += [(option + rest, looks) for option in options]
            case "repeat", least, most, body:
                again = "repeat", max(least - 1, 0), most - (most != _parser.MAXREPEAT), body
                pending += [((*body, again, *rest), looks)] * (most > 0)
                pending += [(rest, looks)] * (least == 0)
            case "look", wanted, body:
                new = _step_looks(frozenset([(wanted, frozenset([_Thread(body)]))]), place)
                pending.append((rest, None if new is None else looks | new))
            case "at", where if _is_at(where, place):
                pending.append((rest, looks))
    return frozenset([_MATCHED] if _MATCHED in stepped else stepped)


def _step_looks(looks: frozenset[Any], place: _Place) -> frozenset[Any] | None:
    """Those that stay open. None if one has failed."""
    still_open = set()
    for wanted, threads in looks:
        if (left := _step(threads, place)) and _MATCHED not in left:
            still_open.add((wanted, left))
        elif bool(left) != wanted:
            return None
    return frozenset(still_open)


def _is_at(where: str, place: _Place) -> bool:
    is_boundary = bool(place.after_word) != holds(_WORD, place.point or 0)
    return {
        "AT_BEGINNING": place.after_word is None,
        "AT_END": place.point is None,
        "AT_BOUNDARY": is_boundary,
        "AT_NON_BOUNDARY": not is_boundary,
    }[where]


def _explore(items: _Items, alphabet: list[Ranges], has_words: bool) -> tuple[_Moves, set[int]]:
    """Returns the moves and the final states of the smallest automaton. It starts in state 0."""
    states: list[tuple[frozenset[_Thread], bool | None]] = [(frozenset([_Thread(items)]), None)]
    moves = []
    for threads, after_word in states:
        if len(states) > _MOST_STATES:
            raise OverflowError
        targets = [
            (_step(threads, _Place(after_word, point)), has_words and holds(_WORD, point))
            for (point, _), *_ in alphabet
        ]
        states += [target for target in dict.fromkeys(targets) if target not in states]
        moves.append([states.index(target) for target in targets])
    is_final = [bool(_step(threads, _Place(after_word, None))) for threads, after_word in states]
    groups, earlier = list(map(int, is_final)), list[int]()
    while groups != earlier:
        numbers: dict[tuple[int, ...], int] = {}
        keys = [(groups[n], *(groups[to] for to in row)) for n, row in enumerate(moves)]
        groups, earlier = [numbers.setdefault(key, len(numbers)) for key in keys], groups
    merged = {groups[n]: [groups[to] for to in row] for n, row in enumerate(moves)}
    return merged, {group for group, final in zip(groups, is_final, strict=True) if final}


def _write(moves: _Moves, finals: set[int], alphabet: list[Ranges]) -> str:
    """Takes the states out one by one, and writes the ways through each on the edges around it."""
    start, end = -1, -2
    edges = {(start, 0): ""} | {(state, end): "" for state in finals}
    for state, row in moves.items():
        for target in dict.fromkeys(row):
            letters = (letter for letter, to in zip(alphabet, row, strict=True) if to == target)
            edges[state, target] = as_regex(ranges(span for spans in letters for span in spans))

    def growth(state: int) -> int:
        ins, outs = ([len(w) for e, w in edges.items() if e[side] == state] for side in (1, 0))
        return sum(ins) * (len(outs) - 1) + sum(outs) * (len(ins) - 1)

    costs = {state: growth(state) for state in moves}
    while costs:
        del costs[state := min(costs, key=costs.__getitem__)]
        loop = f"(?:{edges.pop((state, state))})*" if (state, state) in edges else ""
        ways_in = {a: edges.pop((a, b)) for a, b in list(edges) if b == state}
        ways_out = {b: edges.pop((a, b)) for a, b in list(edges) if a == state}
        for a, first in ways_in.items():
            for b, last in ways_out.items():
                way = first + loop + last
                edges[a, b] = f"(?:{edges[a, b]}|{way})" if (a, b) in edges else way
                if len(edges[a, b]) > _MOST_CHARACTERS:
                    raise OverflowError
        costs |= {other: growth(other) for other in (*ways_in, *ways_out) if other in costs}
    return edges.get((start, end), as_regex(()))
