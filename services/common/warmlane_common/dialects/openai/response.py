"""The Responses API's answers."""

import functools
import itertools
import json
from collections.abc import Iterator

from warmlane.v1 import inference_pb2 as api
from warmlane_common.dialects.answer_format import unenforced
from warmlane_common.dialects.blocks import Block, Blocks
from warmlane_common.dialects.errors import Json
from warmlane_common.dialects.openai.choices import finish_reason
from warmlane_common.dialects.openai.response_request import ResponseRequest

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT_NAMES = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "call": "function_call_arguments",
}


class Response(Blocks):
    def __init__(self, asked: ResponseRequest, created: int) -> None:
        super().__init__(asked)
        self._asked = asked
        self._numbers = itertools.count()
        repeated = {"instructions", "max_output_tokens", "parallel_tool_calls", "tool_choice"}
        repeated |= {"temperature", "top_p", "truncation", "metadata"}
        self._settings = asked.model_dump(include=repeated) | {
            "created_at": created,
            "store": False,
        }

    def failure(self, error: Json) -> Json:
        """The official client raises only for an event that also has the usual `error`."""
        return {**error["error"], **error, "type": "error", "sequence_number": next(self._numbers)}

    @property
    def _status(self) -> str:
        if not self._finish:
            return "in_progress"
        return "incomplete" if finish_reason(self._finish) == "length" else "completed"

    @functools.cached_property
    def _tools(self) -> list[Json]:
        """Only once the router has taken the request are the parameters known to be JSON."""
        return [
            {"type": "function", **t.model_dump(), "parameters": json.loads(t.parameters or "{}")}
            for t in self._asked.tools
        ]

    def _status_of(self, block: Block) -> str:
        return self._status if self._finish and block is self._blocks[-1] else "completed"

    def _snapshot(self) -> Json:
        is_cut, finish = self._status == "incomplete", self._finish
        return {
            "id": f"resp_{self._request_id}",
            "object": "response",
            "model": self._model,
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(block, self._status_of(block)) for block in self._blocks],
            "usage": _usage(finish.usage) if finish else None,
            **self._settings,
            "tools": self._tools,
            **(unenforced(finish, self._asked) if finish else {}),
        }

    def _begin(self) -> Iterator[Json]:
        for name in "created", "in_progress":
            yield self._event(name, response=self._snapshot())

    def _open(self, block: Block) -> Iterator[Json]:
        item = self._item(block, "in_progress")
        yield self._event("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._about(block, "content_part.added", part=_part(block))

    def _delta(self, block: Block, text: str) -> Json:
        return self._about_text(block, "delta", delta=text)

    def _close(self, block: Block) -> Iterator[Json]:
        if block.kind == "call":
            yield self._about_text(block, "done", name=block.call.name, arguments=block.text)
        else:
            yield self._about_text(block, "done", text=block.text)
            yield self._about(block, "content_part.done", part=_part(block))
        item = self._item(block, self._status_of(block))
        yield self._event("output_item.done", output_index=block.index, item=item)

    def _end(self) -> Iterator[Json]:
        yield self._event(self._status, response=self._snapshot())

    def _item(self, block: Block, status: str) -> Json:
        item, call = {"id": self._id_of(block), "status": status}, block.call
        if block.kind == "call":
            named = {"type": "function_call", "call_id": call.id, "name": call.name}
            return {**item, **named, "arguments": block.text}
        content = [_part(block)] if block.parts else []
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": content}
        return {**item, "type": "message", "role": "assistant", "content": content}

    def _id_of(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._request_id}_{block.index}"

    def _about_text(self, block: Block, stage: str, **members: object) -> Json:
        members |= {"logprobs": []} if block.kind == "text" else {}
        return self._about(block, f"{_EVENT_NAMES[block.kind]}.{stage}", **members)

    def _about(self, block: Block, name: str, /, **members: object) -> Json:
        members |= {} if block.kind == "call" else {"content_index": 0}
        return self._event(name, item_id=self._id_of(block), output_index=block.index, **members)

    def _event(self, name: str, /, **members: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **members}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _usage(usage: api.Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {
            "cached_tokens": usage.cached_prompt_tokens,
            "cache_write_tokens": 0,
        },
        "output_tokens": usage.generated_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.generated_tokens,
    }
