"""TGI's requests, with TGI's defaults."""

from typing import Annotated, ClassVar

from pydantic import Field

from warmlane.v1 import inference_pb2 as api
from warmlane_common.dialects.answer_format import ANY_TEXT, AnswerFormat
from warmlane_common.dialects.bodies import Count, Fields, Names, Neutral, Positive, Stops, Texts
from warmlane_common.dialects.errors import invalid
from warmlane_common.requests import MAX_LOGPROBS


class Parameters(Fields):
    unsupported: ClassVar[Neutral] = {
        "adapter_id": [],
        "best_of": [1],
        "watermark": [False],
    }

    max_new_tokens: Positive = 100
    do_sample: bool = False
    sample: bool = False
    temperature: float = 1
    top_k: Count = 0
    top_p: float = 1
    typical_p: float = 1
    repetition_penalty: float = 1
    frequency_penalty: float = 0
    seed: Annotated[int, Field(ge=0, lt=2**64)] | None = None
    stop: Stops = Field(default=[])
    truncate: Positive | None = None
    grammar: AnswerFormat = ANY_TEXT
    return_full_text: bool | None = None
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: Annotated[Count, Field(le=MAX_LOGPROBS)] = 0

    @property
    def detailed(self) -> bool:
        return self.details or self.decoder_input_details

    @property
    def samples(self) -> bool:
        """As in TGI, a filter or a temperature turns sampling on, whatever do_sample says."""
        shaped = (self.temperature, self.top_k, self.top_p, self.typical_p) != (1, 0, 1, 1)
        return self.temperature != 0 and (self.do_sample or self.sample or shaped)


class Generation(Fields):
    harmless = ("options",)  # Those of Hugging Face's hosted API, such as wait_for_model.
    names: ClassVar[Names] = {
        "json_schema|regex": "parameters.grammar",
        "logprobs": "parameters.top_n_tokens",
        r"(?:sampling\.|(?=stop|max_new_tokens))(.*)": r"parameters.\1",
    }

    inputs: Annotated[str, Field(min_length=1)]
    parameters: Parameters = Parameters()
    stream: bool = False

    def request(self, streamed: bool) -> api.GenerateRequest:
        given = self.parameters
        if streamed and given.decoder_input_details:
            fault = "is not supported in a stream, whose events have no prefill"
            raise invalid("parameters.decoder_input_details", fault)
        return api.GenerateRequest(
            prompt=self.inputs,
            max_new_tokens=given.max_new_tokens,
            stop=given.stop,
            truncate=given.truncate is not None,
            max_input_length=given.truncate or 0,
            logprobs=given.top_n_tokens if streamed or given.detailed else None,
            prompt_logprobs=given.decoder_input_details,
            sampling=api.Sampling(
                temperature=given.temperature if given.samples else 0,
                top_k=given.top_k,
                top_p=given.top_p,
                typical_p=given.typical_p,
                repetition_penalty=given.repetition_penalty,
                frequency_penalty=given.frequency_penalty,
                seed=given.seed,
            ),
            **given.grammar.constraint(),
        )


class Embedding(Fields):
    """As Text Embeddings Inference takes it, and huggingface_hub's feature_extraction sends it."""

    unsupported: ClassVar[Neutral] = {
        "encoding_format": ["float"],
        "normalize": [True],
        "prompt_name": [],
        "truncation_direction": ["right", "Right"],
    }

    inputs: Texts
    truncate: bool = False
    dimensions: Count = 0

    def request(self) -> api.EmbedRequest:
        return api.EmbedRequest(
            inputs=self.inputs, truncate=self.truncate, dimensions=self.dimensions
        )
