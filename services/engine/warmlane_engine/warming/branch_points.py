"""Finds where later prompts are likely to part from this one, which is where checkpoints pay."""

import itertools
import math
from collections.abc import Collection

from warmlane.internal.v1.engine_pb2 import Submission
from warmlane.v1.inference_pb2 import GenerateRequest, Message, TokenizeRequest
from warmlane_common.errors import RequestError
from warmlane_engine.bills import Bill
from warmlane_engine.cache.checkpoints import LEAST_GAP_TOKENS
from warmlane_engine.data.origins import common_length
from warmlane_engine.input.prepare import Preparer
from warmlane_engine.output.answer import Answer

_TAIL_TOKENS = 8  # Room for the header of an answer, which the next turn may write differently.
_LONG_PART = 0.8


class BranchingPreparer(Preparer):
    """Also gives each sequence its branch points."""

    async def prepare(self, submission: Submission, bill: Bill) -> Answer:
        answer = await super().prepare(submission, bill)
        sequence, request = answer.sequence, submission.request
        prompt = sequence.tokens[: len(sequence.tokens) - len(submission.generated_ids)]

        def find() -> list[int]:
            openings = [common_length(opening, prompt) for opening in self._openings(request)]
            return branch_points(prompt, openings, set(self._vocabulary.end_ids))

        if not sequence.uncached:
            sequence.branch_points = await bill.run(find, submission.ByteSize())
        return answer

    def _openings(self, request: GenerateRequest) -> list[list[int]]:
        """The tools with the first system message, and with all of them, before an empty turn.

        No token marks their end where a template makes them part of the first user's turn.
        """
        system = list(itertools.takewhile(lambda m: m.role == "system", request.messages))
        if not (system or request.tools):
            return []
        counts = sorted({min(1, len(system)), len(system)})
        chats = [
            TokenizeRequest(
                messages=[*system[:count], Message(role="user")],
                tools=request.tools,
                reasoning_effort=request.reasoning_effort,
                chat_template_kwargs=request.chat_template_kwargs,
            )
            for count in counts
        ]
        try:
            return list(map(self.tokenize, chats))
        except RequestError:
            return []


def branch_points(prompt: list[int], openings: list[int], end_ids: Collection[int]) -> list[int]:
    """Positions in `prompt`, in order. `openings` are those where its tools and system text end."""
    points = [0]

    def add(point: int) -> None:
        if point < len(prompt) and all(abs(point - p) >= LEAST_GAP_TOKENS for p in points):
            points.append(point)

    # A chat's earlier turns got their checkpoints when they were its last.
    turns = [position for position, token in enumerate(prompt[:-1], start=1) if token in end_ids]
    for point in *openings, *reversed(turns[-2:]), *turns[:1], len(prompt) - _TAIL_TOKENS:
        add(max(0, point))
    # A long text often ends in the part that varies, such as a date or a question about it.
    for start, end in itertools.pairwise(sorted(points)):
        add(start + math.ceil(_LONG_PART * (end - start)))
    return sorted(points[1:])
