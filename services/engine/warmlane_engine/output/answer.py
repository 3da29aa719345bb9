"""Turns one sequence's logits into tokens, and its tokens into progress for the router."""

from warmlane.internal.v1.engine_pb2 import Progress, Submission
from warmlane.v1 import inference_pb2 as api
from warmlane_common.requests import MAX_ALTERNATIVES
from warmlane_engine.backend.vocabulary import Vocabulary
from warmlane_engine.constraints.constraint import Constraint
from warmlane_engine.data.origins import Origin
from warmlane_engine.data.plan import Logits
from warmlane_engine.data.sequence import Sequence
from warmlane_engine.output.detokenizer import Detokenizer
from warmlane_engine.output.logprobs import likeliest, log_softmax
from warmlane_engine.output.sampling import Sampler
from warmlane_engine.tools.calls import CallReader

_MOST_BYTES_PER_TOKEN = 32
_MASK_PATIENCE_SECONDS = 0.002  # Within a draft. After that, the rest of the draft is given up.


class Answer:
    def __init__(
        self,
        submission: Submission,
        prompt_ids: list[int],
        vocabulary: Vocabulary,
        max_total_tokens: int,
        calls: CallReader | None = None,
    ) -> None:
        request = submission.request
        self.id = submission.id
        tokens = [*prompt_ids, *submission.generated_ids]
        self.sequence = Sequence(tokens, submission.tenant, uncached=submission.uncached)
        self.sequence.origin = _origin(request, len(prompt_ids))
        self._vocabulary = vocabulary
        self._constraint: Constraint | None = None
        self._calls = calls
        self._prompt_tokens = len(prompt_ids)
        self._alternatives = request.logprobs if request.HasField("logprobs") else None
        room = request.logprobs and MAX_ALTERNATIVES // request.logprobs
        limits = filter(None, (request.max_new_tokens, submission.max_new_tokens, room))
        self.sequence.max_tokens = min([max_total_tokens, *(len(prompt_ids) + n for n in limits)])
        self._unsent: list[api.Token] = []
        self._reason = api.FINISH_REASON_UNSPECIFIED
        least = max_total_tokens if request.ignore_eos else request.min_new_tokens
        self._min_tokens = len(prompt_ids) + least
        self._sampler = Sampler(request.sampling, prompt_ids)
        self._detokenizer = Detokenizer(request.stop)
        for token_id in submission.generated_ids:
            self._accept(api.Token(id=token_id))
            self.sequence.paid = len(tokens) - 1
        self._flush()  # The caller has these already.

    def constrain(self, constraint: Constraint) -> None:
        """Must come before the first step. It takes a while if the answer has been resumed."""
        self._constraint = constraint
        if generated_ids := self.sequence.tokens[self._prompt_tokens :]:
            constraint.accept(generated_ids)

    def is_ready(self) -> bool:
        return not self._constraint or self._constraint.is_ready()

    def consume(self, rows: Logits, draft: list[int]) -> list[int]:
        """Samples a token from each row, and stops after the first that differs from the draft."""
        sampled: list[int] = []
        for logits, drafted in zip(rows, [*draft, None], strict=True):
            position = len(self.sequence.tokens) + len(sampled)
            token = self._choose(logits, position)
            sampled.append(token.id)
            self._unsent += self._accept(token)
            self._reason = self._reason_to_end(token.id, position)
            if self._reason or token.id != drafted:
                break
            if self._constraint and not self._constraint.is_ready(_MASK_PATIENCE_SECONDS):
                break
        return sampled

    def progress(self) -> Progress:
        tokens, self._unsent = self._unsent, []
        progress = Progress(id=self.id, tokens=tokens, usage=self.usage())
        progress.usage.prompt_tokens = self._prompt_tokens  # All are charged while it runs.
        if self._reason:
            if self._calls and self._reason != api.FINISH_REASON_MAX_TOKENS:
                progress.tokens.extend(self._calls.push(self._detokenizer.flush()))
                progress.tool_calls.extend(self._calls.take_calls())
            progress.tokens.extend(self._flush())
            progress.stop = self._detokenizer.stopped_by
            progress.finished = (
                api.FINISH_REASON_TOOL_CALLS if progress.tool_calls else self._reason
            )
        return progress

    def cut_short(self) -> Progress:
        return Progress(id=self.id, tokens=self._flush(), usage=self.usage())

    def usage(self) -> api.Usage:
        """Counts the prompt only as far as it has been read."""
        return api.Usage(
            prompt_tokens=min(self._prompt_tokens, self.sequence.paid),
            generated_tokens=len(self.sequence.tokens) - self._prompt_tokens,
            thread_seconds=self.sequence.thread_seconds,
            cached_prompt_tokens=self.sequence.cached_tokens,
        )

    def _choose(self, logits: Logits, position: int) -> api.Token:
        logprobs = None if self._alternatives is None else log_softmax(logits)
        if self._constraint:
            self._constraint.restrict(logits)
        too_soon = position < self._min_tokens
        token_id = self._sampler.choose(logits, self._vocabulary.end_ids if too_soon else ())
        if self._constraint:
            self._constraint.accept([token_id], ends=token_id in self._vocabulary.end_ids)
        token = api.Token(id=token_id)
        if logprobs is not None:
            token.logprob = logprobs[token_id]
            for other in likeliest(logprobs, self._alternatives or 0):
                text = self._vocabulary.piece(other).decode(errors="ignore")
                token.alternatives.add(id=other, text=text, logprob=logprobs[other])
        return token

    def _reason_to_end(self, token_id: int, position: int) -> "api.FinishReason.ValueType":
        if token_id in self._vocabulary.end_ids:
            return api.FINISH_REASON_END_OF_TEXT
        if self._detokenizer.stopped_by:
            return api.FINISH_REASON_STOP_SEQUENCE
        if self._constraint and self._constraint.complete:
            return api.FINISH_REASON_END_OF_TEXT
        if position + 1 >= self.sequence.max_tokens:
            return api.FINISH_REASON_MAX_TOKENS
        return api.FINISH_REASON_UNSPECIFIED

    def _accept(self, token: api.Token) -> list[api.Token]:
        self._sampler.accept(token.id)
        vocabulary = self._vocabulary
        token.control = token.id in vocabulary.control_texts or token.id in vocabulary.end_ids
        tokens = self._detokenizer.push(token, b"" if token.control else vocabulary.piece(token.id))
        return self._calls.push(tokens) if self._calls else tokens

    def _flush(self) -> list[api.Token]:
        tokens = self._detokenizer.flush()
        return self._calls.push(tokens) + self._calls.flush() if self._calls else tokens


def _origin(request: api.GenerateRequest, prompt_tokens: int) -> Origin | None:
    """None if truncation dropped most of the text, which the cache would otherwise keep."""
    turns = tuple((m.role, m.content) for m in request.messages) or (("", request.prompt),)
    tools = tuple(tool.SerializeToString() for tool in request.tools)
    size = sum(len(text.encode()) for _, text in turns) + sum(map(len, tools))
    if size > _MOST_BYTES_PER_TOKEN * prompt_tokens:
        return None
    return Origin(turns, prompt_tokens, tools)
