"""Turns an embedding model's submissions into token ids within its limits."""

from warmlane.internal.v1.engine_pb2 import Submission
from warmlane.v1.inference_pb2 import Model, TokenizeRequest
from warmlane_common.errors import Reason, RequestError, invalid
from warmlane_engine.backend.input_tokenizers import NativeTokenizer, OwnTokenizer
from warmlane_engine.bills import Bill
from warmlane_engine.embedding.vectors import Vectors


class EmbeddingPreparer:
    def __init__(self, tokenizer: OwnTokenizer | NativeTokenizer, model: Model) -> None:
        self.model = model
        self._tokenizer = tokenizer
        frame, framed = tokenizer.encode(""), tokenizer.encode("a")
        self._closing_ids = frame[-1:] if frame[-1:] == framed[-1:] else []
        self._frame_tokens = len(frame)

    async def prepare(self, submission: Submission, bill: Bill) -> Vectors:
        if not submission.HasField("embed"):
            raise invalid(
                f'model "{self.model.name}" is an embedding model, and cannot generate text. '
                "Ask it for embeddings, or name another model."
            )
        return await bill.run(lambda: self._prepare(submission), submission.ByteSize())

    def tokenize(self, request: TokenizeRequest) -> list[int]:
        if request.messages:
            raise invalid(
                f'model "{self.model.name}" is an embedding model, and has no chat template. '
                "Set prompt instead of messages."
            )
        return self._tokenizer.encode(request.prompt)

    def token_texts(self, ids: list[int]) -> list[str]:
        return self._tokenizer.token_texts(ids)

    def _prepare(self, submission: Submission) -> Vectors:
        texts = enumerate(submission.embed.inputs)
        return Vectors(submission, [self._fit(submission, *numbered) for numbered in texts])

    def _fit(self, submission: Submission, index: int, text: str) -> list[int]:
        model, ids = self.model, self._tokenizer.encode(text)
        limit = min(model.max_input_length, submission.max_input_length or model.max_input_length)
        if not ids:
            raise invalid(f"inputs[{index}] holds nothing that the model can read.")
        if len(ids) <= limit:
            return ids
        if submission.embed.truncate and limit > self._frame_tokens:
            return ids[: limit - len(self._closing_ids)] + self._closing_ids
        whose = f'model "{model.name}"' if limit == model.max_input_length else "your tenant"
        raise RequestError(
            Reason.PROMPT_TOO_LONG,
            f"inputs[{index}] has {len(ids):,} tokens; {whose} accepts {limit:,} "
            "(max_input_length). Shorten it or set truncate.",
        )
