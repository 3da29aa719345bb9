"""A request's prompt or messages, as token ids within the model's limits."""

import bisect
import functools
import math
from collections.abc import Sequence

from warmlane.v1.inference_pb2 import GenerateRequest, Message, Model, TokenizeRequest, Tool
from warmlane_common.errors import Reason, RequestError, invalid
from warmlane_engine.input.chat import dialect_of
from warmlane_engine.input.template import ChatTemplate
from warmlane_engine.input.tokenizer import Reading, Tokenizer, TooMany


class Prompts:
    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, model: Model) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._model = model
        self._dialect = dialect_of(template)
        self.call_format = self._dialect.calls

    def tokenize(self, request: GenerateRequest | TokenizeRequest) -> list[int]:
        return self._tokenize(request, self._tokenizer.reading())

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
        cuts_text = request.truncate and not request.messages
        reading = self._tokenizer.reading(math.inf if cuts_text else 2 * limit)
        try:
            if request.truncate and request.messages:
                ids = self._drop_turns(request, room, reading)
            else:
                ids = self._tokenize(request, reading)
        except TooMany as seen:
            message = self._explain_excess(request, seen.tokens, limit, about="at least ")
            raise RequestError(Reason.PROMPT_TOO_LONG, message) from None
        if cuts_text and len(ids) > room > len(leading := self._tokenizer.encode_raw("")):
            ids = leading + ids[len(leading) - room :]
        if len(ids) > room:
            message = self._explain_excess(request, len(ids), limit)
            raise RequestError(Reason.PROMPT_TOO_LONG, message)
        if not ids:
            raise invalid("prompt holds nothing that the model can read.")
        return ids

    def _tokenize(self, request: GenerateRequest | TokenizeRequest, reading: Reading) -> list[int]:
        if request.messages:
            return self._tokenize_chat(request.messages, request.tools, reading)
        return self._tokenizer.encode_raw(request.prompt, reading)

    def _tokenize_chat(
        self, messages: Sequence[Message], tools: Sequence[Tool], reading: Reading
    ) -> list[int]:
        variables = self._dialect.variables(messages, tools)
        return self._tokenizer.encode_rendered(self._template.render, variables, reading)

    def _drop_turns(self, request: GenerateRequest, room: int, reading: Reading) -> list[int]:
        """Keeps the most turns that fit, from a user's turn on, or else the last such turn."""
        messages = list(request.messages)
        starts = sorted({0, *(index for index, m in enumerate(messages) if m.role == "user")})

        @functools.cache
        def keep_from(start: int) -> list[int]:
            system = [message for message in messages[:start] if message.role == "system"]
            return self._tokenize_chat([*system, *messages[start:]], request.tools, reading)

        def fits(start: int) -> bool:
            try:
                return len(keep_from(start)) <= room
            except TooMany:
                return False

        if fits(0):
            return keep_from(0)
        if len(least := keep_from(starts[-1])) > room:
            return least
        return keep_from(starts[bisect.bisect_left(starts, True, lo=1, key=fits)])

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
