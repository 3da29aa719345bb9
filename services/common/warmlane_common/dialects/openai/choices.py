"""The parts of a response that chats and completions share: its id, usage and events."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from warmlane.v1 import inference_pb2 as api
from warmlane_common.dialects.errors import Json
from warmlane_common.dialects.openai.options import Options

_REASONS = {
    api.FINISH_REASON_END_OF_TEXT: "stop",
    api.FINISH_REASON_STOP_SEQUENCE: "stop",
    api.FINISH_REASON_TOOL_CALLS: "tool_calls",
}


def finish_reason(finish: api.Finish) -> str:
    return _REASONS.get(finish.reason, "length")


def usage(by_choice: Sequence[api.Usage], n: int) -> Json:
    """A prompt counts once for its `n` choices, and a token is cached only if all had it cached."""
    by_prompt = [by_choice[start : start + n] for start in range(0, len(by_choice), n)]
    prompt_tokens = sum(choices[0].prompt_tokens for choices in by_prompt)
    cached_tokens = sum(min(c.cached_prompt_tokens for c in choices) for choices in by_prompt)
    completion_tokens = sum(choice.generated_tokens for choice in by_choice)
    reasoning_tokens = sum(choice.reasoning_tokens for choice in by_choice)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
    }


class Choices(ABC):
    """The answers to `requests`, written whole or as events."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    event_object: ClassVar[str]

    def __init__(self, options: Options, requests: list[api.GenerateRequest], created: int) -> None:
        self.requests = requests
        self._options = options
        self._created = created
        self._event_head: Json = {}
        self._usages: dict[int, api.Usage] = {}

    def whole(self, answers: Sequence[api.GenerateResponse], request_id: str) -> Json:
        return self._head(self.whole_object, request_id, answers[0].model) | {
            "choices": (self._choice(index, answer) for index, answer in enumerate(answers)),
            "usage": usage([answer.finish.usage for answer in answers], self._options.n),
        }

    def events(self, index: int, chunk: api.GenerateStreamResponse) -> list[Json]:
        with_usage = self._options.stream_options.include_usage
        parts = self._parts(index, chunk)
        if not self._event_head:
            parts = self._opening() + parts
            self._event_head = self._head(self.event_object, chunk.request_id, chunk.model)
            self._event_head |= {"usage": None} if with_usage else {}
        events = [self._event_head | {"choices": [part]} for part in parts]
        if with_usage and chunk.HasField("finish"):
            self._usages[index] = chunk.finish.usage
            if len(self._usages) == len(self.requests):
                total = usage([self._usages[n] for n in sorted(self._usages)], self._options.n)
                events.append(self._event_head | {"choices": [], "usage": total})
        return events

    def _head(self, kind: str, request_id: str, model: str) -> Json:
        name = f"{self.id_prefix}-{request_id}"
        return {"id": name, "object": kind, "created": self._created, "model": model}

    def _opening(self) -> list[Json]:
        return []

    @abstractmethod
    def _choice(self, index: int, answer: api.GenerateResponse) -> Json: ...

    @abstractmethod
    def _parts(self, index: int, chunk: api.GenerateStreamResponse) -> list[Json]:
        """The choice of each event that this chunk becomes."""
