"""The text of prompts, to tell a prefix that many requests share from one conversation."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

Turn = tuple[str, str]
"""A role and its content. A raw prompt is one turn with no role."""


class Origin(NamedTuple):
    turns: tuple[Turn, ...]
    prompt_tokens: int
    tools: tuple[bytes, ...] = ()  # Serialized.

    def continues(self, earlier: "Origin") -> bool:
        """Whether this is the same request again, or a later turn of its conversation."""
        return shared_turns([self, earlier]) == earlier.turns


def shared_turns(origins: list[Origin]) -> tuple[Turn, ...]:
    """The text that all begin with. It may end in the middle of a turn."""
    shared: list[Turn] = []
    for turns in zip(*(origin.turns for origin in origins), strict=False):
        roles, contents = zip(*turns, strict=True)
        if len(set(roles)) > 1:
            break
        if len(set(contents)) > 1:
            first, last = min(contents), max(contents)  # The rest sort between them.
            return *shared, (roles[0], first[: common_length(first, last)])
        shared.append(turns[0])
    return tuple(shared)


def shared_tools(origins: list[Origin]) -> tuple[bytes, ...]:
    """The tools that all list first."""
    first, last = min(o.tools for o in origins), max(o.tools for o in origins)
    return first[: common_length(first, last)]


def common_length(a: Sequence[object], b: Sequence[object]) -> int:
    if a == b:
        return len(a)
    lengths = range(1, min(len(a), len(b)) + 1)
    return bisect.bisect(lengths, False, key=lambda length: a[:length] != b[:length])
