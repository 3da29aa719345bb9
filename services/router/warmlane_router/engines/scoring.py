"""Scores a model's engines for one request, by their load and their cached prefixes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from warmlane_router.admission.estimates import Estimate

Engine = TypeVar("Engine")

_BURST_SEQUENCES = 8


@dataclass(frozen=True)
class Occupancy:
    threads: int
    sequences: int  # Of all tenants and all routers.
    own_sequences: int  # Of the tenant that asks.
    unread_tokens: int  # In the prompts that we have sent it and it has not read yet.
    hit_tokens: int  # Tokens of this request's prompt that it has probably cached.
    token_thread_seconds: float


def choose(engines: Mapping[Engine, Occupancy], request: Estimate) -> Engine:
    """Spreads a tenant's requests evenly, unless a longer cache hit is worth a longer queue."""
    even = min(engines, key=lambda engine: _crowding(engines[engine]))
    warmer = [engine for engine, seen in engines.items() if _may_attract(seen, engines[even])]
    return min([even, *warmer], key=lambda engine: _seconds(engines[engine], request))


def _crowding(seen: Occupancy) -> tuple[float, float]:
    return seen.own_sequences / seen.threads, (seen.sequences + 1) / seen.threads


def _may_attract(seen: Occupancy, even: Occupancy) -> bool:
    """A hit attracts only so many streams: a busy tenant needs every engine to get its share."""
    even_sequences = even.own_sequences * seen.threads / even.threads
    has_room = seen.own_sequences < 2 * even_sequences + _BURST_SEQUENCES
    return has_room and seen.hit_tokens > even.hit_tokens


def _seconds(seen: Occupancy, request: Estimate) -> float:
    """The time until the answer ends, if each of its tokens shares a step with all others."""
    # What is still unread may be this very prefix, and waiting for that beats reading it twice.
    ahead = max(0, seen.unread_tokens - seen.hit_tokens)
    prompt = max(0, request.prompt_tokens - seen.hit_tokens)
    tokens = ahead + prompt + (seen.sequences + 1) * request.answer_tokens
    return tokens * seen.token_thread_seconds / seen.threads
