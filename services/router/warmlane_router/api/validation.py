"""Refuses requests that can never succeed, so that nothing unchecked reaches an engine."""

from collections.abc import Sequence

from warmlane.v1.inference_pb2 import EmbedRequest, GenerateRequest, Sampling
from warmlane_common.errors import invalid
from warmlane_common.requests import (
    MAX_ALTERNATIVES,
    MAX_LOGPROBS,
    MAX_TOOLS,
    Request,
    check_constraints,
    check_count,
    check_input,
    check_items,
)
from warmlane_router.policy.tenants import Tenant

MAX_ROUTING_KEY_BYTES = 256
MAX_STOPS = 16
MAX_STOP_BYTES = 256
MAX_BIASES = 1024
MAX_INPUTS = 2048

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
        if not 1 <= (count := len(request.inputs)) <= MAX_INPUTS:
            raise invalid(f"inputs has {count:,} texts; it must have 1 to {MAX_INPUTS:,}.")
        return count
    count = check_items(request)
    if isinstance(request, GenerateRequest):
        if (stops := len(request.stop)) > MAX_STOPS:
            raise invalid(f"stop has {stops:,} strings; the limit is {MAX_STOPS}.")
        count += check_count("allowed_tools", len(request.allowed_tools), MAX_TOOLS)
        count += check_count("sampling.logit_bias", len(request.sampling.logit_bias), MAX_BIASES)
    return count


def validate(request: Request, tenant: Tenant) -> None:
    """The one check of a request's fields, whatever its RPC. Call `count_items` first."""
    if (size := len(request.routing_key.encode())) > MAX_ROUTING_KEY_BYTES:
        raise invalid(f"routing_key has {size:,} bytes; the limit is {MAX_ROUTING_KEY_BYTES}.")
    if isinstance(request, EmbedRequest):
        _check_inputs(request.inputs)
        return
    check_input(request)
    if isinstance(request, GenerateRequest):
        _check_lengths(request, tenant)
        _check_sampling(request.sampling)
        if not 0 <= (default := request.default_temperature) <= 100:
            raise invalid(f"default_temperature is {default}; it must be from 0 to 100.")
        _check_stops(request.stop)
        check_constraints(request)


def _check_inputs(inputs: Sequence[str]) -> None:
    for index, text in enumerate(inputs):
        if not text:
            raise invalid(f"inputs[{index}] is empty.")


def _check_stops(stops: Sequence[str]) -> None:
    for index, stop in enumerate(stops):
        if not 1 <= (size := len(stop.encode())) <= MAX_STOP_BYTES:
            raise invalid(f"stop[{index}] has {size:,} bytes; it must have 1 to {MAX_STOP_BYTES}.")


def _check_lengths(request: GenerateRequest, tenant: Tenant) -> None:
    most, least, logprobs = request.max_new_tokens, request.min_new_tokens, request.logprobs
    if request.HasField("max_new_tokens") and most < 1:
        raise invalid(f"max_new_tokens is {most}; it must be 1 or more, or unset.")
    if (limit := tenant.settings.max_new_tokens) and most > limit:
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
    if most * logprobs > MAX_ALTERNATIVES:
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
