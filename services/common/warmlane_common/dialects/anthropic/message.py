"""The Messages API's answers, and its list of models."""

import json
from collections.abc import Iterator, Sequence

from warmlane.v1 import inference_pb2 as api
from warmlane_common.dialects.answer_format import unenforced
from warmlane_common.dialects.anthropic.request import MessagesRequest
from warmlane_common.dialects.blocks import Block, Blocks
from warmlane_common.dialects.errors import Json

_REASONS = {
    api.FINISH_REASON_END_OF_TEXT: "end_turn",
    api.FINISH_REASON_STOP_SEQUENCE: "stop_sequence",
    api.FINISH_REASON_TOOL_CALLS: "tool_use",
}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Message(Blocks):
    def __init__(self, asked: MessagesRequest) -> None:
        super().__init__(asked)
        self._asked = asked

    def _snapshot(self) -> Json:
        return {
            "id": f"msg_{self._request_id}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [self._content(block) for block in self._blocks],
            **self._ending(),
            "usage": self._usage(),
        }

    def _begin(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._snapshot()}

    def _open(self, block: Block) -> Iterator[Json]:
        content = self._content(block)
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def _delta(self, block: Block, text: str) -> Json:
        kind, member = _DELTAS[block.kind]
        delta = {"type": kind, member: text}
        return {"type": "content_block_delta", "index": block.index, "delta": delta}

    def _close(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    def _end(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def _content(self, block: Block) -> Json:
        if block.kind == "call":
            arguments = json.loads(block.text or "{}")
            call = block.call
            return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}
        if block.kind == "reasoning":  # Some clients drop thinking that has no signature.
            return {"type": "thinking", "thinking": block.text, "signature": self._request_id}
        return {"type": "text", "text": block.text}

    def _ending(self) -> Json:
        if not (finish := self._finish):
            return {"stop_reason": None, "stop_sequence": None}
        reason = _REASONS.get(finish.reason, "max_tokens")
        return {
            "stop_reason": reason,
            "stop_sequence": finish.stop if reason == "stop_sequence" else None,
            **unenforced(finish, self._asked),
        }

    def _usage(self) -> Json:
        """Unlike OpenAI's, its count of input tokens leaves out the cached ones."""
        usage = self._finish.usage if self._finish else api.Usage()
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_prompt_tokens,
            "cache_read_input_tokens": usage.cached_prompt_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.generated_tokens,
        }


def describe(model: api.Model) -> Json:
    return {
        "id": model.name,
        "type": "model",
        "display_name": model.name,
        "created_at": "1970-01-01T00:00:00Z",
        "max_input_tokens": model.max_input_length,
    }


def listing(models: Sequence[api.Model]) -> Json:
    first, last = (models[0].name, models[-1].name) if models else (None, None)
    return {"data": map(describe, models), "has_more": False, "first_id": first, "last_id": last}
