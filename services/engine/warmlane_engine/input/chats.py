"""A request's messages, tools and switches, as the text of its prompt."""

import json
from collections.abc import Sequence
from pathlib import Path

from warmlane.v1.inference_pb2 import GenerateRequest, Message, TokenizeRequest
from warmlane_common.errors import UserError
from warmlane_common.files import read_text
from warmlane_engine.backend.vocabulary import Vocabulary
from warmlane_engine.input import probe
from warmlane_engine.input.conversation import Turns, turn_of
from warmlane_engine.input.dialect import Dialect
from warmlane_engine.input.template import ChatTemplate
from warmlane_engine.input.tokenizer import Tokenizer
from warmlane_engine.tools.thinking import Phase
from warmlane_engine.tools.values import Json, parameters_of

Request = GenerateRequest | TokenizeRequest


class Chats:
    def __init__(
        self, vocabulary: Vocabulary, source: str | None = None, options: Json | None = None
    ) -> None:
        """`source` replaces the model's templates. `options` are defaults for their variables."""
        special = {*vocabulary.control_tokens, *vocabulary.user_ids}

        def dialect(text: str | None) -> Dialect:
            template = ChatTemplate(text, vocabulary.bos_text, vocabulary.eos_text)
            return probe.dialect_of(template, special)

        self.plain = dialect(source or vocabulary.chat_template)
        has_own = vocabulary.tool_use_template and not source
        self.with_tools = dialect(vocabulary.tool_use_template) if has_own else self.plain
        self.thinking = probe.thinking_of(self.plain, special)
        self.markup = self.with_tools.calls.markup + (self.thinking.markup if self.thinking else "")
        sources = self.plain.template.source + self.with_tools.template.source
        separators = self.thinking[:2] if self.thinking else ()
        switches = self.plain.template.switches | self.with_tools.template.switches
        self.tokenizer = Tokenizer(vocabulary, self.markup + sources, separators, switches)
        self._options = options or {}

    def turns(self, messages: Sequence[Message]) -> Turns:
        return [turn_of(message, self.thinking, self.tokenizer.escape) for message in messages]

    def render(self, request: Request, turns: Turns) -> tuple[str, Phase]:
        """Returns the prompt, and the phase in which the model goes on from it."""
        tools = [
            {"name": tool.name, "description": tool.description, "parameters": parameters_of(tool)}
            for tool in request.tools
        ]
        described = [{"type": "function", "function": self.tokenizer.escape(t)} for t in tools]
        dialect, options = self.with_tools if tools else self.plain, self._options_for(request)
        begun = turns[-1] if request.continue_final_message else None
        text = dialect.render(turns[:-1] if begun else turns, described, options)
        if not (thinking := self.thinking):
            return text + (begun.content if begun else ""), Phase.ANSWER
        phase = thinking.phase_after(text)
        # Not every template has a switch. A model whose answer has a lead always reasons first.
        reasons = phase is Phase.REASONING or (phase is Phase.START and thinking.lead)
        if not begun and reasons and request.reasoning_effort == "none":
            closed = thinking.opens * (phase is Phase.START) + thinking.closes + thinking.bridge
            return text + closed, Phase.ANSWER
        if not begun:
            return text, phase
        if phase is Phase.REASONING or (begun.reasoning and phase is Phase.START):
            text += thinking.opens * (phase is Phase.START) + begun.reasoning
            if not begun.content:
                return text, Phase.REASONING
            text += thinking.closes + thinking.bridge
        return text + thinking.lead + begun.content, Phase.ANSWER

    def _options_for(self, request: Request) -> Json:
        options = dict(self._options)
        if effort := request.reasoning_effort:
            thinks = effort != "none"
            options |= {"enable_thinking": thinks, "thinking": thinks}
            options["reasoning_effort"] = effort if thinks else "low"  # Few templates know "none".
        own: Json = self.tokenizer.escape(json.loads(request.chat_template_kwargs or "{}"))
        return options | own


def read_template(path: str | None) -> str | None:
    if path is None:
        return None
    if not (source := read_text(Path(path))).strip():
        raise UserError(f"{path} is empty.")
    if problem := ChatTemplate(source, "", "").problem:
        raise UserError(f"{path}: {problem}.")
    if "messages" not in source:
        raise UserError(f"{path} is no chat template: it never uses `messages`.")
    return source
