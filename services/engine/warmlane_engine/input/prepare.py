"""Turns submissions into answers that the step loop can take, without holding that loop up."""

from warmlane.internal.v1.engine_pb2 import Submission
from warmlane.v1.inference_pb2 import GenerateRequest, Model, TokenizeRequest
from warmlane_common.errors import Reason, RequestError, invalid
from warmlane_engine.backend.vocabulary import Vocabulary
from warmlane_engine.bills import Bill
from warmlane_engine.constraints.grammars import Grammars
from warmlane_engine.constraints.sources import callable_tools, source_of
from warmlane_engine.constraints.translation import Source
from warmlane_engine.input.chats import Chats
from warmlane_engine.input.prompts import Prompts
from warmlane_engine.output.answer import Answer, Readers
from warmlane_engine.output.reasoning import ReasoningReader
from warmlane_engine.output.steering import Steering, ThinkingIds
from warmlane_engine.tools.calls import CallReader
from warmlane_engine.tools.thinking import Phase
from warmlane_engine.tools.values import parameters_of


class Preparer:
    def __init__(self, chats: Chats, vocabulary: Vocabulary, model: Model) -> None:
        self.model = model
        self.grammars = Grammars(vocabulary.for_grammars)
        self._prompts = Prompts(chats, model)
        self._vocabulary = vocabulary
        self._calls, self._thinking = chats.with_tools.calls, chats.thinking
        self._markup_texts = {
            i: text
            for i, text in vocabulary.control_texts.items()
            if text in chats.markup and i not in vocabulary.end_ids
        }
        # llguidance lets no text in a grammar match these, so a grammar must name them by id.
        self._special_ids = {text: i for i, text in self._markup_texts.items()} | {
            text: i
            for text, i in vocabulary.user_ids.items()
            if text[:1] + text[-1:] == "<>" and text in chats.markup and i not in vocabulary.end_ids
        }
        form = self._thinking
        parts = (form.opens, form.cutoff, form.bridge, form.lead) if form else [""] * 4
        self._thinking_ids = ThinkingIds(*map(chats.tokenizer.encode_markup, parts))

    async def prepare(self, submission: Submission, bill: Bill) -> Answer:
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
        ids, phase = self._prompts.fit(request, submission.max_input_length)
        if len(ids) + len(submission.generated_ids) >= most_tokens:
            message = "the answer broke off, and is too long for the engine that took over."
            raise RequestError(Reason.ENGINE_LOST, message)
        lead = self._thinking.lead if self._thinking and not request.continue_final_message else ""
        source = source_of(request, self._calls, self._special_ids, lead)
        steering = self._steering(request, phase, source)
        schemas = {tool.name: parameters_of(tool) for tool in callable_tools(request).values()}
        calls = CallReader(self._calls, schemas) if schemas else None
        readers = Readers(steering, calls, self._markup_texts if steering or calls else {})
        return Answer(submission, ids, self._vocabulary, most_tokens, readers), source

    def _steering(
        self, request: GenerateRequest, phase: Phase | None, source: Source | None
    ) -> Steering | None:
        if not (self._thinking and phase):
            return None
        budget = request.max_reasoning_tokens if request.HasField("max_reasoning_tokens") else None
        if request.reasoning_effort == "none":  # The model may open its reasoning all the same.
            budget = 0
        ids = self._thinking_ids
        # The lead is in a continued message already, and in a grammar that has calls.
        if request.continue_final_message or (source and source.fields_by_line):
            ids = ids._replace(lead=[])
        return Steering(ReasoningReader(self._thinking, phase), ids, budget, bool(source))

    def _check_biases(self, request: GenerateRequest) -> None:
        for token_id in request.sampling.logit_bias:
            if not 0 <= token_id < self._vocabulary.size:
                raise invalid(
                    f"sampling.logit_bias has the token id {token_id}; model "
                    f'"{self.model.name}" has ids from 0 to {self._vocabulary.size - 1}.'
                )
