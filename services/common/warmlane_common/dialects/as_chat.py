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


class AsChat(Basics):
    max_reasoning_tokens: Count | None = None
    chat_template_kwargs: JsonText | None = None

    @functools.cached_property
    def chat(self) -> ChatRequest:
        fields = {name: value for name, value in self._chat_fields().items() if value is not None}
        shared = self.model_dump(include=set(AsChat.model_fields), exclude_unset=True)
        return check(ChatRequest, fields | shared | {"messages": [m for _, m in self._merged]})

    def request(self) -> api.GenerateRequest:
        return self.chat.requests()[0]

    def tokenize_request(self) -> api.TokenizeRequest:
        wanted = api.TokenizeRequest.DESCRIPTOR.fields_by_name
        given = self.request().ListFields()
        return api.TokenizeRequest(**{f.name: value for f, value in given if f.name in wanted})

    def name_of(self, field: str) -> str:
        if message := re.match(r"messages\[(\d+)\]", field):
            return self._merged[int(message[1])][0]
        return super().name_of(field)

    @functools.cached_property
    def _merged(self) -> list[Turn]:
        """These APIs send an assistant's reasoning, texts and calls apart. A chat has one turn."""
        turns: list[Turn] = []
        for place, message in self._turns():
            if not (turns and turns[-1][1]["role"] == message["role"] == "assistant"):
                turns.append((place, {"role": message["role"]}))
            merged = turns[-1][1]
            for name, value in message.items():
                if name in merged and name != "role":
                    merged[name] += value
                else:
                    merged[name] = value
        return turns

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
