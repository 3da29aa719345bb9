"""A request of another chat API. It is reworded as a chat completion, and translated as one."""

import functools
import re
from abc import abstractmethod
from collections.abc import Iterable

from warmlane.v1 import inference_pb2 as api
from warmlane_common.dialects.bodies import Count, JsonText, check
from warmlane_common.dialects.errors import Json
from warmlane_common.dialects.openai.chat_request import ChatRequest
from warmlane_common.dialects.openai.options import Basics

Turn = tuple[str, Json]  # Where it begins in the caller's request, and a chat's message.


class _Chat:
    """These APIs send an assistant's reasoning, texts and calls apart. A chat has one turn."""

    def __init__(self) -> None:
        self.messages: list[Json] = []
        self.places: dict[str, str] = {}  # Where the caller's request has each message and call.

    def add(self, place: str, message: Json) -> None:
        if not (self.ends_with_assistant and message["role"] == "assistant"):
            self.places[f"messages[{len(self.messages)}]"] = place
            self.messages.append({"role": message["role"]})
        merged = self.messages[-1]
        if "tool_calls" in message:
            number = len(merged.get("tool_calls", ()))
            self.places[f"messages[{len(self.messages) - 1}].tool_calls[{number}]"] = place
        for name, value in message.items():
            if name in merged and name != "role":
                merged[name] += value
            else:
                merged[name] = value

    @property
    def ends_with_assistant(self) -> bool:
        return bool(self.messages) and self.messages[-1]["role"] == "assistant"


class AsChat(Basics):
    max_reasoning_tokens: Count | None = None
    chat_template_kwargs: JsonText | None = None

    @functools.cached_property
    def chat(self) -> ChatRequest:
        fields = {name: value for name, value in self._chat_fields().items() if value is not None}
        shared = self.model_dump(include=set(AsChat.model_fields), exclude_unset=True)
        return check(ChatRequest, fields | shared | {"messages": self._merged.messages})

    def request(self) -> api.GenerateRequest:
        return self.chat.requests()[0]

    def tokenize_request(self) -> api.TokenizeRequest:
        wanted = api.TokenizeRequest.DESCRIPTOR.fields_by_name
        given = self.request().ListFields()
        return api.TokenizeRequest(**{f.name: value for f, value in given if f.name in wanted})

    def name_of(self, field: str) -> str:
        if turn := re.match(r"messages\[\d+\](\.tool_calls\[\d+\])?", field):
            field = self._merged.places.get(turn[0], turn[0]) + field[turn.end() :]
        return super().name_of(field)

    @functools.cached_property
    def _merged(self) -> _Chat:
        chat = _Chat()
        for place, message in self._turns():
            chat.add(place, message)
        return chat

    @abstractmethod
    def _turns(self) -> Iterable[Turn]:
        """Each message's `content` is a list of parts."""

    @abstractmethod
    def _chat_fields(self) -> Json:
        """Its own parameters but the messages, as a chat completion names them."""


def said(role: str, texts: Iterable[str]) -> Json:
    return {"role": role, "content": [{"text": text} for text in texts]}


def thought(text: str) -> Json:
    return {"role": "assistant", "reasoning": text}


def called(call_id: str, name: str, arguments: str) -> Json:
    call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


def returned(call_id: str, texts: Iterable[str]) -> Json:
    return said("tool", texts) | {"tool_call_id": call_id}
