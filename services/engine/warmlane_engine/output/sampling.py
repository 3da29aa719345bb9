"""Chooses the next token from logits.

A draw depends only on the seed and the position in the answer, so a sequence that is rebuilt
after a preemption or on another engine goes on as it would have.
"""

import hashlib
import struct
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from warmlane.v1.inference_pb2 import Sampling
from warmlane_engine.data.plan import Logits

_Ids = NDArray[np.intp]

DEFAULT_TEMPERATURE = 0.7
_GREEDY_BELOW = 1e-5
_BAN = -100


class Sampler:
    def __init__(self, sampling: Sampling, prompt_ids: list[int]) -> None:
        def optional(name: str, default: float) -> float:
            return getattr(sampling, name) if sampling.HasField(name) else default  # type: ignore[arg-type]

        self._sampling = sampling
        self._temperature = optional("temperature", DEFAULT_TEMPERATURE)
        self._top_p = optional("top_p", 1)
        self._typical_p = optional("typical_p", 1)
        self._repetition_penalty = optional("repetition_penalty", 1)
        biases = {i: bias for i, bias in sampling.logit_bias.items() if bias > _BAN}
        self._biased_ids = np.fromiter(biases, np.intp)
        self._biases = np.fromiter(biases.values(), np.float32)
        self._banned_ids = [i for i in sampling.logit_bias if i not in biases]
        self._seen = set(prompt_ids) if self._repetition_penalty != 1 else set()
        self._counts: Counter[int] = Counter()
        self._position = 0

    def choose(self, logits: Logits, banned_ids: Sequence[int] = ()) -> int:
        """Returns the next token, overwriting `logits`. Pass it to `accept` before the next.

        A token whose logit is minus infinity is never chosen. Bans are ignored if they ban all.
        """
        if len(self._biases):
            logits[self._biased_ids] += self._biases
        self._penalize(logits)
        _ban(logits, self._banned_ids)
        _ban(logits, list(banned_ids))
        if self._temperature < _GREEDY_BELOW:
            return int(logits.argmax())
        logits -= logits.max()
        logits *= 1 / self._temperature
        # Denormal floats are slow, and a weight below e to the -60 is negligible.
        weights = np.exp(logits, out=np.zeros_like(logits), where=logits > -60)
        ids = self._candidates(weights)
        bounds = weights[ids].cumsum(dtype=np.float64)
        return int(ids[bounds.searchsorted(self._draw() * bounds[-1])])

    def accept(self, token_id: int) -> None:
        self._position += 1
        self._seen.add(token_id)
        self._counts[token_id] += 1

    def _penalize(self, logits: Logits) -> None:
        if (penalty := self._repetition_penalty) != 1:
            ids = np.fromiter(self._seen, np.intp)
            logits[ids] *= np.where(logits[ids] > 0, 1 / penalty, penalty)
        frequency, presence = self._sampling.frequency_penalty, self._sampling.presence_penalty
        if frequency or presence:
            counts = np.fromiter(self._counts.values(), np.float32)
            logits[np.fromiter(self._counts, np.intp)] -= frequency * counts + presence

    def _candidates(self, weights: Logits) -> _Ids:
        """The ids that survive the filters. The likeliest token has weight 1."""
        if 0 < (top_k := self._sampling.top_k) < len(weights):
            ids = _heaviest(weights, count=top_k)[:top_k]
            ids = _up_to_share(ids, weights[ids], self._top_p * weights[ids].sum())
        elif self._top_p < 1:
            mass = self._top_p * weights.sum()
            ids = _heaviest(weights, mass=mass)
            ids = _up_to_share(ids, weights[ids], mass)
        else:
            ids = np.flatnonzero(weights > 0)
        if self._sampling.min_p:
            ids = ids[weights[ids] >= self._sampling.min_p]
        if self._typical_p < 1:
            probabilities = weights[ids] / weights[ids].sum()
            surprise = -np.log(probabilities)
            order = np.abs(surprise - (probabilities * surprise).sum()).argsort(kind="stable")
            ids = _up_to_share(ids[order], probabilities[order], self._typical_p)
        return ids

    def _draw(self) -> float:
        """Uniform in (0, 1]."""
        key = struct.pack("<QQ", self._sampling.seed, self._position)
        bits = int.from_bytes(hashlib.blake2b(key, digest_size=6).digest())
        return (bits + 1) / 2**48


def _ban(logits: Logits, ids: list[int]) -> None:
    if ids:
        before, logits[ids] = logits[ids], -np.inf
        if logits.max() == -np.inf:
            logits[ids] = before


def _heaviest(weights: Logits, count: int = 1, mass: float = 0) -> _Ids:
    """At least `count` ids and `mass` weight, heaviest first, without sorting the vocabulary."""
    for floor in (1e-2, 1e-4, 1e-6, 1e-9, 0):
        ids = np.flatnonzero(weights > floor)
        if len(ids) >= count and weights[ids].sum() >= mass:
            break
    return ids[(-weights[ids]).argsort(kind="stable")]


def _up_to_share(ids: _Ids, weights: Logits, mass: float) -> _Ids:
    return ids[: weights.cumsum(dtype=np.float64).searchsorted(mass) + 1]
