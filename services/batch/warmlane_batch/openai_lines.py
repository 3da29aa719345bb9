"""Parses a line of OpenAI's batch format, and translates its body as the gateway does."""

import time
from collections.abc import Callable, Iterable, Sequence
from http import HTTPStatus
from typing import Any, NamedTuple

import pydantic_core

from warmlane_batch.requests import Failure, Id, Request, check_contents, is_id, read_fields
from warmlane_common.dialects import bodies
from warmlane_common.dialects.errors import HttpError, Json, invalid
from warmlane_common.dialects.openai.chat import ChatChoices
from warmlane_common.dialects.openai.chat_request import ChatRequest
from warmlane_common.dialects.openai.choices import Choices
from warmlane_common.dialects.openai.completion import CompletionChoices, CompletionRequest
from warmlane_common.dialects.openai.embeddings import EmbeddingRequest
from warmlane_common.dialects.openai.options import Options
from warmlane_common.errors import quote
from warmlane_common.files import Line

_OWN_INPUTS = {"prompt", "messages", "inputs"}


class Call(NamedTuple):
    """What a line asks of the router."""

    requests: Sequence[Request]
    body_of: Callable[[Sequence[Any]], Json]  # Takes a response for each request.
    name_of: Callable[[str], str]


class _Envelope(bodies.Fields):
    custom_id: Any
    method: str = "POST"
    url: str
    body: dict[str, Any]


def is_openai(content: bytes | None) -> bool | None:
    """None if the line cannot be read, and so could be of either kind."""
    fields = read_fields(content)
    return None if isinstance(fields, Failure) else _is_envelope(fields)


def begins_as_openai(lines: Iterable[Line]) -> bool:
    kinds = (is_openai(line.content) for line in lines)
    return next((kind for kind in kinds if kind is not None), False)


def custom_id_of(content: bytes | None) -> Id:
    # The search spares a large job of the other kind from parsing every line when it resumes.
    if content and b"custom_id" in content:
        fields = read_fields(content)
        if not isinstance(fields, Failure) and _is_envelope(fields):
            return _custom_id(fields)
    return None


def parse(content: bytes | None) -> tuple[Id, Call | HttpError | Failure]:
    """An HttpError is the endpoint's answer to the body. A Failure is of the line around it."""
    if isinstance(fields := read_fields(content), Failure):
        return None, fields
    custom_id = _custom_id(fields)
    try:
        # Unlike json.loads, this refuses lone surrogates, and nesting too deep for the validators.
        envelope = bodies.check(_Envelope, pydantic_core.from_json(content or b""))
        if custom_id is None:
            raise invalid("custom_id", "should be a string that is not empty, or a whole number")
        translate = _endpoint(envelope)
    except ValueError as error:
        return custom_id, Failure("INVALID_JSON", f"not JSON ({error}).")
    except HttpError as error:
        return custom_id, Failure(error.reason, error.message)
    try:
        call = translate(_with_whole_numbers(envelope.body))
    except HttpError as error:
        return custom_id, error
    for request in call.requests:
        request.batch_priority = True
    return custom_id, call


def _is_envelope(fields: Json) -> bool:
    return bool(fields.keys() & _Envelope.model_fields) and not fields.keys() & _OWN_INPUTS


def _custom_id(fields: Json) -> Id:
    given = fields.get("custom_id")
    return given if is_id(given) and given != "" else None


def _endpoint(envelope: _Envelope) -> Callable[[Json], Call]:
    if envelope.method.upper() != "POST":
        raise invalid("method", f"is {quote(envelope.method)}; it must be POST")
    for url, translate in _ENDPOINTS.items():
        if envelope.url in (url, url.removeprefix("/v1")):  # Azure's files leave the version out.
            return translate
    message = f"url is {quote(envelope.url)}; it must be one of {', '.join(_ENDPOINTS)}."
    raise HttpError(HTTPStatus.NOT_FOUND, "INVALID_URL", message)


def _with_whole_numbers(body: Json) -> Json:
    """A table with a gap in a column of whole numbers exports 20 as 20.0."""
    return {k: int(v) if type(v) is float and v.is_integer() else v for k, v in body.items()}


def _chat(body: Json) -> Call:
    asked = bodies.check(ChatRequest, body)
    check_contents(body["messages"])
    return _generation(asked, ChatChoices(asked, int(time.time())))


def _completion(body: Json) -> Call:
    asked = bodies.check(CompletionRequest, body)
    return _generation(asked, CompletionChoices(asked, int(time.time())))


def _generation(asked: Options, choices: Choices) -> Call:
    if asked.stream:
        raise invalid("stream", "is not supported in a batch. Leave it out, or send false")
    return Call(choices.requests, lambda got: choices.whole(got, got[0].request_id), asked.name_of)


def _embeddings(body: Json) -> Call:
    asked = bodies.check(EmbeddingRequest, body)
    return Call([asked.request()], lambda got: asked.response(got[0]), asked.name_of)


_ENDPOINTS = {
    "/v1/chat/completions": _chat,
    "/v1/completions": _completion,
    "/v1/embeddings": _embeddings,
}
