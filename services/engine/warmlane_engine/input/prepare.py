"""Turns submissions into answers that the step loop can take, without holding that loop up."""

from warmlane.internal.v1.engine_pb2 import Submission
from warmlane.v1.inference_pb2 import GenerateRequest, Model, TokenizeRequest
from warmlane_common.errors import Reason, RequestError, invalid
from warmlane_engine.backend.vocabulary import Vocabulary
from warmlane_engine.bills import Bill
from warmlane_engine.constraints.grammars import Grammars
from warmlane_engine.constraints.sources import Source, source_of
from warmlane_engine.input.prompts import Prompts
from warmlane_engine.output.answer import Answer
from warmlane_engine.tools.calls import CallReader


class Preparer:
    def __init__(self, prompts: Prompts, vocabulary: Vocabulary, model: Model) -> None:
        self.model = model
        self._prompts = prompts
        self._vocabulary = vocabulary
        self.grammars = Grammars(vocabulary.for_grammars)
        marker = prompts.call_format.marker
        self._marker_controls = [
            i for i, text in vocabulary.control_texts.items() if text == marker
        ]
        self._marker_ids = self._marker_controls or vocabulary.encode(marker)

    async def prepare(self, submission: Submission, bill: Bill) -> Answer:
        if submission.HasField("embed"):
            raise invalid(
                f'model "{self.model.name}" generates text, and cannot embed it. '
                "Name a model that is listed with embedding_dimensions."
            )
        answer, source = await bill.run(lambda: self._begin(submission), submission.ByteSize())
        if source:
            tenant, cached = submission.tenant, not submission.uncached
            constraint = await self.grammars.constraint(tenant, source, bill, cached)
            if submission.generated_ids:
                await bill.compile(lambda: answer.constrain(constraint))
            else:
                answer.constrain(constraint)
        return answer

    def tokenize(self, request: TokenizeRequest) -> list[int]:
        return self._prompts.tokenize(request)

    def token_texts(self, ids: list[int]) -> list[str]:
        return self._vocabulary.token_texts(ids)

    def close(self) -> None:
        """Waits until no thread uses the vocabulary, so that the model can be freed."""
        self.grammars.close()

    def _begin(self, submission: Submission) -> tuple[Answer, Source | None]:
        request, most_tokens = submission.request, self.model.max_total_tokens
        self._check_biases(request)
        ids = self._prompts.fit(request, submission.max_input_length)
        if len(ids) + len(submission.generated_ids) >= most_tokens:
            message = "the answer broke off, and is too long for the engine that took over."
            raise RequestError(Reason.ENGINE_LOST, message)
        answer = Answer(submission, ids, self._vocabulary, most_tokens, self._call_reader(request))
        return answer, source_of(request, self._prompts.call_format, self._marker_ids)

    def _call_reader(self, request: GenerateRequest) -> CallReader | None:
        if not request.tools or request.tool_choice == "none":
            return None
        names = [tool.name for tool in request.tools]
        return CallReader(self._prompts.call_format.marker, self._marker_controls, names)

    def _check_biases(self, request: GenerateRequest) -> None:
        for token_id in request.sampling.logit_bias:
            if not 0 <= token_id < self._vocabulary.size:
                raise invalid(
                    f"sampling.logit_bias has the token id {token_id}; model "
                    f'"{self.model.name}" has ids from 0 to {self._vocabulary.size - 1}.'
                )
