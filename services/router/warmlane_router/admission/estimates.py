"""Guesses what a request will cost and how long it will wait, without tokenizing it."""

from collections.abc import Sequence
from dataclasses import dataclass

from warmlane.internal.v1.engine_pb2 import Load
from warmlane.v1.inference_pb2 import EmbedRequest, GenerateRequest

BYTES_PER_TOKEN = 4
_TEMPLATE_TOKENS_PER_MESSAGE = 5
_FRAME_TOKENS = 2  # An embedding model opens and closes each input.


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


def estimate(request: GenerateRequest, usual_answer_tokens: float, limits: Estimate) -> Estimate:
    texts = [request.prompt, *(message.content for message in request.messages)]
    prompt = 1 + sum(len(text.encode()) for text in texts) // BYTES_PER_TOKEN
    calls = (call for message in request.messages for call in message.tool_calls)
    prompt += sum(part.ByteSize() for part in (*request.tools, *calls)) // BYTES_PER_TOKEN
    prompt += _TEMPLATE_TOKENS_PER_MESSAGE * len(request.messages)
    answer = min(request.max_new_tokens or limits.answer_tokens, limits.answer_tokens)
    if not request.ignore_eos:  # Callers set generous limits that few answers reach.
        answer = min(answer, round(usual_answer_tokens))
    return Estimate(min(prompt, limits.prompt_tokens), answer)


def estimate_inputs(request: EmbedRequest, limits: Estimate) -> Estimate:
    sizes = (_FRAME_TOKENS + len(text.encode()) // BYTES_PER_TOKEN for text in request.inputs)
    return Estimate(sum(min(tokens, limits.prompt_tokens) for tokens in sizes))


def wait_seconds(
    backlog: Backlog, engines: Sequence[Load], fraction: float, max_threads: float | None
) -> float:
    """Until the next request starts, for a tenant that gets `fraction` of these engines.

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
