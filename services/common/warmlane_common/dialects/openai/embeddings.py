"""Embeddings: their request and their response."""

import base64
import struct
from collections.abc import Sequence
from typing import Literal

from warmlane.v1 import inference_pb2 as api
from warmlane_common.dialects.bodies import Fields, Positive, Texts
from warmlane_common.dialects.errors import Json, invalid
from warmlane_common.dialects.openai.options import ModelName


class EmbeddingRequest(Fields):
    harmless = ("user",)

    model: ModelName = ""
    routing_key: str = ""
    input: Texts
    truncate: bool = False
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Positive | None = None

    def request(self) -> api.EmbedRequest:
        return api.EmbedRequest(
            model=self.model,
            routing_key=self.routing_key,
            inputs=self.input,
            truncate=self.truncate,
        )

    def response(self, embedded: api.EmbedResponse) -> Json:
        length = len(embedded.embeddings[0].values)
        if self.dimensions not in (None, length):  # Truncation ruins most models' vectors.
            raise invalid("dimensions", f"is not supported. Leave it out, or send {length}")
        encode = _as_base64 if self.encoding_format == "base64" else list
        tokens = embedded.usage.prompt_tokens
        return {
            "object": "list",
            "data": (
                {"object": "embedding", "index": index, "embedding": encode(each.values[:])}
                for index, each in enumerate(embedded.embeddings)
            ),
            "model": embedded.model,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }


def _as_base64(values: Sequence[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(values)}f", *values)).decode()
