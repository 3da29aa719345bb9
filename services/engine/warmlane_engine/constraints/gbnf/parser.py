"""Reads GBNF into a tree for each rule."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from warmlane_engine.constraints.characters import ANY, Ranges, ranges_of

_SPACE = r"(?:\s|#[^\r\n]*+)*+"
_HEAD = rf"([\w-]++){_SPACE}::="
_CHARACTER = r"""\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\[-trn\\"\[\]]|[^\\]"""
_COUNTS = rf"\{{{_SPACE}([0-9]{{1,9}}){_SPACE}(?:(,){_SPACE}([0-9]{{1,9}})?{_SPACE})?\}}"
_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"}


@dataclass(eq=False, frozen=True)
class Node:
    kind: Literal["character", "token", "rule", "sequence", "choice", "repeat"]
    children: tuple["Node", ...] = ()
    text: str = ""  # A rule's name, or a token as Lark writes it.
    ranges: Ranges = ()
    least: int = 0
    most: int | None = None


def is_gbnf(text: str) -> bool:
    return bool(re.match(_SPACE + _HEAD, text))


class Parser:
    """A rule ends where the next begins, so it takes more line breaks than llama.cpp does."""

    def __init__(self, text: str, token_ids: Mapping[str, int], end_ids: Sequence[int]) -> None:
        self._text = text
        self._token_ids = token_ids
        self._end_ids = end_ids
        self._position = 0
        self._used = ["root"]

    def rules(self) -> dict[str, Node]:
        """Raises ValueError."""
        rules = {}
        while not self._take(r"\Z"):
            name = self._expect(_HEAD, "a rule or an item")[1]
            rules[name] = self._choice()
        for name in self._used:
            if name not in rules:
                raise ValueError(f"it has no rule {name}")
        return rules

    def _choice(self) -> Node:
        options = [self._sequence()]
        while self._take(r"\|"):
            options.append(self._sequence())
        return _group("choice", options)

    def _sequence(self) -> Node:
        items = []
        while item := self._item():
            items.append(self._repeats(item))
        return _group("sequence", items)

    def _item(self) -> Node | None:
        if self._take('"'):
            points = []
            while not self._take('"', space=""):
                points.append(self._character())
            characters = [Node("character", ranges=ranges_of([(p, p)])) for p in points]
            return _group("sequence", characters)
        if opening := self._take(r"\[(\^?)"):
            return self._class(negated=bool(opening[1]))
        if self._take(r"\("):
            inner = self._choice()
            self._expect(r"\)", "a closing parenthesis")
            return inner
        if self._take(r"\."):
            return Node("character", ranges=ANY)
        if token := self._take(r"(!?)(<\[([0-9,-]+)\]>|<[^>\s]*>)"):
            return self._token(*token.groups())
        if name := self._take(rf"(?!{_HEAD})(?P<name>[\w-]+)"):
            self._used.append(name["name"])
            return Node("rule", text=name["name"])
        return None

    def _repeats(self, item: Node) -> Node:
        while found := self._take(rf"([*+?])|{_COUNTS}"):
            sign, first, comma, second = found.groups()
            last = second if comma else first
            least, most = _REPEATS[sign] if sign else (int(first), int(last) if last else None)
            if most is not None and most < least:
                raise ValueError(f"it repeats an item at least {least} and at most {most} times")
            item = (
                Node("repeat", (item,), least=least, most=most) if most != 0 else Node("sequence")
            )
        return item

    def _class(self, negated: bool) -> Node:
        spans = []
        while not self._take(r"\]", space=""):
            low = self._character()
            spans.append((low, self._character() if self._take(r"-(?!\])", space="") else low))
        # To llama.cpp, an empty class is empty text.
        return Node("character", ranges=ranges_of(spans, negated)) if spans else Node("sequence")

    def _token(self, negated: str, name: str, ids: str | None) -> Node:
        ids = ids or str(self._token_ids.get(name, ""))
        if negated and not ids:
            raise ValueError(f"!{name} must give the token's id, as in !<[7]>")
        if negated:  # llama.cpp allows an end token only once the grammar is complete.
            ids = "^" + ",".join([ids, *map(str, self._end_ids)])
        return Node("token", text=f"<[{ids}]>" if ids else name)

    def _character(self) -> int:
        text = self._expect(_CHARACTER, "a character or a known escape", space="")[0]
        if len(text) > 2:
            return int(text[2:], 16)
        return ord(_ESCAPES.get(text[1:], text[-1]))

    def _take(self, pattern: str, space: str = _SPACE) -> re.Match[str] | None:
        if found := re.compile(f"{space}(?:{pattern})").match(self._text, self._position):
            self._position = found.end()
        return found

    def _expect(self, pattern: str, what: str, space: str = _SPACE) -> re.Match[str]:
        if found := self._take(pattern, space):
            return found
        self._take("", space)
        line = self._text.count("\n", 0, self._position) + 1
        rest = self._text[self._position :][:20]
        raise ValueError(f"line {line} needs {what} at {repr(rest) if rest else 'its end'}")


def _group(kind: Literal["sequence", "choice"], nodes: list[Node]) -> Node:
    return nodes[0] if len(nodes) == 1 else Node(kind, tuple(nodes))
