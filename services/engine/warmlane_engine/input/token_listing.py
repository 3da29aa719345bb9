"""The answer to a Tokenize request."""

from collections.abc import Sequence

from warmlane.v1.inference_pb2 import TokenizeResponse

_SLICE_TOKENS = 2**14


def serialize(ids: Sequence[int], texts: Sequence[str]) -> bytes:
    """In slices, since protobuf keeps other threads waiting. Messages in a row parse as one."""
    slices = (slice(start, start + _SLICE_TOKENS) for start in range(0, len(ids), _SLICE_TOKENS))
    parts = (TokenizeResponse(token_ids=ids[part], token_texts=texts[part]) for part in slices)
    return b"".join([part.SerializeToString() for part in parts])
