"""The answer to a Detokenize request."""

from typing import Protocol

from warmlane.v1.inference_pb2 import DetokenizeRequest, DetokenizeResponse
from warmlane_common.errors import invalid


class TokenDecoder(Protocol):
    size: int

    def decode(self, ids: list[int]) -> str:
        """Every id must be below `size`: llama.cpp ends the process on any other."""


def detokenize(request: DetokenizeRequest, decoder: TokenDecoder, model_name: str) -> bytes:
    ids = list(request.token_ids)
    for index, token_id in enumerate(ids):
        if not 0 <= token_id < decoder.size:
            raise invalid(
                f'token_ids[{index}] is {token_id}; model "{model_name}" has ids from 0 to '
                f"{decoder.size - 1}."
            )
    return DetokenizeResponse(text=decoder.decode(ids)).SerializeToString()
