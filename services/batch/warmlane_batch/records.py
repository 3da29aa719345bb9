"""The output's format. Users keep these files: add fields freely, and change none."""

import json
import re
from enum import StrEnum
from typing import Any, NamedTuple

from google.protobuf.json_format import MessageToDict

from warmlane.v1.inference_pb2 import EmbedResponse, GenerateResponse
from warmlane_batch.input_file import digest_of
from warmlane_batch.requests import Failure, Id
from warmlane_common.errors import UserError
from warmlane_common.files import Line

VERSION = 1
_OPENING = b'{"version":%d,"line":0,"line_digest":"' % VERSION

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


def record_of(line: Line, given_id: Id, result: Response | Failure) -> dict[str, Any]:
    record = {
        "version": VERSION,
        "line": line.number,
        "line_digest": digest_of(line),
        "id": given_id,
    }
    if isinstance(result, Failure):
        return record | {"error": result._asdict()}
    return record | {"response": _fields(result)}


def outcome_of(record: dict[str, Any]) -> Outcome:
    if "error" in record:
        return Outcome.FAILED
    cut = record["response"].get("finish", {}).get("reason") == "FINISH_REASON_TIME_LIMIT"
    return Outcome.CUT if cut else Outcome.ANSWERED


def encode(record: dict[str, Any]) -> bytes:
    text = json.dumps(record, ensure_ascii=False, separators=(",", ":"))
    return f"{text}\n".encode()


def decode(content: bytes, offset: int) -> Receipt | None:
    """Returns None if the line is not a whole record."""
    try:
        record = json.loads(content.decode())
        version, line, digest = record["version"], record["line"], record["line_digest"]
        if version > VERSION:
            raise UserError("it was written by a newer warmlane.")
        if type(line) is not int or not 0 < line < 2**63 or not digest.isalnum():
            return None
        return Receipt(line, digest, outcome_of(record).value, offset)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None


def is_torn(last_line: bytes) -> bool:
    """Whether the line could be the start of a record whose writing was interrupted."""
    opening = re.sub(rb'"line":\d+', b'"line":0', last_line[:100], count=1)
    return _OPENING.startswith(opening[: len(_OPENING)])


def _fields(response: Response) -> dict[str, Any]:
    if isinstance(response, GenerateResponse):
        fields = _as_json(response)
        return {name: value for name, value in fields.items() if value or name != "tokens"}
    # Nine digits keep a 32-bit float exact. Protobuf's search for the fewest is far slower.
    vectors = [{"values": [float(f"{v:.9g}") for v in e.values]} for e in response.embeddings]
    rest = EmbedResponse()
    rest.CopyFrom(response)
    rest.ClearField("embeddings")
    return _as_json(rest) | {"embeddings": vectors}


def _as_json(response: Response) -> dict[str, Any]:
    return MessageToDict(
        response, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )
