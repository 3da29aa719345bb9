"""What chats and completions have in common, with OpenAI's defaults and llama-server's extras."""

import hashlib
import re
import secrets
from collections.abc import Collection, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BeforeValidator, Field

from warmlane.v1 import inference_pb2 as api
from warmlane_common.dialects.answer_format import ANY_TEXT, AnswerFormat
from warmlane_common.dialects.bodies import (
    MAX_INT32,
    Count,
    Fields,
    JsonText,
    Names,
    Neutral,
    Positive,
    Stops,
)
from warmlane_common.dialects.errors import invalid, too_large
from warmlane_common.requests import MAX_REQUEST_BYTES, MAX_ROUTING_KEY_BYTES
from warmlane_common.rpc.router_address import OVERSIZED

MAX_CHOICES = 32  # Each is a request of its own to the router.
UNLIMITED = -1  # llama-server's value for no limit, no top_k or no seed.

BOOKKEEPING = (
    *("metadata", "store", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)

_SEED_STRIDE = 0x9E3779B97F4A7C15  # With a stride of 1, seeds 1 and 2 would share choices.
_MOST_BIASES = 2048
_SYNONYMS = {
    "max_new_tokens": ("max_tokens", "max_completion_tokens", "n_predict"),
    "sampling.repetition_penalty": ("repetition_penalty", "repeat_penalty"),
    "json_schema": ("response_format", "json_schema"),
}


def _real_name(model: str) -> str:
    """TGI has one model, so its clients send a placeholder. We take it to mean the default."""
    is_placeholder = model in ("tgi", "dummy", "-") or model.startswith(("http://", "https://"))
    return "" if is_placeholder else model


def _by_token_id(biases: Any) -> Any:
    if not isinstance(biases, dict):
        return biases or {}
    if len(biases) > _MOST_BIASES:
        raise ValueError(f"has over {_MOST_BIASES:,} entries")
    if not all(re.fullmatch(r"[0-9]{1,9}", key) for key in biases):
        raise ValueError("should have token ids as its keys")
    return {int(key): bias for key, bias in biases.items()}


ModelName = Annotated[str, AfterValidator(_real_name)]
Limit = Annotated[int, Field(ge=UNLIMITED, le=MAX_INT32)]


class StreamOptions(Fields):
    harmless = ("include_obfuscation",)

    include_usage: bool = False


class Routed(Fields):
    """A request that names its model."""

    model: ModelName = ""
    routing_key: str = ""
    user: Any = ""
    batch_priority: bool = False

    def routing(self) -> dict[str, Any]:
        """The gRPC request's fields."""
        user = str(self.user)
        if len(user.encode()) > MAX_ROUTING_KEY_BYTES:
            user = hashlib.sha256(user.encode()).hexdigest()
        routed = {"model": self.model, "routing_key": self.routing_key or user}
        return routed | {"user": user, "batch_priority": self.batch_priority}


class Basics(Routed):
    """What every API that generates calls by the same names."""

    names: ClassVar[Names] = {r"sampling\.(.*)": r"\1"}

    stream: bool = False
    temperature: float | None = None
    top_k: Limit = 0
    top_p: float | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] = UNLIMITED


class Options(Basics):
    harmless: ClassVar[Collection[str]] = (
        *BOOKKEEPING,
        *("cache_prompt", "id_slot", "timings_per_token"),
        # These only tune samplers that must be off.
        *("mirostat_tau", "mirostat_eta", "dynatemp_exponent", "xtc_threshold"),
        *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
    )
    unsupported: ClassVar[Neutral] = {
        "dry_multiplier": [0],
        "dynatemp_range": [0],
        "lora": [[]],
        "mirostat": [0],
        "n_probs": [0],
        "repeat_last_n": [-1],
        "top_n_sigma": [-1],
        "xtc_probability": [0],
    }
    names: ClassVar[Names] = {
        **Basics.names,
        "min_new_tokens": "min_tokens",
        "regex": "response_format.value",
    }

    truncate: bool = False
    n: Positive = 1
    stream_options: StreamOptions = StreamOptions()
    max_completion_tokens: Limit | None = None
    max_tokens: Limit | None = None
    n_predict: Limit | None = None
    min_tokens: Count = 0
    stop: Stops = Field(default=[])
    ignore_eos: bool = False
    min_p: float = 0
    typical_p: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None
    frequency_penalty: float = 0
    presence_penalty: float = 0
    logit_bias: Annotated[dict[int, float], BeforeValidator(_by_token_id)] = Field(default={})
    response_format: AnswerFormat = ANY_TEXT
    json_schema: JsonText | None = None
    grammar: str = ""

    def name_of(self, field: str) -> str:
        if synonyms := _SYNONYMS.get(field):
            return next((name for name in synonyms if name in self.model_fields_set), synonyms[0])
        return super().name_of(field)

    def fan_out(
        self, inputs: Sequence[api.GenerateRequest], default_tokens: int
    ) -> list[api.GenerateRequest]:
        """`n` requests for each input, in the order of their choices."""
        if (choices := len(inputs) * self.n) > MAX_CHOICES:
            fault = f"asks for {choices:,} choices in all; the limit is {MAX_CHOICES}"
            raise invalid("n" if self.n > 1 else "prompt", fault)
        shared = self._shared(default_tokens)
        # One key, so that an alias gives every choice to the same model.
        shared.routing_key = shared.routing_key or (secrets.token_hex(8) if choices > 1 else "")
        requests = []
        for choice in range(choices):
            requests.append(request := api.GenerateRequest())
            request.MergeFrom(shared)
            request.MergeFrom(inputs[choice // self.n])
            if choices > 1 and request.ByteSize() > MAX_REQUEST_BYTES:  # Before it is copied again.
                raise too_large(OVERSIZED)
            if self.seed != UNLIMITED:
                request.sampling.seed = (self.seed + choice % self.n * _SEED_STRIDE) % 2**64
        return requests

    def _one_of(self, default: float | None, *synonyms: str) -> Any:
        given = {name: value for name in synonyms if (value := getattr(self, name)) is not None}
        if len(set(given.values())) > 1:
            first, *others = given
            raise invalid(first, f"differs from {' or '.join(others)}. Send one of them")
        return next(iter(given.values()), default)

    def _shared(self, default_tokens: int) -> api.GenerateRequest:
        tokens = self._one_of(default_tokens, "max_completion_tokens", "max_tokens", "n_predict")
        constraint = self.response_format.constraint()
        if self.json_schema:
            if constraint:
                raise invalid("json_schema", "and response_format are both set. Set one of them")
            constraint = {"json_schema": self.json_schema}
        return api.GenerateRequest(
            **self.routing(),
            truncate=self.truncate,
            max_new_tokens=None if tokens == UNLIMITED else tokens,
            min_new_tokens=self.min_tokens,
            stop=self.stop,
            ignore_eos=self.ignore_eos,
            grammar=self.grammar,
            default_temperature=1,
            sampling=api.Sampling(
                temperature=self.temperature,
                top_k=max(self.top_k, 0),
                top_p=self.top_p,
                min_p=self.min_p,
                typical_p=self.typical_p,
                repetition_penalty=self._one_of(None, "repetition_penalty", "repeat_penalty"),
                frequency_penalty=self.frequency_penalty,
                presence_penalty=self.presence_penalty,
                logit_bias=self.logit_bias,
            ),
            **constraint,
        )
