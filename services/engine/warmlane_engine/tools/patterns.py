"""The notation of formats: a model's own text, with `$name` and the like in it."""

import functools
import re

PLACEHOLDER = re.compile(r"\$(name|key|id|kind)")
_MATCHES = {"name": r"[\w.-]+", "key": r"[^\s<>=:,\"'(){}\[\]][^<>=:\"\n]*?", "id": r"[\w-]*"}
_PIECE = re.compile(r"<[^>]*>|\[[A-Z_/]+\]|\w+|\S")
_SPACE = re.compile(r"\s*")


def fill(pattern: str, **values: str) -> str:
    return PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), pattern)


@functools.cache
def regex(pattern: str) -> re.Pattern[str]:
    """Allows any white space before each piece of the pattern, and takes none after the last."""
    parts = PLACEHOLDER.split(pattern)
    parts[::2] = ["".join(rf"\s*{re.escape(p)}" for p in _PIECE.findall(t)) for t in parts[::2]]
    parts[1::2] = [rf"\s*(?P<{name}>{_MATCHES.get(name, '[a-z]+')})" for name in parts[1::2]]
    return re.compile("".join(parts))


def skip(text: str, position: int, pattern: str) -> int:
    """Moves past as many of the pattern's leading pieces as the text has there."""
    for piece in _PIECE.findall(pattern):
        if not text.startswith(piece, start := skip_space(text, position)):
            break
        position = start + len(piece)
    return position


def skip_space(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position


def undecided_length(text: str, markers: tuple[str, ...]) -> int:
    """How many of the text's last characters may yet turn out to begin one of the markers."""
    lengths = range(min(len(text), max(map(len, markers), default=0)), 0, -1)
    return next((n for n in lengths if any(m.startswith(text[-n:]) for m in markers)), 0)
