"""The client's keywords, and the requests that they stand for."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from warmlane.v1 import admin_pb2
from warmlane.v1 import inference_pb2 as api

_JSON_FIELDS = "json_schema", "parameters", "chat_template_kwargs"


class Input(TypedDict, total=False):
    """Give either `prompt` (text to continue) or `messages` (a chat)."""

    model: str
    routing_key: str
    user: str
    prompt: str
    messages: Sequence[Mapping[str, Any] | api.Message]
    tools: Sequence[Mapping[str, Any] | api.Tool]  # `parameters` may be a dict.
    reasoning_effort: str
    chat_template_kwargs: str | Mapping[str, Any]
    continue_final_message: bool


class GenerateOptions(Input, total=False):
    """The fields of GenerateRequest and of its Sampling, which inference.proto explains."""

    max_new_tokens: int | None
    stop: str | Sequence[str]
    ignore_eos: bool
    truncate: bool
    json_schema: str | Mapping[str, Any]
    regex: str
    grammar: str
    tool_choice: str
    allowed_tools: Sequence[str]
    max_reasoning_tokens: int | None
    logprobs: int | None
    prompt_logprobs: bool
    min_new_tokens: int
    max_input_length: int
    batch_priority: bool
    temperature: float | None
    top_k: int
    top_p: float | None
    min_p: float
    typical_p: float | None
    repetition_penalty: float | None
    frequency_penalty: float
    presence_penalty: float
    seed: int | None
    logit_bias: Mapping[int, float]


class _EncoderOptions(TypedDict, total=False):
    model: str
    routing_key: str
    user: str
    truncate: bool
    batch_priority: bool


class EmbedOptions(_EncoderOptions, total=False):
    """The other fields of EmbedRequest."""

    dimensions: int


class RerankOptions(_EncoderOptions, total=False):
    """The other fields of RerankRequest."""

    top_n: int


class UsageScope(TypedDict, total=False):
    """Days are written YYYY-MM-DD."""

    first_day: str
    last_day: str
    tenant: str


def generate_request(options: Mapping[str, Any]) -> api.GenerateRequest:
    fields = _with_schemas_as_text(options)
    if "stop" in fields:
        fields["stop"] = _as_list(fields["stop"])
    names = [name for name in fields if name in api.Sampling.DESCRIPTOR.fields_by_name]
    sampling = api.Sampling(**{name: fields.pop(name) for name in names})
    return api.GenerateRequest(sampling=sampling, **fields)


def tokenize_request(options: Mapping[str, Any]) -> api.TokenizeRequest:
    return api.TokenizeRequest(**_with_schemas_as_text(options))


def embed_request(inputs: str | Sequence[str], options: Mapping[str, Any]) -> api.EmbedRequest:
    return api.EmbedRequest(inputs=_as_list(inputs), **options)


def rerank_request(
    query: str, documents: Sequence[str], options: Mapping[str, Any]
) -> api.RerankRequest:
    return api.RerankRequest(query=query, documents=_as_list(documents), **options)


def usage_request(group_by: Sequence[str], scope: UsageScope) -> admin_pb2.GetUsageRequest:
    return admin_pb2.GetUsageRequest(group_by=_as_list(group_by), **scope)


def _as_list(texts: str | Sequence[str]) -> Sequence[str]:
    return [texts] if isinstance(texts, str) else texts  # Protobuf would take its characters.


def _with_schemas_as_text(fields: Mapping[str, Any]) -> dict[str, Any]:
    def convert(name: str, value: Any) -> Any:
        if name == "tools" and value:
            return [_with_schemas_as_text(t) if isinstance(t, Mapping) else t for t in value]
        is_json = name in _JSON_FIELDS and isinstance(value, Mapping)
        return json.dumps(value, ensure_ascii=False) if is_json else value

    return {name: convert(name, value) for name, value in fields.items()}
