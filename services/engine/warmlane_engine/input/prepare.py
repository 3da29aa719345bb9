"""Turns submissions into answers that the step loop can take, without holding that loop up."""

import functools

from warmlane.internal.v1.engine_pb2 import Submission
from warmlane.v1.inference_pb2 import GenerateRequest, Model, TokenizeRequest, TokenizeResponse
from warmlane_common.errors import Reason, RequestError, invalid
from warmlane_engine.backend.vocabulary import Vocabulary
from warmlane_engine.constraints.constraint import Constraint
from warmlane_engine.constraints.grammars import Grammars
from warmlane_engine.constraints.sources import source_of
from warmlane_engine.input.prompts import Prompts
from warmlane_engine.input.tokenizer_thread import TokenizerThread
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
        self._tokenizer_thread = TokenizerThread()

    async def prepare(self, submission: Submission) -> Answer:
        if submission.HasField("embed"):
            raise invalid(
                f'model "{self.model.name}" generates text, and cannot embed it. '
                "Name a model that is listed with embedding_dimensions."
            )
        request = submission.request
        self._check_biases(request)
        fit = functools.partial(self._prompts.fit, tenant_limit=submission.max_input_length)
        ids = await self._tokenizer_thread.run(fit, request)
        if len(ids) + len(submission.generated_ids) >= self.model.max_total_tokens:
            message = "the answer broke off, and is too long for the engine that took over."
            raise RequestError(Reason.ENGINE_LOST, message)
        constraint, calls = await self._constraint(submission), self._call_reader(request)
        return Answer(
            submission, ids, self._vocabulary, self.model.max_total_tokens, constraint, calls
        )

    async def token_ids(self, request: TokenizeRequest) -> list[int]:
        return await self._tokenizer_thread.run(self._prompts.tokenize, request)

    async def tokenize(self, request: TokenizeRequest) -> TokenizeResponse:
        return await self._tokenizer_thread.run(self._tokenize, request)

    def close(self) -> None:
        """Waits until no thread uses the vocabulary, so that the model can be freed."""
        self._tokenizer_thread.close()
        self.grammars.close()

    async def _constraint(self, submission: Submission) -> Constraint | None:
        write = functools.partial(
            source_of, calls=self._prompts.call_format, marker_ids=self._marker_ids
        )
        if not (source := await self._tokenizer_thread.run(write, submission.request)):
            return None
        return await self.grammars.constraint(submission.tenant, source, not submission.uncached)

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

    def _tokenize(self, request: TokenizeRequest) -> TokenizeResponse:
        ids = self._prompts.tokenize(request)
        return TokenizeResponse(token_ids=ids, token_texts=self._vocabulary.token_texts(ids))
