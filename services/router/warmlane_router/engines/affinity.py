"""Remembers which engines were sent which prefixes, by hashes of their text."""

import hashlib
from collections import OrderedDict
from collections.abc import Hashable, Sequence, Set
from typing import Generic, NamedTuple, TypeVar

from warmlane.v1.inference_pb2 import GenerateRequest
from warmlane_router.admission.estimates import BYTES_PER_TOKEN

Engine = TypeVar("Engine", bound=Hashable)

_SHORTEST_BLOCK_BYTES = 128
_MOST_BLOCKS = 32_768


class Block(NamedTuple):
    digest: bytes  # Of the model's name, and all text up to the block's end.
    tokens: int  # About how many that text has.


def leading_blocks(model: str, request: GenerateRequest) -> list[Block]:
    """Blocks grow with the text, so a megabyte has under 70 and a match is short by 1/9 at most."""
    text = memoryview((request.prompt or _chat_text(request)).encode())
    hashed, blocks, start = hashlib.blake2b(f"{model}\0".encode(), digest_size=8), [], 0
    while (end := start + max(_SHORTEST_BLOCK_BYTES, start // 8)) <= len(text):
        hashed.update(text[start:end])
        blocks.append(Block(hashed.digest(), end // BYTES_PER_TOKEN))
        start = end
    return blocks


def _chat_text(request: GenerateRequest) -> str:
    """With the tools where most templates put them: after the system message."""
    parts = [
        f"\0{message.role}\0{message.content}"
        + "".join(f"\0{call.name}\0{call.arguments}" for call in message.tool_calls)
        for message in request.messages
    ]
    tools = "".join(f"\0{t.name}\0{t.description}\0{t.parameters}" for t in request.tools)
    parts.insert(sum(message.role == "system" for message in request.messages[:1]), tools)
    return "".join(parts)


class Affinity(Generic[Engine]):
    """A guess: engines also evict, and the warmer fills them, without telling us."""

    def __init__(self, most_blocks: int = _MOST_BLOCKS) -> None:
        self._most_blocks = most_blocks
        # By tenant, then by digest, least recently used first: its sightings and its engines.
        self._tables: dict[str, OrderedDict[bytes, tuple[int, tuple[Engine, ...]]]] = {}

    def __len__(self) -> int:
        return sum(map(len, self._tables.values()))

    def hits(self, tenant: str, blocks: Sequence[Block]) -> dict[Engine, int]:
        """The leading tokens that each engine was sent before."""
        table = self._tables.get(tenant, OrderedDict())
        known = [block for block in blocks if block.digest in table]
        return {engine: block.tokens for block in known for engine in table[block.digest][1]}

    def note(self, tenant: str, blocks: Sequence[Block], engine: Engine) -> bool:
        """Records a request. True if it shows that a prefix is one that recurs.

        That is the second sighting of its first block, or the third of its longest known prefix.
        The second of any prefix would not do: every turn of a chat is one.
        """
        if not blocks:
            return False
        table, repeats = self._tables.setdefault(tenant, OrderedDict()), []
        for block in reversed(blocks):  # So that a prefix outlasts its continuations.
            sightings, engines = table.pop(block.digest, (0, ()))
            table[block.digest] = sightings + 1, tuple({*engines, engine})
            if sightings:
                repeats.append(sightings + 1)
        self._trim()
        return bool(repeats) and (repeats[-1] == 2 or repeats[0] == 3)

    def keep_engines(self, engines: Set[Engine]) -> None:
        for tenant, table in list(self._tables.items()):
            for digest, (sightings, holders) in list(table.items()):
                if not (kept := tuple(engine for engine in holders if engine in engines)):
                    del table[digest]
                elif kept != holders:
                    table[digest] = sightings, kept
            if not table:
                del self._tables[tenant]

    def forget(self, tenant: str) -> None:
        self._tables.pop(tenant, None)

    def _trim(self) -> None:
        """The tenant with the most gives way, so that a flood pushes out only its own."""
        while (excess := len(self) - self._most_blocks) > 0:
            tenant, table = max(self._tables.items(), key=lambda item: len(item[1]))
            for _ in range(min(excess, len(table))):
                table.popitem(last=False)
            if not table:
                del self._tables[tenant]
