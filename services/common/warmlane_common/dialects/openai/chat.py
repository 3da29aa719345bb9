"""A chat completion's choices."""

from collections.abc import Sequence

from warmlane.v1 import inference_pb2 as api
from warmlane_common.dialects.answer_format import unenforced
from warmlane_common.dialects.errors import Json
from warmlane_common.dialects.logprobs import logprob, shown_bytes
from warmlane_common.dialects.openai.chat_request import ChatRequest
from warmlane_common.dialects.openai.choices import Choices, finish_reason


class ChatChoices(Choices):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    event_object = "chat.completion.chunk"

    def __init__(self, asked: ChatRequest, created: int) -> None:
        super().__init__(asked, asked.requests(), created)
        self._asked = asked

    def _choice(self, index: int, answer: api.GenerateResponse) -> Json:
        message: Json = {"role": "assistant", "content": answer.text, "refusal": None}
        if answer.reasoning:
            message["reasoning_content"] = answer.reasoning
        if calls := self._calls(answer.tool_calls):
            message |= {"content": answer.text or None, "tool_calls": calls}
        return {
            "index": index,
            "message": message,
            "logprobs": self._logprobs(answer.tokens),
            "finish_reason": finish_reason(answer.finish),
            **unenforced(answer.finish, self._asked),
        }

    def _opening(self) -> list[Json]:
        """Announces the choices in order, since the official client fails on any other."""
        return [_part(n, {"role": "assistant", "content": ""}) for n in range(len(self.requests))]

    def _parts(self, index: int, chunk: api.GenerateStreamResponse) -> list[Json]:
        parts = []
        if chunk.reasoning:
            parts.append(_part(index, {"reasoning_content": chunk.reasoning}))
        logprobs = self._logprobs(chunk.tokens)
        if chunk.text or (logprobs and logprobs["content"]):
            parts.append(_part(index, {"content": chunk.text}, logprobs))
        if chunk.HasField("finish"):
            for number, call in enumerate(self._calls(chunk.tool_calls)):
                parts.append(_part(index, {"tool_calls": [{"index": number, **call}]}))
            last = _part(index, {}, reason=finish_reason(chunk.finish))
            parts.append(last | unenforced(chunk.finish, self._asked))
        return parts

    def _calls(self, calls: Sequence[api.ToolCall]) -> list[Json]:
        return [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            for call in self._asked.wanted_calls(calls)
        ]

    def _logprobs(self, tokens: Sequence[api.Token]) -> Json | None:
        if not self._asked.logprobs:
            return None
        content = [
            _scored(token) | {"top_logprobs": [_scored(other) for other in token.alternatives]}
            for token in tokens
            if not (token.control or token.reasoning)
        ]
        return {"content": content, "refusal": None}


def _part(index: int, delta: Json, logprobs: Json | None = None, reason: str | None = None) -> Json:
    return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}


def _scored(token: api.Token | api.Alternative) -> Json:
    return {"token": token.text, "logprob": logprob(token), "bytes": list(shown_bytes(token))}
