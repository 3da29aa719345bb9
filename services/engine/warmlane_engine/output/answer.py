"""Turns one sequence's logits into tokens, and its tokens into progress for the router."""

from collections.abc import Mapping
from typing import NamedTuple

from warmlane.internal.v1.engine_pb2 import Progress, Submission
from warmlane.v1 import inference_pb2 as api
from warmlane_common.errors import invalid
from warmlane_common.requests import MAX_ALTERNATIVES
from warmlane_engine.backend.vocabulary import Vocabulary
from warmlane_engine.constraints.constraint import Constraint
from warmlane_engine.data.origins import Origin
from warmlane_engine.data.plan import Logits
from warmlane_engine.data.sequence import Sequence
from warmlane_engine.output.detokenizer import Detokenizer
from warmlane_engine.output.logprobs import add_logprobs, log_softmax
from warmlane_engine.output.prompt_scores import PromptScores
from warmlane_engine.output.sampling import Sampler
from warmlane_engine.output.steering import Steering
from warmlane_engine.tools.calls import CallReader

_MOST_BYTES_PER_TOKEN = 32
_MASK_PATIENCE_SECONDS = 0.002  # Within a draft. After that, the rest of the draft is given up.
_SECONDS_PER_LOGIT = 1e-8  # A guess at what scoring costs, until a step has measured it.


class Readers(NamedTuple):
    """What a chat's answer is read with."""

    steering: Steering | None = None
    calls: CallReader | None = None
    markup_texts: Mapping[int, str] = {}  # The control tokens that those two must see as text.


class Answer:
    def __init__(
        self,
        submission: Submission,
        prompt_ids: list[int],
        vocabulary: Vocabulary,
        max_total_tokens: int,
        readers: Readers = Readers(),  # noqa: B008
    ) -> None:
        request = submission.request
        self.id = submission.id
        tokens = [*prompt_ids, *submission.generated_ids]
        self.sequence = Sequence(tokens, submission.tenant, uncached=submission.uncached)
        self.sequence.origin = _origin(request, len(prompt_ids))
        self._vocabulary = vocabulary
        self._constraint: Constraint | None = None
        self._steering, self._calls, self._markup_texts = readers
        self._grammar_ids: list[int] = []  # Those that came before the constraint did.
        self._prompt_tokens = len(prompt_ids)
        self._alternatives = request.logprobs if request.HasField("logprobs") else None
        room = _room_for_alternatives(request, len(prompt_ids))
        limits = filter(None, (request.max_new_tokens, submission.max_new_tokens, room))
        self.sequence.max_tokens = min([max_total_tokens, *(len(prompt_ids) + n for n in limits)])
        self._scores: PromptScores | None = None  # Until they have been sent.
        if request.prompt_logprobs and not submission.generated_ids:
            self._scores = PromptScores(prompt_ids, request.logprobs, vocabulary)
            self.sequence.unscored = range(len(prompt_ids) - 1)
            self.sequence.sampling_seconds = _SECONDS_PER_LOGIT * vocabulary.size
        self._unsent: list[api.Token] = []
        self._reason = api.FINISH_REASON_UNSPECIFIED
        least = max_total_tokens if request.ignore_eos else request.min_new_tokens
        self._min_tokens = len(prompt_ids) + least
        self._sampler = Sampler(request.sampling, prompt_ids)
        self._stops = list(request.stop)
        self._detokenizer = Detokenizer(
            self._stops, self._steering.reader if self._steering else None
        )
        self._resent_tokens = len(submission.generated_ids)  # The caller has these already.
        for token_id in submission.generated_ids:
            if self._accept(api.Token(id=token_id)):
                self._grammar_ids.append(token_id)
            self.sequence.paid = len(tokens) - 1

    def constrain(self, constraint: Constraint) -> None:
        """Must come before the first step. It takes a while if the answer has been resumed."""
        self._constraint = constraint
        if self._grammar_ids:
            constraint.accept(self._grammar_ids)

    def is_ready(self) -> bool:
        return not self._constraint or self._constraint.is_ready()

    def score(self, rows: Logits) -> None:
        assert self._scores
        self._scores.add(rows)

    def consume(self, rows: Logits, draft: list[int]) -> list[int]:
        """Samples a token from each row, and stops after the first that differs from the draft."""
        sampled: list[int] = []
        for logits, drafted in zip(rows, [*draft, None], strict=True):
            position = len(self.sequence.tokens) + len(sampled)
            token = self._choose(logits, position)
            sampled.append(token.id)
            if self._accept(token) and self._constraint:
                self._constraint.accept([token.id], ends=token.id in self._vocabulary.end_ids)
            self._reason = self._reason_to_end(token.id, position)
            if self._reason or token.id != drafted:
                break
            if self._constraint and not self._constraint.is_ready(_MASK_PATIENCE_SECONDS):
                break
        return sampled

    def progress(self) -> Progress:
        progress = Progress(id=self.id, usage=self.usage())
        progress.usage.prompt_tokens = self._prompt_tokens  # All are charged while it runs.
        if self._scores and self._scores.complete:
            progress.prompt_tokens.extend(self._scores.tokens)
            self._scores = None
        if self._reason:
            progress.tool_calls.extend(self._flush(self._reason != api.FINISH_REASON_MAX_TOKENS))
            progress.stop = self._detokenizer.stopped_by
            progress.unenforced.extend(self._constraint.unenforced if self._constraint else ())
            progress.finished = (
                api.FINISH_REASON_TOOL_CALLS if progress.tool_calls else self._reason
            )
        progress.tokens.extend(self._take_unsent())
        return progress

    def cut_short(self) -> Progress:
        self._flush(with_calls=False)
        return Progress(id=self.id, tokens=self._take_unsent(), usage=self.usage())

    def usage(self) -> api.Usage:
        """Counts the prompt only as far as it has been read."""
        return api.Usage(
            prompt_tokens=min(self._prompt_tokens, self.sequence.paid),
            generated_tokens=len(self.sequence.tokens) - self._prompt_tokens,
            thread_seconds=self.sequence.thread_seconds,
            cached_prompt_tokens=self.sequence.cached_tokens,
            reasoning_tokens=self._steering.reasoning_tokens if self._steering else 0,
        )

    def _choose(self, logits: Logits, position: int) -> api.Token:
        logprobs = None if self._alternatives is None else log_softmax(logits)
        token_id = self._next_id(
            logits, self._vocabulary.end_ids if position < self._min_tokens else []
        )
        token = api.Token(id=token_id)
        if logprobs is not None:
            token.piece = self._vocabulary.piece(token_id)
            add_logprobs(token, logprobs, self._alternatives or 0, self._vocabulary)
        return token

    def _next_id(self, logits: Logits, banned_ids: list[int]) -> int:
        steering, choose = self._steering, self._sampler.choose
        if steering and steering.forced_id is not None:
            return steering.forced_id
        if not self._constraint:
            return choose(logits, banned_ids)
        if steering and steering.frees_grammar:
            token_id = choose(logits, banned_ids)
            return steering.close() if token_id in self._vocabulary.end_ids else token_id
        opening_id = steering.opening_id if steering else None
        if opening_id is not None and choose(logits.copy(), banned_ids) == opening_id:
            return opening_id
        self._constraint.restrict(logits)
        return choose(logits, banned_ids)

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

    def _accept(self, token: api.Token) -> bool:
        """Returns whether the token is part of what a grammar would constrain."""
        self._sampler.accept(token.id)
        vocabulary = self._vocabulary
        token.control = token.id in vocabulary.control_texts or token.id in vocabulary.end_ids
        piece = self._control_piece(token.id) if token.control else vocabulary.piece(token.id)
        self._pass_on(self._detokenizer.push(token, piece))
        return self._steering.observe(token.id) if self._steering else True

    def _control_piece(self, token_id: int) -> bytes:
        """A control token is spelled out only if a reader or a stop string looks for it."""
        text = self._vocabulary.control_texts.get(token_id, "")
        is_sought = token_id in self._markup_texts or any(text in stop for stop in self._stops)
        return text.encode() if is_sought else b""

    def _pass_on(self, tokens: list[api.Token]) -> None:
        """Takes the tokens that the stop strings have let through."""
        if self._calls:
            for token in tokens:
                if token.control and token.id not in self._markup_texts:
                    token.text = ""
            tokens = self._calls.push(tokens)
        self._unsent += tokens

    def _flush(self, with_calls: bool) -> list[api.ToolCall]:
        """Releases all that is held back, and returns the calls in it."""
        self._pass_on(self._detokenizer.flush())
        calls = self._calls.take_calls() if self._calls and with_calls else []
        self._unsent += self._calls.flush() if self._calls else []
        return calls

    def _take_unsent(self) -> list[api.Token]:
        tokens, self._unsent = self._unsent, []
        resent, self._resent_tokens = self._resent_tokens, max(0, self._resent_tokens - len(tokens))
        for token in tokens:
            if token.control:
                token.text = token.reasoning = ""
        return tokens[resent:]


def _room_for_alternatives(request: api.GenerateRequest, prompt_tokens: int) -> int | None:
    """The most tokens that the answer may have within MAX_ALTERNATIVES."""
    if not request.logprobs:
        return None
    most = MAX_ALTERNATIVES // request.logprobs
    if not request.prompt_logprobs:
        return most
    if (wanted := prompt_tokens + max(1, request.max_new_tokens)) > most:
        raise invalid(
            f"logprobs is {request.logprobs}, which allows {most:,} tokens in the prompt and the "
            f"answer together; they would have {wanted:,}. Lower it, or shorten them."
        )
    return most - prompt_tokens


def _origin(request: api.GenerateRequest, prompt_tokens: int) -> Origin | None:
    """None if truncation dropped most of the text, which the cache would otherwise keep."""
    turns = tuple((m.role, m.content) for m in request.messages) or (("", request.prompt),)
    tools = tuple(tool.SerializeToString() for tool in request.tools)
    size = sum(len(text.encode()) for _, text in turns) + sum(map(len, tools))
    if size > _MOST_BYTES_PER_TOKEN * prompt_tokens:
        return None
    return Origin(turns, prompt_tokens, tools)
