"""The output's format. Users keep these files: add fields freely, and change none."""

import json
import re
import uuid
from collections.abc import Sequence
from enum import StrEnum
from http import HTTPStatus
from typing import NamedTuple

import pydantic_core
from google.protobuf.json_format import MessageToDict

from warmlane.v1.inference_pb2 import FINISH_REASON_TIME_LIMIT, EmbedResponse, GenerateResponse
from warmlane_batch.input_file import digest_of
from warmlane_batch.requests import Failure, Id
from warmlane_common.dialects.errors import HttpError, Json, as_openai
from warmlane_common.errors import UserError
from warmlane_common.files import Line

OWN_VERSION = 1
OPENAI_VERSION = 2  # A reader of version 1 would take its null error for a failure.
_OPENINGS = [b'{"version":%d,"line":0,"line_digest":"' % v for v in (OWN_VERSION, OPENAI_VERSION)]

Response = GenerateResponse | EmbedResponse


class Outcome(StrEnum):
    ANSWERED = "answered"
    CUT = "cut"  # By the tenant's max_runtime.
    FAILED = "failed"


class Receipt(NamedTuple):
    """The parts of a record that are needed to resume a job."""

    line: int
    digest: str
    outcome: str
    offset: int  # In the output.


def record_of(line: Line, given_id: Id, result: Response | Failure) -> Json:
    record = _head(OWN_VERSION, line) | {"id": given_id}
    if isinstance(result, Failure):
        return record | {"error": result._asdict()}
    return record | {"response": _fields(result)}


def openai_answer(line: Line, custom_id: Id, body: Json, responses: Sequence[Response]) -> Json:
    response = _http_response(HTTPStatus.OK, responses[0].request_id, body)
    record = _openai_head(line, custom_id) | {"response": response, "error": None}
    reasons = [each.finish.reason for each in responses if isinstance(each, GenerateResponse)]
    # The body's finish_reason is "length" for max_tokens too.
    return record | ({"cut_by_max_runtime": True} if FINISH_REASON_TIME_LIMIT in reasons else {})


def openai_error(line: Line, custom_id: Id, cause: HttpError | Failure) -> Json:
    """OpenAI keeps failures in a second file. Here each has an `error`, to set it apart."""
    response, error = None, {"code": cause.reason.lower(), "message": cause.message}
    if isinstance(cause, HttpError):
        status, body = as_openai(cause)
        response = _http_response(status, cause.request_id, body)
        error = {name: body["error"][name] for name in error}
    return _openai_head(line, custom_id) | {"response": response, "error": error}


def outcome_of(record: Json) -> Outcome:
    if record.get("error") is not None:
        return Outcome.FAILED
    reason = record["response"].get("finish", {}).get("reason")
    cut = reason == "FINISH_REASON_TIME_LIMIT" or record.get("cut_by_max_runtime")
    return Outcome.CUT if cut else Outcome.ANSWERED


def encode(record: Json) -> bytes:
    """The iterators in a body of OpenAI's become arrays."""
    return pydantic_core.to_json(record, inf_nan_mode="null") + b"\n"


def decode(content: bytes, offset: int) -> Receipt | None:
    """Returns None if the line is not a whole record."""
    try:
        record = json.loads(content.decode())
        version, line, digest = record["version"], record["line"], record["line_digest"]
        if version > OPENAI_VERSION:
            raise UserError("it was written by a newer warmlane.")
        if type(line) is not int or not 0 < line < 2**63 or not digest.isalnum():
            return None
        return Receipt(line, digest, outcome_of(record).value, offset)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None


def is_torn(last_line: bytes) -> bool:
    """Whether the line could be the start of a record whose writing was interrupted."""
    opening = re.sub(rb'"line":\d+', b'"line":0', last_line[:100], count=1)
    return any(known.startswith(opening[: len(known)]) for known in _OPENINGS)


def _head(version: int, line: Line) -> Json:
    return {"version": version, "line": line.number, "line_digest": digest_of(line)}


def _openai_head(line: Line, custom_id: Id) -> Json:
    names = {"id": f"batch_req_{uuid.uuid4().hex}", "custom_id": custom_id}
    return _head(OPENAI_VERSION, line) | names


def _http_response(status: int, request_id: str, body: Json) -> Json:
    return {"status_code": int(status), "request_id": request_id, "body": body}


def _fields(response: Response) -> Json:
    if isinstance(response, GenerateResponse):
        fields, on_request = _as_json(response), ("tokens", "prompt_tokens")
        return {name: value for name, value in fields.items() if value or name not in on_request}
    # Nine digits keep a 32-bit float exact. Protobuf's search for the fewest is far slower.
    vectors = [{"values": [float(f"{v:.9g}") for v in e.values]} for e in response.embeddings]
    rest = EmbedResponse()
    rest.CopyFrom(response)
    rest.ClearField("embeddings")
    return _as_json(rest) | {"embeddings": vectors}


def _as_json(response: Response) -> Json:
    return MessageToDict(
        response, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )
