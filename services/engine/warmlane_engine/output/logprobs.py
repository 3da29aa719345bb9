"""The model's own log probabilities for a token and its alternatives."""

import numpy as np

from warmlane.v1.inference_pb2 import Token
from warmlane_engine.backend.vocabulary import Vocabulary
from warmlane_engine.data.plan import Logits


def add_logprobs(token: Token, logprobs: Logits, alternatives: int, vocabulary: Vocabulary) -> None:
    token.logprob = logprobs[token.id]
    for other in _likeliest(logprobs, alternatives):
        piece = vocabulary.piece(other)
        text = piece.decode(errors="ignore")
        token.alternatives.add(id=other, text=text, logprob=logprobs[other], piece=piece)


def log_softmax(logits: Logits) -> Logits:
    shifted: Logits = logits - logits.max()
    # Denormal floats are slow, and e to the -60 adds nothing to the sum.
    shifted -= np.log(np.exp(np.maximum(shifted, -60)).sum())
    return shifted


def _likeliest(logprobs: Logits, count: int) -> list[int]:
    """Likeliest first, without sorting the vocabulary."""
    if not (count := min(count, len(logprobs))):
        return []
    ids = np.flatnonzero(logprobs >= np.partition(logprobs, -count)[-count])
    return [int(i) for i in ids[(-logprobs[ids]).argsort(kind="stable")[:count]]]
