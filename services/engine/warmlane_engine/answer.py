"""One sequence's way from logits to the progress that its router hears of."""

from typing import Protocol

from warmlane.internal.v1.engine_pb2 import Progress, Submission
from warmlane.v1 import inference_pb2 as api
from warmlane_engine.detokenizer import Detokenizer
from warmlane_engine.sampling import Logits, Sampler
from warmlane_engine.scheduling.plan import Sequence


class OutputVocabulary(Protocol):
    end_ids: list[int]

    def piece(self, token_id: int) -> bytes: ...


class Answer:
    def __init__(
        self,
        submission: Submission,
        prompt_ids: list[int],
        vocabulary: OutputVocabulary,
        max_total_tokens: int,
    ) -> None:
        request = submission.request
        self.id = submission.id
        self.sequence = Sequence(prompt_ids)
        self.started = False
        self._vocabulary = vocabulary
        self._prompt_tokens = len(prompt_ids)
        self._max_tokens = min(
            max_total_tokens, len(prompt_ids) + (request.max_new_tokens or max_total_tokens)
        )
        banned_ids = vocabulary.end_ids if request.ignore_eos else []
        self._sampler = Sampler(request.sampling, prompt_ids, banned_ids)
        self._detokenizer = Detokenizer(request.stop)

    def advance(self, logits: Logits) -> Progress:
        """Samples one token, and appends it to the sequence."""
        token_id = self._sampler.choose(logits)
        self._sampler.accept(token_id)
        self.sequence.tokens.append(token_id)
        ends_text = token_id in self._vocabulary.end_ids
        piece = b"" if ends_text else self._vocabulary.piece(token_id)
        tokens = self._detokenizer.push(token_id, piece)
        if ends_text:
            reason = api.FINISH_REASON_END_OF_TEXT
        elif self._detokenizer.stopped:
            reason = api.FINISH_REASON_STOP_SEQUENCE
        elif len(self.sequence.tokens) >= self._max_tokens:
            reason = api.FINISH_REASON_MAX_TOKENS
        else:
            return Progress(id=self.id, tokens=tokens, usage=self.usage())
        tokens += self._detokenizer.flush()
        return Progress(id=self.id, tokens=tokens, usage=self.usage(), finished=reason)

    def usage(self) -> api.Usage:
        return api.Usage(
            prompt_tokens=self._prompt_tokens,
            generated_tokens=len(self.sequence.tokens) - self._prompt_tokens,
        )
