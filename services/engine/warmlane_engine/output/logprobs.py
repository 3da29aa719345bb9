"""The model's own log probabilities for a token and its alternatives."""

import numpy as np

from warmlane_engine.data.plan import Logits


def log_softmax(logits: Logits) -> Logits:
    shifted: Logits = logits - logits.max()
    # Denormal floats are slow, and e to the -60 adds nothing to the sum.
    shifted -= np.log(np.exp(np.maximum(shifted, -60)).sum())
    return shifted


def likeliest(logprobs: Logits, count: int) -> list[int]:
    """Likeliest first, without sorting the vocabulary."""
    if not (count := min(count, len(logprobs))):
        return []
    ids = np.flatnonzero(logprobs >= np.partition(logprobs, -count)[-count])
    return [int(i) for i in ids[(-logprobs[ids]).argsort(kind="stable")[:count]]]
