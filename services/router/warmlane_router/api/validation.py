"""Refuses requests that can never succeed, so that nothing unchecked reaches an engine."""

from collections.abc import Sequence

from warmlane.v1.inference_pb2 import (
    DetokenizeRequest,
    EmbedRequest,
    GenerateRequest,
    RerankRequest,
    Sampling,
)
from warmlane_common.errors import Reason, RequestError, invalid
from warmlane_common.requests import (
    MAX_ALTERNATIVES,
    MAX_LOGPROBS,
    MAX_REQUEST_BYTES,
    MAX_ROUTING_KEY_BYTES,
    MAX_TOOLS,
    Request,
    check_constraints,
    check_count,
    check_input,
    check_items,
)
from warmlane_router.policy.tenants import Tenant

MAX_STOPS = 16
MAX_STOP_BYTES = 256
MAX_BIASES = 1024
MAX_INPUTS = 2048
MAX_TOKEN_IDS = 2**17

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


def count_items(request: Request) -> int:
    """Bounds every list in a request, since a parsed item is far larger than its bytes."""
    if isinstance(request, EmbedRequest):
        return _count_texts("inputs", request.inputs)
    if isinstance(request, RerankRequest):
        return _count_texts("documents", request.documents)
    if isinstance(request, DetokenizeRequest):
        check_count("token_ids", len(request.token_ids), MAX_TOKEN_IDS)
        return 0  # Numbers are packed.
    count = check_items(request)
    if isinstance(request, GenerateRequest):
        if (stops := len(request.stop)) > MAX_STOPS:
            raise invalid(f"stop has {stops:,} strings; the limit is {MAX_STOPS}.")
        count += check_count("allowed_tools", len(request.allowed_tools), MAX_TOOLS)
        count += check_count("sampling.logit_bias", len(request.sampling.logit_bias), MAX_BIASES)
    return count


def check_keys(request: Request) -> None:
    """These are needed to route and record a request, which comes before `validate`."""
    for name in "routing_key", "user":
        if (size := len(getattr(request, name).encode())) > MAX_ROUTING_KEY_BYTES:
            raise invalid(f"{name} has {size:,} bytes; the limit is {MAX_ROUTING_KEY_BYTES}.")


def validate(request: Request, tenant: Tenant) -> None:
    """The one check of a request's fields, whatever its RPC. Call `count_items` first."""
    if isinstance(request, EmbedRequest):
        _check_embedding(request)
    elif isinstance(request, RerankRequest):
        _check_reranking(request)
    elif not isinstance(request, DetokenizeRequest):
        check_input(request)
    if isinstance(request, GenerateRequest):
        _check_lengths(request, tenant)
        _check_sampling(request.sampling)
        if not 0 <= (default := request.default_temperature) <= 100:
            raise invalid(f"default_temperature is {default}; it must be from 0 to 100.")
        _check_stops(request.stop)
        check_constraints(request)


def _count_texts(field: str, texts: Sequence[str]) -> int:
    if not 1 <= len(texts) <= MAX_INPUTS:
        raise invalid(f"{field} has {len(texts):,} texts; it must have 1 to {MAX_INPUTS:,}.")
    return len(texts)


def _check_embedding(request: EmbedRequest) -> None:
    if request.dimensions < 0:
        raise invalid(f"dimensions is {request.dimensions}; it must be 0 or more.")
    for index, text in enumerate(request.inputs):
        if not text:
            raise invalid(f"inputs[{index}] is empty.")


def _check_reranking(request: RerankRequest) -> None:
    if not request.query:
        raise invalid("query is empty.")
    if request.top_n < 0:
        raise invalid(f"top_n is {request.top_n}; it must be 0 or more.")
    copies_bytes = len(request.query.encode()) * (len(request.documents) - 1)
    if (size := request.ByteSize() + copies_bytes) > MAX_REQUEST_BYTES:
        raise RequestError(
            Reason.REQUEST_TOO_LARGE,
            f"the documents, each with the query, have {size:,} bytes; the limit is "
            f"{MAX_REQUEST_BYTES:,}. Send fewer at once.",
        )


def _check_stops(stops: Sequence[str]) -> None:
    for index, stop in enumerate(stops):
        if not 1 <= (size := len(stop.encode())) <= MAX_STOP_BYTES:
            raise invalid(f"stop[{index}] has {size:,} bytes; it must have 1 to {MAX_STOP_BYTES}.")


def _check_lengths(request: GenerateRequest, tenant: Tenant) -> None:
    most, least, logprobs = request.max_new_tokens, request.min_new_tokens, request.logprobs
    if request.HasField("max_new_tokens") and most < 1:
        raise invalid(f"max_new_tokens is {most}; it must be 1 or more, or unset.")
    clamps = tenant.settings.clamp_max_new_tokens
    if (limit := tenant.settings.max_new_tokens) and most > limit and not clamps:
        raise invalid(
            f'max_new_tokens is {most:,}; tenant "{tenant.name}" may ask for {limit:,} '
            "(max_new_tokens). Lower it."
        )
    for name in ("min_new_tokens", "max_input_length", "max_reasoning_tokens"):
        if (value := getattr(request, name)) < 0:
            raise invalid(f"{name} is {value}; it must be 0 or more.")
    if 0 < most < least:
        raise invalid(f"min_new_tokens is {least:,}, which is above max_new_tokens, {most:,}.")
    if not 0 <= logprobs <= MAX_LOGPROBS:
        raise invalid(f"logprobs is {logprobs}; it must be from 0 to {MAX_LOGPROBS}.")
    if request.prompt_logprobs and not request.HasField("logprobs"):
        raise invalid("prompt_logprobs needs logprobs, which may be 0.")
    if most * logprobs > MAX_ALTERNATIVES and not clamps:
        raise invalid(
            f"max_new_tokens is {most:,}; with logprobs of {logprobs} the limit is "
            f"{MAX_ALTERNATIVES // logprobs:,}. Lower one of them."
        )


def _check_sampling(sampling: Sampling) -> None:
    for field, value in sampling.ListFields():
        if field.name != "logit_bias":
            _check_range(field.name, value, *_SAMPLING_RANGES[field.name])
    for token_id, bias in sampling.logit_bias.items():
        _check_range(f"logit_bias[{token_id}]", bias, -100, 100)


def _check_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:  # NaN fails this too.
        raise invalid(f"sampling.{name} is {value}; it must be from {low} to {high:,}.")
