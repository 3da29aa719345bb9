"""Splits an alias's traffic among its models."""

import hashlib
import math
from collections.abc import Mapping


def choose_target(alias: str, weights: Mapping[str, float], routing_key: str) -> str:
    """Weighted rendezvous hashing: raising a model's weight moves keys only to that model."""

    def score(model: str) -> float:
        # The alias is hashed too, so that two experiments do not pick the same users.
        hashed = hashlib.blake2b(f"{alias}\0{model}\0{routing_key}".encode(), digest_size=6)
        uniform = (int.from_bytes(hashed.digest()) + 0.5) / 2**48
        return weights[model] / -math.log(uniform)

    return max(weights, key=score)
