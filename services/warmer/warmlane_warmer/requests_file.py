"""Reads `warming.requests_file`. No message about it quotes a prompt."""

from pathlib import Path
from typing import NamedTuple

from warmlane.v1.inference_pb2 import GenerateRequest
from warmlane_common.config.schema import Config, TenantSettings
from warmlane_common.errors import RequestError, UserError, quote
from warmlane_common.files import parse_object, read_lines
from warmlane_common.proto_json import fill
from warmlane_common.requests import (
    CONSTRAINTS,
    SystemPrompt,
    check_constraints,
    check_input,
    check_items,
    check_size,
)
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


class Line(NamedTuple):
    number: int
    request: GenerateRequest
    models_by_tenant: dict[str, list[str]]

    def request_of(self, tenant: TenantSettings) -> GenerateRequest:
        """As the router would pass it on."""
        given = self.request.ListFields()
        request = GenerateRequest(**{f.name: value for f, value in given if f.name in _WARMING})
        SystemPrompt(tenant.system_prompt, tenant.prepend_system_prompt).add_to(request)
        return request


def read_requests(config: Config) -> tuple[list[Line], list[str]]:
    """The good lines, and what is wrong with the others."""
    if not (path := config.warming.requests_file):
        return [], []
    try:
        sources = read_lines(Path(path), MAX_FILE_BYTES)
    except UserError as error:
        return [], [f"warming.requests_file: {error}"]
    lines: list[Line] = []
    problems: list[str] = []
    for count, (number, source) in enumerate(sources):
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


def _parse(number: int, source: bytes, config: Config) -> Line:
    fields = parse_object(source)
    tenant = fields.pop("tenant", None)
    request = GenerateRequest()
    fill(request, fields, other_names=["tenant"])
    _check(request)
    return Line(number, request, _audience(config, tenant, request.model))


def _check(request: GenerateRequest) -> None:
    try:
        check_size(request.ByteSize())
        check_items(request)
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
