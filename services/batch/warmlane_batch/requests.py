"""Parses a line of the input into a request."""

import re
from typing import Any, NamedTuple

from warmlane.v1.inference_pb2 import EmbedRequest, GenerateRequest
from warmlane_batch.input_file import MAX_LINE_BYTES
from warmlane_common.config.units import format_bytes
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
    if content is None:
        limit = format_bytes(MAX_LINE_BYTES)
        return None, Failure(Reason.REQUEST_TOO_LARGE, f"the line is over the limit of {limit}.")
    try:
        fields = parse_object(content)
    except UserError as error:
        return None, Failure("INVALID_JSON", str(error))
    given_id = fields.pop("id", None)
    if type(given_id) not in (str, int, type(None)) or _LONE_SURROGATE.search(str(given_id)):
        return None, Failure(Reason.INVALID_FIELD, "id should be a string or a whole number.")
    return given_id, _to_request(fields)


def _to_request(fields: dict[str, Any]) -> Request | Failure:
    request = EmbedRequest() if "inputs" in fields else GenerateRequest()
    try:
        fill(request, fields, other_names=["id", "inputs"])
    except UserError as error:
        note = " A line with inputs asks for embeddings." if "inputs" in fields else ""
        return Failure(Reason.INVALID_FIELD, f"{error}{note}")
    request.batch_priority = True
    return request
