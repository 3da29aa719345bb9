"""A request's prompt or messages, as token ids within the model's limits."""

import bisect
from collections.abc import Sequence

from warmlane.v1.inference_pb2 import GenerateRequest, Message, Model, TokenizeRequest, Tool
from warmlane_common.errors import Reason, RequestError, invalid
from warmlane_engine.input.chat import dialect_of
from warmlane_engine.input.template import ChatTemplate
from warmlane_engine.input.tokenizer import Tokenizer

_SAMPLE_CHARACTERS = 16_384


class Prompts:
    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, model: Model) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._model = model
        self._dialect = dialect_of(template)
        self.call_format = self._dialect.calls

    def tokenize(self, request: GenerateRequest | TokenizeRequest) -> list[int]:
        if request.messages:
            return self._tokenize_chat(request.messages, request.tools)
        return self._tokenizer.encode_raw(request.prompt)

    def fit(self, request: GenerateRequest, tenant_limit: int = 0) -> list[int]:
        """Tokenizes, then refuses a prompt that is too long, or cuts it if the caller asked."""
        model = self._model
        if request.max_new_tokens >= model.max_total_tokens:
            raise invalid(
                f'max_new_tokens is {request.max_new_tokens:,}; model "{model.name}" accepts '
                f"{model.max_total_tokens:,} tokens with the prompt (max_total_tokens). Lower it."
            )
        limit = min(filter(None, (model.max_input_length, tenant_limit, request.max_input_length)))
        room = min(limit, model.max_total_tokens - request.max_new_tokens)
        if not request.truncate and (seen := self._count_past(request, 2 * limit)):
            message = self._explain_excess(request, seen, limit, about="at least ")
            raise RequestError(Reason.PROMPT_TOO_LONG, message)
        ids = self.tokenize(request)
        if len(ids) > room and request.truncate:
            ids = self._drop_turns(request, room) or self._drop_text(request, ids, room)
        if len(ids) > room:
            message = self._explain_excess(request, len(ids), limit)
            raise RequestError(Reason.PROMPT_TOO_LONG, message)
        if not ids:
            raise invalid("prompt holds nothing that the model can read.")
        return ids

    def _count_past(self, request: GenerateRequest, limit: int) -> int:
        """Counts a huge input only until it exceeds `limit`, to refuse it quickly. Else 0."""
        text = request.prompt or "".join(message.content for message in request.messages)
        count = 0
        if len(text) > _SAMPLE_CHARACTERS + 4 * limit:
            for start in range(0, len(text), _SAMPLE_CHARACTERS):
                count += len(self._tokenizer.encode_raw(text[start : start + _SAMPLE_CHARACTERS]))
                if count > limit:
                    return count
        return 0

    def _tokenize_chat(self, messages: Sequence[Message], tools: Sequence[Tool]) -> list[int]:
        variables = self._dialect.variables(messages, tools)
        return self._tokenizer.encode_rendered(self._template.render, variables)

    def _drop_text(self, request: GenerateRequest, ids: list[int], room: int) -> list[int]:
        leading = self._tokenizer.encode_raw("")
        if request.messages or room <= len(leading):
            return ids
        return leading + ids[len(leading) - room :]

    def _drop_turns(self, request: GenerateRequest, room: int) -> list[int]:
        """Keeps the most turns that fit, from a user's turn on, or else the last such turn."""
        messages = request.messages

        def keep_from(start: int) -> list[int]:
            system = [message for message in messages[:start] if message.role == "system"]
            return self._tokenize_chat([*system, *messages[start:]], request.tools)

        starts = [index for index, message in enumerate(messages) if message.role == "user"]
        if not starts:
            return []
        first_fitting = bisect.bisect_left(
            starts, True, hi=len(starts) - 1, key=lambda start: len(keep_from(start)) <= room
        )
        return keep_from(starts[first_fitting])

    def _explain_excess(
        self, request: GenerateRequest, prompt_tokens: int, limit: int, about: str = ""
    ) -> str:
        model = self._model
        if prompt_tokens > limit:
            whose = {
                request.max_input_length: "this request",
                model.max_input_length: f'model "{model.name}"',
            }.get(limit, "your tenant")
            excess = f"; {whose} accepts {limit:,} (max_input_length)"
        else:
            excess = (
                f' and max_new_tokens is {request.max_new_tokens:,}; model "{model.name}" accepts '
                f"{model.max_total_tokens:,} together (max_total_tokens)"
            )
        advice = (
            "Shorten it: truncate never cuts the system message or the last turn."
            if request.truncate
            else "Shorten it or set truncate."
        )
        return f"prompt has {about}{prompt_tokens:,} tokens{excess}. {advice}"
