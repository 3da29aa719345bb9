"""Guesses what a request will cost and how long it will wait, without tokenizing it."""

from collections.abc import Sequence
from dataclasses import dataclass

from warmlane.internal.v1.engine_pb2 import Load
from warmlane.v1.inference_pb2 import EmbedRequest, GenerateRequest, Model, RerankRequest
from warmlane_common.requests import SystemPrompt
from warmlane_router.policy.tenants import Tenant

BYTES_PER_TOKEN = 4
_TEMPLATE_TOKENS_PER_MESSAGE = 3  # Besides the role, which a message's size includes.
_FRAME_TOKENS = 2  # An embedding model adds a token at each end of an input.


@dataclass(frozen=True)
class Estimate:
    prompt_tokens: int = 0
    answer_tokens: int = 0

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.answer_tokens


@dataclass
class Backlog:
    """One tenant's open requests to one model, in estimated tokens."""

    streams: int = 0
    answer_tokens: int = 0
    unread_tokens: int = 0  # In the prompts that no engine has begun, and probably not cached.


def estimate(
    request: GenerateRequest | EmbedRequest | RerankRequest,
    tenant: Tenant,
    model: Model,
    usual_answer_tokens: float,
) -> Estimate:
    """The request is not validated yet, so its fields may hold anything."""
    most_prompt_tokens = tenant.settings.max_input_length or model.max_input_length
    if isinstance(request, EmbedRequest):
        return _encoded(request.inputs, "", most_prompt_tokens)
    if isinstance(request, RerankRequest):
        return _encoded(request.documents, request.query, most_prompt_tokens)
    answer = tenant.settings.max_new_tokens or model.max_total_tokens
    if request.max_new_tokens > 0:
        answer = min(answer, request.max_new_tokens)
    if not request.ignore_eos:  # Callers set generous limits that few answers reach.
        answer = min(answer, round(usual_answer_tokens))
    return Estimate(min(_prompt_tokens(request, tenant.opening), most_prompt_tokens), answer)


def _encoded(texts: Sequence[str], query: str, most_tokens: int) -> Estimate:
    shared_tokens = _FRAME_TOKENS + len(query.encode()) // BYTES_PER_TOKEN
    sizes = (shared_tokens + len(text.encode()) // BYTES_PER_TOKEN for text in texts)
    return Estimate(sum(min(tokens, most_tokens) for tokens in sizes))


def _prompt_tokens(request: GenerateRequest, system_prompt: SystemPrompt) -> int:
    size = len(request.prompt.encode())
    size += sum(part.ByteSize() for part in (*request.messages, *request.tools))
    if system_prompt.applies_to(request):
        size += len(system_prompt.text.encode())
    return 1 + size // BYTES_PER_TOKEN + _TEMPLATE_TOKENS_PER_MESSAGE * len(request.messages)


def wait_seconds(
    backlog: Backlog, engines: Sequence[Load], fraction: float, max_threads: float | None
) -> float:
    """The time until the next request starts, for a tenant that gets `fraction` of these engines.

    The prompts ahead of it must be read, and enough answers must end to free a slot.
    """
    threads = fraction * sum(load.threads for load in engines)
    if not backlog.streams or not threads:
        return 0.0
    slots = max(1.0, fraction * sum(load.max_sequences for load in engines))
    must_end = max(0.0, backlog.streams + 1 - slots)
    tokens = backlog.unread_tokens + must_end * backlog.answer_tokens / backlog.streams
    token_thread_seconds = sum(load.token_thread_seconds for load in engines) / len(engines)
    return tokens * token_thread_seconds / min(threads, max_threads or threads)
