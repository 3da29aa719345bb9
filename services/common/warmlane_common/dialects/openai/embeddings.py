"""Embeddings: their request and their response."""

import base64
import struct
from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal

from warmlane.v1 import inference_pb2 as api
from warmlane_common.dialects.bodies import Names, Positive, Texts, no_token_ids
from warmlane_common.dialects.errors import Json
from warmlane_common.dialects.openai.options import Routed

_CURE = "With LangChain, pass check_embedding_ctx_length=False to OpenAIEmbeddings"


class EmbeddingRequest(Routed):
    names: ClassVar[Names] = {r"inputs(\[\d+\])?": r"input\1"}

    input: Annotated[Texts, no_token_ids(_CURE)]
    truncate: bool = False
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Positive | None = None

    def request(self) -> api.EmbedRequest:
        return api.EmbedRequest(
            **self.routing(),
            inputs=self.input,
            truncate=self.truncate,
            dimensions=self.dimensions or 0,
        )

    def response(self, embedded: api.EmbedResponse) -> Json:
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
