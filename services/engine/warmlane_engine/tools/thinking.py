"""How models mark their reasoning."""

from enum import Enum
from typing import NamedTuple


class Phase(Enum):
    START = "start"  # The model may yet open its reasoning.
    REASONING = "reasoning"
    ANSWER = "answer"


class ThinkingFormat(NamedTuple):
    opens: str
    closes: str
    bridge: str = "\n\n"  # Follows `closes`, before an answer or a call.
    lead: str = ""  # Follows the bridge, before an answer.
    wrapping: tuple[str, ...] = ()  # Other markup, which is no part of the answer wherever it is.
    last_line_end: str = ""  # Precedes `closes`. Without it, a model may go on with its sentence.

    @property
    def cutoff(self) -> str:
        """What ends reasoning that the model has not ended itself."""
        return self.last_line_end + self.closes

    @property
    def markup(self) -> str:
        return "".join([self.opens, self.closes, self.bridge, self.lead, *self.wrapping])

    def phase_after(self, prompt: str) -> Phase:
        if (end := prompt[-200:].rstrip()).endswith(self.opens):
            return Phase.REASONING
        return Phase.ANSWER if end.endswith(self.closes) else Phase.START


def _tags(name: str) -> ThinkingFormat:
    return ThinkingFormat(f"<{name}>", f"</{name}>", last_line_end="\n")


_HARMONY_FINAL = "<|channel|>final<|message|>"
THINKING_FORMATS = (
    ThinkingFormat(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        bridge="<|start|>assistant",
        lead=_HARMONY_FINAL,
        wrapping=(
            *("<|start|>assistant", "<|end|>", _HARMONY_FINAL, "<|channel|>commentary<|message|>"),
            "<|channel|>final <|constrain|>json<|message|>",
            "<|channel|>final <|constrain|>JSON<|message|>",
        ),
    ),
    ThinkingFormat("<|channel>thought", "<channel|>", bridge=""),
    ThinkingFormat(
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        bridge="",
        wrapping=("<|START_TEXT|>", "<|END_TEXT|>", "<|START_RESPONSE|>", "<|END_RESPONSE|>"),
    ),
    ThinkingFormat(
        "<|think|>",
        "<|end|>",
        bridge="<|begin|>assistant",
        lead="<|content|>",
        wrapping=("<|begin|>assistant", "<|content|>", "<|end|>"),
    ),
    ThinkingFormat("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", bridge="\n"),
    ThinkingFormat("[THINK]", "[/THINK]", bridge=""),
    *map(_tags, ("think", "seed:think", "mm:think", "ifm|think", "think:opensource")),
)
