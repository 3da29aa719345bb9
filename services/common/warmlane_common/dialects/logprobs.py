"""Log-probabilities as JSON can hold them."""

from warmlane.v1 import inference_pb2 as api

_LOWEST = -9999.0  # What OpenAI sends for an impossible token. JSON has no infinity.


def logprob(token: api.Token | api.Alternative) -> float:
    return max(_LOWEST, token.logprob)
