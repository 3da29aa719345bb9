"""Parses a line of warmlane's own kind, and holds the rules that both kinds share."""

import re
from typing import Any, NamedTuple

from warmlane.v1.inference_pb2 import EmbedRequest, GenerateRequest
from warmlane_batch.input_file import MAX_LINE_BYTES
from warmlane_common.config.units import format_bytes
from warmlane_common.dialects.errors import HttpError, invalid
from warmlane_common.errors import Reason, UserError
from warmlane_common.files import parse_object
from warmlane_common.proto_json import fill

_LONE_SURROGATE = re.compile("[\ud800-\udfff]")  # Tools such as jq cannot read one.

Id = str | int | None
Request = GenerateRequest | EmbedRequest


class Failure(NamedTuple):
    reason: str
    message: str


def parse(content: bytes | None) -> tuple[Id, Request | Failure]:
    """Checks names and types only. The router checks the values and the size."""
    if isinstance(fields := read_fields(content), Failure):
        return None, fields
    if not is_id(given_id := fields.pop("id", None)):
        return None, Failure(Reason.INVALID_FIELD, "id should be a string or a whole number.")
    return given_id, _to_request(fields)


def read_fields(content: bytes | None) -> dict[str, Any] | Failure:
    if content is None:
        limit = format_bytes(MAX_LINE_BYTES)
        return Failure(Reason.REQUEST_TOO_LARGE, f"the line is over the limit of {limit}.")
    try:
        return parse_object(content)
    except UserError as error:
        return Failure("INVALID_JSON", str(error))


def is_id(value: object) -> bool:
    return type(value) in (str, int, type(None)) and not _LONE_SURROGATE.search(str(value))


def check_contents(messages: list[dict[str, Any]]) -> None:
    """An empty cell of a table becomes a null, for which the model would make an answer up."""
    for index, message in enumerate(messages):
        calls = message.get("tool_calls") or message.get("toolCalls")
        is_absent = message.get("content") in (None, [])
        if is_absent and not (calls and message.get("role") == "assistant"):
            raise invalid(f"messages[{index}].content", "is required")


def _to_request(fields: dict[str, Any]) -> Request | Failure:
    request = EmbedRequest() if "inputs" in fields else GenerateRequest()
    try:
        fill(request, fields, other_names=["id", "inputs"])
        check_contents(fields.get("messages", []))
    except UserError as error:
        return Failure(Reason.INVALID_FIELD, f"{error}{_note(fields)}")
    except HttpError as error:
        return Failure(error.reason, error.message)
    request.batch_priority = True
    return request


def _note(fields: dict[str, Any]) -> str:
    if "custom_id" in fields:
        return " A line of OpenAI's has its request in body, beside custom_id and url."
    return " A line with inputs asks for embeddings." if "inputs" in fields else ""
