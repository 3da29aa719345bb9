"""An answer as a series of blocks (reasoning, text, calls), which open, grow and close in turn."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from warmlane.v1 import inference_pb2 as api
from warmlane_common.dialects.as_chat import AsChat
from warmlane_common.dialects.errors import Json

Kind = Literal["reasoning", "text", "call"]
Chunk = api.GenerateStreamResponse | api.GenerateResponse


@dataclass
class Block:
    index: int
    kind: Kind
    call: api.ToolCall = field(default_factory=api.ToolCall)
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.parts)


class Blocks(ABC):
    """The answer to `request`, written whole or as events."""

    def __init__(self, asked: AsChat) -> None:
        self.request = asked.request()
        self._chat = asked.chat
        self._request_id = self._model = ""
        self._blocks: list[Block] = []
        self._finish: api.Finish | None = None

    def whole(self, answer: api.GenerateResponse) -> Json:
        self.events(0, answer)
        return self._snapshot()

    def events(self, _: int, chunk: Chunk) -> list[Json]:
        return list(self._follow(chunk))

    def failure(self, error: Json) -> Json:
        """The last event of a stream that breaks off, from the body that reports the error."""
        return error

    def _follow(self, chunk: Chunk) -> Iterator[Json]:
        if chunk.request_id:
            self._request_id, self._model = chunk.request_id, chunk.model
            yield from self._begin()
        if chunk.reasoning:
            yield from self._add("reasoning", chunk.reasoning)
        ends, calls = chunk.HasField("finish"), self._chat.wanted_calls(chunk.tool_calls)
        is_empty = ends and not (calls or self._blocks)  # Callers count on a first block.
        if chunk.text or is_empty:
            yield from self._add("text", chunk.text)
        for call in calls:
            yield from self._add("call", call.arguments, call)
        if ends:
            self._finish = chunk.finish
            yield from self._close(self._blocks[-1])
            yield from self._end()

    def _add(self, kind: Kind, text: str, call: api.ToolCall | None = None) -> Iterator[Json]:
        last = self._blocks[-1] if self._blocks else None
        if call or not last or last.kind != kind:
            yield from self._close(last) if last else ()
            self._blocks.append(last := Block(len(self._blocks), kind, call or api.ToolCall()))
            yield from self._open(last)
        last.parts.append(text)
        yield self._delta(last, text)

    @abstractmethod
    def _snapshot(self) -> Json:
        """The whole response, as far as it has come."""

    @abstractmethod
    def _begin(self) -> Iterable[Json]: ...

    @abstractmethod
    def _open(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def _delta(self, block: Block, text: str) -> Json: ...

    @abstractmethod
    def _close(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def _end(self) -> Iterable[Json]: ...
