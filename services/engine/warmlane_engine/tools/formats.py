"""How a model writes its calls: `opening`, each call between `head` and `tail`, and `closing`."""

import contextlib
import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from warmlane_engine.tools import patterns
from warmlane_engine.tools.syntaxes import Envelope, Found, Pairs, Syntax
from warmlane_engine.tools.values import Json

_MARKER = re.compile(r"<[^>\s$]*>?|\[[A-Z_]+\]|[^\s$]*")


@dataclass(frozen=True)
class CallFormat:
    label: str
    head: str = ""
    syntax: Syntax = Envelope()  # noqa: RUF009
    tail: str = ""
    opening: str = ""
    separator: str = ""
    closing: str = ""
    other_heads: tuple[str, ...] = ()  # Models write these too.

    @property
    def heads(self) -> tuple[str, ...]:
        return self.head, *self.other_heads

    @property
    def markup(self) -> str:
        pairs = self.syntax[:4] if isinstance(self.syntax, Pairs) else ()
        return "".join([self.opening, *self.heads, *pairs, self.tail, self.separator, self.closing])

    @functools.cached_property
    def markers(self) -> dict[str, str]:
        """What the first call begins with, and all up to its arguments. It is "" for bare JSON."""
        markers: dict[str, str] = {}
        for start in (self.opening + head for head in self.heads):
            first = _MARKER.match(start.lstrip())
            # Where there are several heads, their first piece begins other things too.
            marker = start.partition("$")[0].strip() if self.other_heads else first and first[0]
            markers.setdefault(marker or "", start)
        return markers

    def read(self, text: str, start: int, schemas: Mapping[str, Json]) -> tuple[list[Found], int]:
        """The calls of these tools that follow each other from `start` on, and where they end."""
        calls: list[Found] = []
        position = patterns.skip(text, start, self.opening)
        while call := self._read_call(text, position, schemas):
            calls.append(call)
            position = patterns.skip(text, call.end, self.separator)
        return calls, patterns.skip(text, calls[-1].end, self.closing) if calls else start

    def write(self, calls: Sequence[tuple[str, Json]]) -> str:
        written = (
            patterns.fill(self.head, name=name, id=str(number))
            + self.syntax.write(name, arguments)
            + self.tail
            for number, (name, arguments) in enumerate(calls)
        )
        return self.opening + self.separator.join(written) + self.closing

    def _read_call(self, text: str, position: int, schemas: Mapping[str, Json]) -> Found | None:
        for head in filter(None, (patterns.regex(h).match(text, position) for h in self.heads)):
            with contextlib.suppress(ValueError, RecursionError):
                call = self.syntax.read(text, head.end(), head.groupdict().get("name", ""), schemas)
                end = patterns.skip(text, call.end, self.tail)
                if call.name in schemas and (end > call.end or self._needs_no_tail(text, end)):
                    return call._replace(end=end)
        return None

    def _needs_no_tail(self, text: str, end: int) -> bool:
        """JSON shows its own end, unless other text follows it. Pairs may have been cut off."""
        if isinstance(self.syntax, Pairs):
            return False
        start = patterns.skip_space(text, end)
        return not self.tail or start == len(text) or text.startswith(tuple(self.markers), start)
