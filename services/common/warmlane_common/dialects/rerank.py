"""Reranking, in the shape that Cohere, Jina and llama-server share."""

from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator

from warmlane.v1 import inference_pb2 as api
from warmlane_common.dialects.bodies import Count, Items, Neutral
from warmlane_common.dialects.errors import Json
from warmlane_common.dialects.openai.options import Routed


def _as_text(document: Any) -> Any:
    match document:
        case {"text": text} if len(document) == 1:
            return text
        case dict():
            raise ValueError('should be a string, or an object with only "text"')
    return document


class RerankRequest(Routed):
    harmless = ("priority",)
    unsupported: ClassVar[Neutral] = {"rank_fields": [["text"]], "max_chunks_per_doc": [1]}

    query: str
    documents: Items[Annotated[str, BeforeValidator(_as_text)]]
    top_n: Count = 0
    truncate: bool = False
    return_documents: bool = False

    def request(self) -> api.RerankRequest:
        return api.RerankRequest(
            **self.routing(),
            query=self.query,
            documents=self.documents,
            top_n=self.top_n,
            truncate=self.truncate,
        )

    def response(self, ranked: api.RerankResponse) -> Json:
        tokens = ranked.usage.prompt_tokens
        return {
            "id": ranked.request_id,
            "object": "list",
            "model": ranked.model,
            "results": map(self._result, ranked.results),
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
            "meta": {"tokens": {"input_tokens": tokens}},
        }

    def _result(self, result: api.RerankResult) -> Json:
        body: Json = {"index": result.index, "relevance_score": result.score, "logit": result.logit}
        if self.return_documents:
            body["document"] = {"text": self.documents[result.index]}
        return body
