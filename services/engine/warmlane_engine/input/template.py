"""A model's chat template, run in Jinja's sandbox with what Hugging Face gives templates."""

import json
import re
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment

from warmlane_common.errors import Reason, RequestError, quote

Json = dict[str, Any]

_DELETION = re.compile(r"""replace\(\s*(["'])([^"'\\]{2,})\1\s*,\s*(?:''|"")""")


class ChatTemplate:
    """A model whose template is missing or broken still serves raw prompts."""

    def __init__(self, source: str | None, bos_token: str, eos_token: str) -> None:
        environment = SandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlock]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            raise_exception=_raise_exception,
            strftime_now=lambda pattern: datetime.now().strftime(pattern),
            bos_token=bos_token,
            eos_token=eos_token,
        )
        self.source = source or ""
        self.switches = {match[2] for match in _DELETION.finditer(self.source)}  # As "/no_think".
        self._template: jinja2.Template | None = None
        self.problem = "" if source else "this model has no chat template"
        if source:
            try:
                self._template = environment.from_string(source)
            except jinja2.TemplateSyntaxError as error:
                self.problem = f"this model's chat template is broken ({quote(str(error))})"

    def render(
        self, messages: list[Json], tools: list[Json] | None = None, options: Json | None = None
    ) -> str:
        """The template may change the lists that it is given, as Kimi's do."""
        if self._template is None:
            raise RequestError(Reason.TEMPLATE_REFUSED, f"{self.problem}. Send a prompt instead.")
        try:
            return self._template.render(
                options or {}, messages=messages, add_generation_prompt=True, tools=tools
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise RequestError(
                Reason.TEMPLATE_REFUSED,
                f"the model's chat template refused these messages: {quote(str(error), 300)}",
            ) from error


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it is only its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike Jinja's own filter, this one neither escapes HTML nor sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
