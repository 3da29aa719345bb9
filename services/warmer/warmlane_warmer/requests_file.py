"""Reads `warming.requests_file`. No message about it quotes a prompt."""

import difflib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf import json_format

from warmlane.v1.inference_pb2 import GenerateRequest
from warmlane_common.config import Config
from warmlane_common.errors import RequestError, UserError, quote
from warmlane_common.json_lines import parse_object
from warmlane_common.requests import CONSTRAINTS, add_system_prompt, check_constraints, check_input
from warmlane_common.text_files import read_text
from warmlane_warmer.tenants import models_behind

MAX_FILE_BYTES = 16 * 2**20
MAX_REQUESTS = 1000
_LISTED_PROBLEMS = 10
# The fields that shape a prompt or a grammar. The others are not checked, and reach no engine.
_WARMING = (
    "prompt",
    "messages",
    "truncate",
    "max_input_length",
    "tools",
    "tool_choice",
    *CONSTRAINTS,
)
_FIELDS = {
    name: field.name
    for field in GenerateRequest.DESCRIPTOR.fields
    for name in (field.name, field.json_name)
}


class Line(NamedTuple):
    number: int
    request: GenerateRequest
    models_by_tenant: dict[str, list[str]]

    def request_of(self, system_prompt: str) -> GenerateRequest:
        """As the router would pass it on."""
        given = self.request.ListFields()
        request = GenerateRequest(**{f.name: value for f, value in given if f.name in _WARMING})
        add_system_prompt(request, system_prompt)
        return request


def read_requests(config: Config) -> tuple[list[Line], list[str]]:
    """The good lines, and what is wrong with the others."""
    if not (path := config.warming.requests_file):
        return [], []
    try:
        text = read_text(Path(path), MAX_FILE_BYTES)
    except UserError as error:
        return [], [f"warming.requests_file: {error}"]
    lines: list[Line] = []
    problems: list[str] = []
    for count, (number, source) in enumerate(_numbered(text)):
        if count == MAX_REQUESTS:
            problems.insert(0, f"{path}: line {number}: the limit is {MAX_REQUESTS:,} requests.")
            break
        try:
            lines.append(_parse(number, source, config))
        except UserError as error:
            problems.append(f"{path}: line {number}: {error}")
    if (unlisted := len(problems) - _LISTED_PROBLEMS) > 1:
        problems[_LISTED_PROBLEMS:] = [f"{path}: {unlisted:,} more lines are bad."]
    return lines, problems


def _numbered(text: str) -> Iterator[tuple[int, str]]:
    # Not splitlines(): JSON allows U+2028 and its kin within a string.
    for number, line in enumerate(text.split("\n"), start=1):
        if line := line.lstrip("\ufeff").rstrip():  # Files that were joined each bring a BOM.
            yield number, line


def _parse(number: int, source: str, config: Config) -> Line:
    fields = parse_object(source)
    tenant = fields.pop("tenant", None)
    request = _to_request(fields)
    _check(request)
    return Line(number, request, _audience(config, tenant, request.model))


def _to_request(fields: dict[str, Any]) -> GenerateRequest:
    request = GenerateRequest()
    for name, value in fields.items():
        if name not in _FIELDS:
            nearest = difflib.get_close_matches(name[:40].lower(), ["tenant", *_FIELDS.values()], 1)
            hint = f" Did you mean {nearest[0]}?" if nearest else ""
            raise UserError(f"{quote(name, 40)} is not a field of a request.{hint}")
        try:
            json_format.ParseDict({name: _with_schemas_as_text(_FIELDS[name], value)}, request)
        # Lone surrogates and huge numbers get past protobuf's own checks.
        except (json_format.ParseError, ValueError, TypeError, OverflowError, SystemError):
            if name == "messages":
                raise UserError('messages should be a list of {"role", "content"} texts.') from None
            raise UserError(f"{name} has a value that GenerateRequest cannot hold.") from None
    return request


def _with_schemas_as_text(name: str, value: Any) -> Any:
    """In a JSON file, people write a schema as an object."""
    if name == "tools" and isinstance(value, list) and all(type(tool) is dict for tool in value):
        return [{key: _with_schemas_as_text(key, v) for key, v in tool.items()} for tool in value]
    is_schema = name in ("json_schema", "parameters") and isinstance(value, dict)
    return json.dumps(value, ensure_ascii=False) if is_schema else value


def _check(request: GenerateRequest) -> None:
    try:
        check_input(request, show=lambda _: "wrong")
        check_constraints(request, show=lambda _: "wrong")
    except RequestError as error:
        raise UserError(str(error)) from None
    if request.max_input_length < 0:
        raise UserError("max_input_length must be 0 or more.")


def _audience(config: Config, tenant: object, name: str) -> dict[str, list[str]]:
    tenants = config.served_tenants
    if tenant is not None:
        if not isinstance(tenant, str):
            raise UserError("tenant should be a string.")
        if tenant not in tenants:
            raise UserError(f"the config has no tenant {quote(tenant)}.")
        tenants = {tenant: tenants[tenant]}
    if name and name not in config.models and name not in config.aliases:
        raise UserError(f"the config has no model {quote(name)}.")
    audience = {}
    for candidate, settings in tenants.items():
        usable = config.usable_names(candidate)
        if (wanted := name or settings.default_model or usable[0]) in usable:
            audience[candidate] = models_behind(config, wanted)
    if not audience:
        who = f'tenant "{tenant}" may not' if tenant else "no tenant may"
        raise UserError(f'{who} use model "{name}".')
    return audience
