"""A request's prompt or messages, as token ids within the model's limits."""

import bisect
import functools
import math
from typing import NamedTuple

from warmlane.v1.inference_pb2 import GenerateRequest, Model
from warmlane_common.errors import Reason, RequestError, invalid
from warmlane_engine.input.chats import Chats, Request
from warmlane_engine.input.conversation import Turns
from warmlane_engine.input.tokenizer import Reading, TooMany
from warmlane_engine.tools.thinking import Phase


class Prompt(NamedTuple):
    ids: list[int]
    phase: Phase | None = None  # In which the model goes on from a chat.


class Prompts:
    def __init__(self, chats: Chats, model: Model) -> None:
        self._chats = chats
        self._tokenizer = chats.tokenizer
        self._model = model

    def tokenize(self, request: Request) -> list[int]:
        return self._tokenize(request, self._tokenizer.reading()).ids

    def fit(self, request: GenerateRequest, tenant_limit: int = 0) -> Prompt:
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
                ids, phase = self._drop_turns(request, room, reading)
            else:
                ids, phase = self._tokenize(request, reading)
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
        return Prompt(ids, phase)

    def _tokenize(self, request: Request, reading: Reading) -> Prompt:
        if request.messages:
            return self._tokenize_chat(request, self._chats.turns(request.messages), reading)
        return Prompt(self._tokenizer.encode_raw(request.prompt, reading))

    def _tokenize_chat(self, request: Request, turns: Turns, reading: Reading) -> Prompt:
        text, phase = self._chats.render(request, turns)
        return Prompt(self._tokenizer.encode_rendered(text, reading), phase)

    def _drop_turns(self, request: GenerateRequest, room: int, reading: Reading) -> Prompt:
        """Keeps the most turns that fit, from a user's turn on, or else the last such turn."""
        turns = self._chats.turns(request.messages)
        starts = sorted({0, *(index for index, turn in enumerate(turns) if turn.role == "user")})

        @functools.cache
        def keep_from(start: int) -> Prompt:
            system = [turn for turn in turns[:start] if turn.role == "system"]
            return self._tokenize_chat(request, [*system, *turns[start:]], reading)

        def fits(start: int) -> bool:
            try:
                return len(keep_from(start).ids) <= room
            except TooMany:
                return False

        if fits(0):
            return keep_from(0)
        if len((least := keep_from(starts[-1])).ids) > room:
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
