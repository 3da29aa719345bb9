"""Turns the submissions of an embedder or a reranker into token ids within its limits."""

from abc import ABC, abstractmethod

from warmlane.internal.v1.engine_pb2 import Submission
from warmlane.v1.inference_pb2 import Model, TokenizeRequest
from warmlane_common.errors import Reason, RequestError, invalid
from warmlane_engine.backend.input_tokenizers import InputTokenizer
from warmlane_engine.bills import Bill
from warmlane_engine.embedding.pairs import Pairs
from warmlane_engine.embedding.vectors import Vectors


class _Preparer(ABC):
    def __init__(self, tokenizer: InputTokenizer, model: Model) -> None:
        self.model = model
        self._tokenizer = tokenizer

    async def prepare(self, submission: Submission, bill: Bill) -> Vectors:
        most_tokens = self.model.max_input_length
        limit = min(most_tokens, submission.max_input_length or most_tokens)
        return await bill.run(lambda: self._prepare(submission, limit), submission.ByteSize())

    def tokenize(self, request: TokenizeRequest) -> list[int]:
        if request.messages:
            raise invalid(
                f'model "{self.model.name}" does not generate text, and has no chat template. '
                "Set prompt instead of messages."
            )
        return self._tokenizer.encode(request.prompt)

    def token_texts(self, ids: list[int]) -> list[str]:
        return self._tokenizer.token_texts(ids)

    @abstractmethod
    def _prepare(self, submission: Submission, limit: int) -> Vectors: ...

    def _too_long(
        self, excess: str, limit: int, advice: str = "Shorten it or set truncate."
    ) -> RequestError:
        model = self.model
        whose = f'model "{model.name}"' if limit == model.max_input_length else "your tenant"
        message = f"{excess}; {whose} accepts {limit:,} (max_input_length). {advice}"
        return RequestError(Reason.PROMPT_TOO_LONG, message)


class EmbeddingPreparer(_Preparer):
    def __init__(self, tokenizer: InputTokenizer, model: Model, normalizes: bool) -> None:
        super().__init__(tokenizer, model)
        self._normalizes = normalizes
        frame, framed = tokenizer.encode(""), tokenizer.encode("a")
        self._closing_ids = frame[-1:] if frame[-1:] == framed[-1:] else []
        self._frame_tokens = len(frame)

    def _prepare(self, submission: Submission, limit: int) -> Vectors:
        request, most = submission.embed, self.model.embedding_dimensions
        if request.dimensions > most:
            raise invalid(
                f'dimensions is {request.dimensions:,}; the vectors of model "{self.model.name}" '
                f"have {most:,}. Lower it, or leave it out."
            )
        inputs = [self._fit(*each, limit, request.truncate) for each in enumerate(request.inputs)]
        return Vectors(submission, inputs, self._normalizes)

    def _fit(self, index: int, text: str, limit: int, truncate: bool) -> list[int]:
        if not (ids := self._tokenizer.encode(text)):
            raise invalid(f"inputs[{index}] holds nothing that the model can read.")
        if len(ids) <= limit:
            return ids
        if truncate and limit > self._frame_tokens:
            return ids[: limit - len(self._closing_ids)] + self._closing_ids
        raise self._too_long(f"inputs[{index}] has {len(ids):,} tokens", limit)


class RerankingPreparer(_Preparer):
    def __init__(self, tokenizer: InputTokenizer, model: Model, pairs: Pairs) -> None:
        super().__init__(tokenizer, model)
        self._pairs = pairs

    def _prepare(self, submission: Submission, limit: int) -> Vectors:
        request = submission.rerank
        up_to_end, closing_ids = self._pairs.pairing(request.query)
        if (tokens := len(up_to_end("")) + len(closing_ids)) >= limit:
            excess = f"query leaves no room for a document: it takes {tokens:,} tokens"
            raise self._too_long(excess, limit, "Shorten it: truncate cuts only documents.")
        inputs, room = [], limit - len(closing_ids)
        for index, document in enumerate(request.documents):
            if len(ids := up_to_end(document)) > room and not request.truncate:
                tokens = len(ids) + len(closing_ids)
                excess = f"documents[{index}] has {tokens:,} tokens with the query"
                raise self._too_long(excess, limit)
            inputs.append(ids[:room] + closing_ids)
        return Vectors(submission, inputs, normalizes=False)
