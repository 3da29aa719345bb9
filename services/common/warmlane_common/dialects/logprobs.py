"""Log-probabilities as JSON can hold them."""

from warmlane.v1 import inference_pb2 as api

_LOWEST = -9999.0  # What OpenAI sends for an impossible token. JSON has no infinity.


def logprob(token: api.Token | api.Alternative) -> float:
    return max(_LOWEST, token.logprob)


def prompt_logprob(token: api.Token) -> float | None:
    """A prompt's first token has none."""
    return logprob(token) if token.HasField("logprob") else None


def shown_bytes(token: api.Token | api.Alternative) -> bytes:
    """Its own bytes, unless a stop string, a call or a marker took some of its text."""
    is_whole = token.piece.decode(errors="ignore") in token.text
    return token.piece if is_whole else token.text.encode()
