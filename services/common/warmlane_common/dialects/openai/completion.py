"""A completion of raw text: its request and its choices."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Self

from pydantic import model_validator

from warmlane.v1 import inference_pb2 as api
from warmlane_common.dialects.bodies import Count, Neutral, Refused, Texts, no_token_ids
from warmlane_common.dialects.errors import Json
from warmlane_common.dialects.logprobs import logprob, prompt_logprob
from warmlane_common.dialects.openai.choices import Choices, finish_reason
from warmlane_common.dialects.openai.options import Options

_DEFAULT_TOKENS = 16
_CURE = "With lm-eval, add tokenized_requests=False to --model_args"
_MOST_DROPPED_CHARACTERS = 32  # By a tokenizer, between two tokens.

_Answer = api.GenerateResponse | api.GenerateStreamResponse


class CompletionRequest(Options):
    unsupported: ClassVar[Neutral] = {**Options.unsupported, "suffix": [""]}

    prompt: Annotated[Texts, no_token_ids(_CURE)]
    echo: bool = False
    best_of: Count = 1
    logprobs: Count | None = None

    @model_validator(mode="after")
    def _check_support(self) -> Self:
        if not self.prompt or not all(self.prompt):
            raise Refused("prompt", "is empty")
        if self.best_of not in (1, self.n):
            raise Refused("best_of", "is not supported. Leave it out, or send the value of n")
        return self

    @property
    def only_echoes(self) -> bool:
        """Generate needs one token at least, so that token is then generated and dropped."""
        return self.echo and 0 in (self.max_tokens, self.max_completion_tokens, self.n_predict)

    def requests(self) -> list[api.GenerateRequest]:
        prompts = [
            api.GenerateRequest(
                prompt=text,
                max_new_tokens=1 if self.only_echoes else None,
                logprobs=self.logprobs,
                prompt_logprobs=self.echo and self.logprobs is not None,
            )
            for text in self.prompt
        ]
        return self.fan_out(prompts, _DEFAULT_TOKENS)


class CompletionChoices(Choices):
    id_prefix = "cmpl"
    whole_object = event_object = "text_completion"

    def __init__(self, asked: CompletionRequest, created: int) -> None:
        super().__init__(asked, asked.requests(), created)
        self._asked = asked
        self._offsets = [len(text) for text in asked.prompt for _ in range(asked.n)]

    def whole(self, answers: Sequence[api.GenerateResponse], request_id: str) -> Json:
        for answer in answers:
            self._drop_unwanted(answer)
        return super().whole(answers, request_id)

    def _parts(self, index: int, chunk: api.GenerateStreamResponse) -> list[Json]:
        self._drop_unwanted(chunk)
        return [self._choice(index, chunk)]

    def _drop_unwanted(self, answer: _Answer) -> None:
        if self._asked.only_echoes:
            answer.text = ""
            del answer.tokens[:]
            if answer.HasField("finish"):
                answer.finish.reason = api.FINISH_REASON_MAX_TOKENS
                answer.finish.usage.generated_tokens = 0

    def _choice(self, index: int, answer: _Answer) -> Json:
        echoes = self._asked.echo and answer.request_id  # Only a stream's first chunk has one.
        return {
            "index": index,
            "text": self.requests[index].prompt + answer.text if echoes else answer.text,
            "logprobs": None if self._asked.logprobs is None else self._logprobs(index, answer),
            "finish_reason": finish_reason(answer.finish) if answer.HasField("finish") else None,
        }

    def _logprobs(self, index: int, answer: _Answer) -> Json:
        # Harnesses drop the last entry as the generated one, even if that token ended the text.
        generated = [token for token in answer.tokens if self._asked.echo or not token.control]
        offsets = _offsets_in(self.requests[index].prompt, answer.prompt_tokens)
        for token in generated:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(token.text)
        tokens = [*answer.prompt_tokens, *generated]
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [prompt_logprob(token) for token in tokens],
            "top_logprobs": [_likeliest(token) for token in tokens],
            "text_offset": offsets,
        }


def _offsets_in(prompt: str, tokens: Sequence[api.Token]) -> list[int]:
    """Works from the end, which truncation keeps. An added token, such as BOS, covers no text."""
    backwards, end = [], len(prompt)
    for token in reversed(tokens):
        text, bare = token.text, token.text.removeprefix(" ")
        if prompt.endswith(bare, 0, end) and not prompt.endswith(text, 0, end):
            text = bare  # The tokenizer added the space.
        first = max(0, end - len(text) - _MOST_DROPPED_CHARACTERS)
        if (start := prompt.rfind(text, first, end)) >= 0:
            end = start
        backwards.append(end)
    return backwards[::-1]


def _likeliest(token: api.Token) -> dict[str, float] | None:
    """Log-probabilities by text, with the chosen token. Among equal texts the likeliest wins."""
    if not token.HasField("logprob"):
        return None
    by_text: dict[str, float] = {}
    for other in token.alternatives:
        by_text.setdefault(other.text, logprob(other))
    by_text.setdefault(token.text, logprob(token))
    return by_text
