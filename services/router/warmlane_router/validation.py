"""Refuses requests that can never succeed, so that nothing unchecked reaches an engine."""

from warmlane.v1.inference_pb2 import GenerateRequest, TokenizeRequest
from warmlane_common.errors import Reason, RequestError, quote
from warmlane_common.requests import MAX_MESSAGES, MAX_REQUEST_BYTES, ROLES

MAX_ROUTING_KEY_BYTES = 256
MAX_STOPS = 16
MAX_STOP_BYTES = 256

_SAMPLING_RANGES = {
    "temperature": (0, 100),
    "top_k": (0, 2**31 - 1),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "typical_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
    "seed": (0, 2**64 - 1),
}


def validate_generate(request: GenerateRequest) -> None:
    """What `validate_input` does not cover."""
    if request.HasField("max_new_tokens") and request.max_new_tokens < 1:
        raise _invalid(
            f"max_new_tokens is {request.max_new_tokens}; it must be 1 or more, or unset."
        )
    if len(request.stop) > MAX_STOPS:
        raise _invalid(f"stop has {len(request.stop):,} strings; the limit is {MAX_STOPS}.")
    for index, stop in enumerate(request.stop):
        if not 1 <= (size := len(stop.encode())) <= MAX_STOP_BYTES:
            raise _invalid(f"stop[{index}] has {size:,} bytes; it must have 1 to {MAX_STOP_BYTES}.")
    for field, value in request.sampling.ListFields():
        low, high = _SAMPLING_RANGES[field.name]
        if not low <= value <= high:  # NaN fails this too.
            raise _invalid(f"sampling.{field.name} is {value}; it must be from {low} to {high:,}.")


def validate_input(request: GenerateRequest | TokenizeRequest, memory_limit_bytes: int) -> None:
    if (size := request.ByteSize()) > (limit := min(MAX_REQUEST_BYTES, memory_limit_bytes)):
        raise RequestError(
            Reason.REQUEST_TOO_LARGE,
            f"the request has {size:,} bytes; the limit is {limit:,}. Shorten it.",
        )
    if (size := len(request.routing_key.encode())) > MAX_ROUTING_KEY_BYTES:
        raise _invalid(f"routing_key has {size:,} bytes; the limit is {MAX_ROUTING_KEY_BYTES}.")
    if request.prompt and request.messages:
        raise _invalid("prompt and messages are both set. Set one of them.")
    if not request.prompt and not request.messages:
        raise _invalid("prompt and messages are both empty. Set one of them.")
    if (count := len(request.messages)) > MAX_MESSAGES:
        raise _invalid(f"messages has {count:,} entries; the limit is {MAX_MESSAGES:,}.")
    for index, message in enumerate(request.messages):
        if message.role not in ROLES:
            raise _invalid(
                f"messages[{index}].role is {quote(message.role)}; "
                f"it must be one of {', '.join(ROLES)}."
            )


def _invalid(message: str) -> RequestError:
    return RequestError(Reason.INVALID_FIELD, message)
