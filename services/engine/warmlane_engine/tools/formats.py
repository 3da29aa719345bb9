"""How a model writes a call, as far as its template tells."""

import json
import re
from typing import Any, NamedTuple

from warmlane.v1.inference_pb2 import Tool


class CallFormat(NamedTuple):
    """A JSON object with the tool's name and its arguments, after a marker."""

    marker: str  # Without one, a call can only be the whole answer.
    after_marker: str
    arguments_key: str

    def writes(self, text: str, name: str) -> bool:
        """Whether `text` has a call of that tool in this format."""
        opening = f'{self.marker}{self.after_marker}{{"name":"{name}","{self.arguments_key}":{{'
        return "".join(opening.split()) in re.sub(r"\s", "", text)


HERMES = CallFormat("<tool_call>", "\n", "arguments")  # Qwen's too.
MISTRAL = CallFormat("[TOOL_CALLS]", "[", "arguments")
LLAMA_3 = CallFormat("", "", "parameters")
FORMATS = HERMES, MISTRAL, LLAMA_3


def parameters_of(tool: Tool) -> dict[str, Any]:
    none = {"properties": {}, "additionalProperties": False}
    return {"type": "object", **(json.loads(tool.parameters) if tool.parameters else none)}
