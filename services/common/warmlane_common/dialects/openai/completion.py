"""A completion of raw text: its request and its choices."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Self

from pydantic import model_validator

from warmlane.v1 import inference_pb2 as api
from warmlane_common.dialects.bodies import Count, Neutral, Refused, Texts, no_token_ids
from warmlane_common.dialects.errors import Json
from warmlane_common.dialects.logprobs import logprob
from warmlane_common.dialects.openai.choices import Choices, finish_reason
from warmlane_common.dialects.openai.options import Options

_DEFAULT_TOKENS = 16
_CURE = "With lm-eval, add tokenized_requests=False to --model_args"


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
        if self.echo and self.logprobs is not None:
            raise Refused("echo", "is not supported with logprobs, since a prompt has none")
        return self

    def requests(self) -> list[api.GenerateRequest]:
        prompts = [api.GenerateRequest(prompt=text, logprobs=self.logprobs) for text in self.prompt]
        return self.fan_out(prompts, _DEFAULT_TOKENS)


class CompletionChoices(Choices):
    id_prefix = "cmpl"
    whole_object = event_object = "text_completion"

    def __init__(self, asked: CompletionRequest, created: int) -> None:
        super().__init__(asked, asked.requests(), created)
        self._asked = asked
        self._offsets = [len(text) for text in asked.prompt for _ in range(asked.n)]

    def _choice(
        self, index: int, answer: api.GenerateResponse | api.GenerateStreamResponse
    ) -> Json:
        echoes = self._asked.echo and answer.request_id  # Only a stream's first chunk has one.
        return {
            "index": index,
            "text": self.requests[index].prompt + answer.text if echoes else answer.text,
            "logprobs": self._logprobs(index, answer.tokens),
            "finish_reason": finish_reason(answer.finish) if answer.HasField("finish") else None,
        }

    def _parts(self, index: int, chunk: api.GenerateStreamResponse) -> list[Json]:
        return [self._choice(index, chunk)]

    def _logprobs(self, index: int, tokens: Sequence[api.Token]) -> Json | None:
        if self._asked.logprobs is None:
            return None
        tokens = [token for token in tokens if not token.control]
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(token.text)
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [logprob(token) for token in tokens],
            "top_logprobs": [_likeliest(token) for token in tokens],
            "text_offset": offsets,
        }


def _likeliest(token: api.Token) -> dict[str, float]:
    """Log-probabilities by text, with the chosen token. Among equal texts the likeliest wins."""
    by_text: dict[str, float] = {}
    for other in token.alternatives:
        by_text.setdefault(other.text, logprob(other))
    by_text.setdefault(token.text, logprob(token))
    return by_text
