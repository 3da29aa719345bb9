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
    digest: bytes  # A hash of the model's name and digest, and all text to the block's end.
    tokens: int  # The estimated length of that text.


def leading_blocks(model: str, request: GenerateRequest) -> list[Block]:
    """Splits the request's text into blocks of growing size.

    A megabyte makes fewer than 70 blocks, and a match is underestimated by a ninth at most.
    """
    text = memoryview((request.prompt or _chat_text(request)).encode())
    hashed, blocks, start = hashlib.blake2b(f"{model}\0".encode(), digest_size=8), [], 0
    while (end := start + max(_SHORTEST_BLOCK_BYTES, start // 8)) <= len(text):
        hashed.update(text[start:end])
        blocks.append(Block(hashed.digest(), end // BYTES_PER_TOKEN))
        start = end
    return blocks


def _chat_text(request: GenerateRequest) -> str:
    """Joins a chat into one text, with its tools after the system message, as in most templates."""
    parts = [
        f"\0{message.role}\0{message.content}"
        + "".join(f"\0{call.name}\0{call.arguments}" for call in message.tool_calls)
        for message in request.messages
    ]
    tools = "".join(f"\0{t.name}\0{t.description}\0{t.parameters}" for t in request.tools)
    parts.insert(sum(message.role == "system" for message in request.messages[:1]), tools)
    return "".join(parts)


class Affinity(Generic[Engine]):
    """Only a guess: engines evict prefixes and the warmer adds some, without telling the router."""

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
        """Records a request, and returns whether it shows that a prefix recurs.

        A prefix recurs on the second sighting of its first block, or the third sighting of the
        longest known prefix. Two would not do there, since every chat turn repeats the last one.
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
        """Evicts from the tenant with the most blocks, so a flood cannot evict other tenants'."""
        while (excess := len(self) - self._most_blocks) > 0:
            tenant, table = max(self._tables.items(), key=lambda item: len(item[1]))
            for _ in range(min(excess, len(table))):
                table.popitem(last=False)
            if not table:
                del self._tables[tenant]
