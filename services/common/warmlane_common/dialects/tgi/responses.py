"""TGI's responses."""

import math
import re
from collections.abc import Iterator, Sequence

from warmlane.v1 import inference_pb2 as api
from warmlane_common.dialects.answer_format import unenforced
from warmlane_common.dialects.errors import Json
from warmlane_common.dialects.logprobs import logprob, prompt_logprob
from warmlane_common.dialects.tgi.requests import Generation

_REASONS = {
    api.FINISH_REASON_END_OF_TEXT: "eos_token",
    api.FINISH_REASON_STOP_SEQUENCE: "stop_sequence",
}
_MOST_DROPPED_CHARACTERS = 32


class Answer:
    """`full_text` is the route's default for return_full_text."""

    def __init__(self, asked: Generation, full_text: bool) -> None:
        self._asked = asked
        self._given = given = asked.parameters
        full_text = full_text if given.return_full_text is None else given.return_full_text
        self._texts = [asked.inputs if full_text else ""]
        self._streamed_tokens = 0

    def whole(self, answer: api.GenerateResponse) -> Json:
        stop = _kept_stop(answer.finish)
        body: Json = {"generated_text": "".join([*self._texts, answer.text, stop])}
        if self._given.detailed:
            prefill = [
                {"id": token.id, "text": token.text, "logprob": prompt_logprob(token)}
                for token in answer.prompt_tokens
            ]
            tokens = [_token(token, token.control) for token in answer.tokens]
            if stop:
                tokens[-1]["text"] += stop
            body["details"] = self._details(answer.finish) | {"prefill": prefill, "tokens": tokens}
            if self._given.top_n_tokens:
                body["details"]["top_tokens"] = [_top_tokens(token) for token in answer.tokens]
        return body | unenforced(answer.finish, self._asked)

    def events(self, _: int, chunk: api.GenerateStreamResponse) -> list[Json]:
        """One event for each token. An answer's last event also has its whole text."""
        self._texts.append(chunk.text)
        events = [self._event(token) for token in chunk.tokens]
        if chunk.HasField("finish"):
            # A time limit can end an answer whose tokens have all been sent.
            events = events or [self._event(api.Token(control=True))]
            stop, last = _kept_stop(chunk.finish), events[-1]
            last |= unenforced(chunk.finish, self._asked)
            last["token"]["text"] += stop
            last["generated_text"] = "".join([*self._texts, stop])
            if self._given.details:
                input_length = chunk.finish.usage.prompt_tokens
                last["details"] = self._details(chunk.finish) | {"input_length": input_length}
        return events

    def _event(self, token: api.Token) -> Json:
        self._streamed_tokens += 1
        event = {"index": self._streamed_tokens, "token": _token(token, token.control)}
        if self._given.top_n_tokens:
            event["top_tokens"] = _top_tokens(token)
        return event | {"generated_text": None, "details": None}

    def _details(self, finish: api.Finish) -> Json:
        return {
            "finish_reason": _REASONS.get(finish.reason, "length"),
            "generated_tokens": finish.usage.generated_tokens,
            "seed": finish.seed if self._given.samples else None,
        }


def _kept_stop(finish: api.Finish) -> str:
    """TGI keeps a stop string in the answer, unless it names the token that ends the text."""
    return finish.stop if finish.reason == api.FINISH_REASON_STOP_SEQUENCE else ""


def _token(token: api.Token | api.Alternative, special: bool) -> Json:
    return {"id": token.id, "text": token.text, "logprob": logprob(token), "special": special}


def _top_tokens(token: api.Token) -> list[Json]:
    return [_token(other, token.control and other.id == token.id) for other in token.alternatives]


def headers(inputs: str, finish: api.Finish) -> dict[str, str]:
    total_ms = finish.timings.total.ToMilliseconds()
    queued_ms = finish.timings.queued.ToMilliseconds()
    values = {
        "x-compute-type": "cpu",
        "x-compute-time": total_ms / 1000,
        "x-compute-characters": len(inputs),
        "x-total-time": total_ms,
        "x-validation-time": 0,  # It is part of the queue time.
        "x-queue-time": queued_ms,
        "x-inference-time": total_ms - queued_ms,
        "x-time-per-token": (total_ms - queued_ms) // max(finish.usage.generated_tokens, 1),
        "x-prompt-tokens": finish.usage.prompt_tokens,
        "x-generated-tokens": finish.usage.generated_tokens,
    }
    return {name: str(value) for name, value in values.items()}


def token_spans(inputs: str, tokenized: api.TokenizeResponse) -> Iterator[Json]:
    """Offsets count characters. A token that the tokenizer added, such as BOS, covers none."""
    start = 0
    for token_id, text in zip(tokenized.token_ids, tokenized.token_texts, strict=True):
        stop = start + len(text)
        if not inputs.startswith(text, start):
            # A tokenizer may add a space, drop characters or change their case.
            word = re.compile(re.escape(text.strip().removeprefix("##")), re.IGNORECASE)
            found = word.search(inputs, start, stop + _MOST_DROPPED_CHARACTERS)
            start, stop = found.span() if found else (start, start)
        yield {"id": token_id, "text": inputs[start:stop], "start": start, "stop": stop}
        start = stop


def unit_vector(values: Sequence[float]) -> list[float]:
    length = math.hypot(*values) or 1
    return [value / length for value in values]


def info(models: Sequence[api.Model], version: str) -> Json:
    model = min(
        models, key=lambda model: (not model.is_default, model.reranks, model.embedding_dimensions)
    )
    embeds = model.embedding_dimensions > 0
    return {
        "model_id": model.name,
        "model_sha": model.digest.removeprefix("sha256:") or None,
        "model_device_type": "cpu",
        "model_pipeline_tag": "feature-extraction" if embeds else "text-generation",
        "max_best_of": 1,
        "max_input_length": model.max_input_length,
        "max_input_tokens": model.max_input_length,
        "max_total_tokens": model.max_total_tokens,
        "router": "warmlane",
        "version": version,
    }
