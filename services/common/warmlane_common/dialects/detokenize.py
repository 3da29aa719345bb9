"""Token ids to text, as llama-server and vLLM take and return them."""

from typing import Annotated, ClassVar

from pydantic import Field

from warmlane.v1 import inference_pb2 as api
from warmlane_common.dialects.bodies import Count, Fields, Names
from warmlane_common.dialects.errors import Json
from warmlane_common.dialects.openai.options import ModelName


class DetokenizeRequest(Fields):
    names: ClassVar[Names] = {r"token_ids(\[\d+\])?": r"tokens\1"}

    model: ModelName = ""
    tokens: Annotated[list[Count], Field(fail_fast=True)]

    def request(self) -> api.DetokenizeRequest:
        return api.DetokenizeRequest(model=self.model, token_ids=self.tokens)

    def response(self, detokenized: api.DetokenizeResponse) -> Json:
        return {"content": detokenized.text, "prompt": detokenized.text}
