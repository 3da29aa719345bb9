"""One request's way from inputs to the vectors that its router hears of."""

import itertools

import numpy as np
from numpy.typing import NDArray

from warmlane.internal.v1.engine_pb2 import Progress, Submission
from warmlane.v1 import inference_pb2 as api
from warmlane_engine.scheduling.plan import Sequence


class Vectors:
    shown = False  # Nobody sees a part of them.

    def __init__(self, submission: Submission, inputs: list[list[int]]) -> None:
        tokens = list(itertools.chain.from_iterable(inputs))
        bounds = [0, *itertools.accumulate(map(len, inputs))]
        self.sequence = Sequence(
            tokens,
            submission.tenant,
            live_lane=submission.lane,
            max_tokens=len(tokens),
            input_ends=bounds[1:],
            computed=bounds[submission.embedded_inputs],
        )
        self._id = submission.id
        self._unsent: list[list[float]] = []

    def advance(self, rows: NDArray[np.float32], draft: list[int]) -> None:
        self._unsent += rows.tolist()

    def progress(self) -> Progress:
        """What is new since the last call."""
        progress = Progress(id=self._id, usage=self._usage())
        for values in self._unsent:
            progress.embeddings.add(values=values)
        self._unsent = []
        if not self.sequence.pending:
            progress.finished = api.FINISH_REASON_END_OF_TEXT
        return progress

    def cut_short(self, timed_out: bool) -> Progress:
        if timed_out:
            return Progress(id=self._id, usage=self._usage(), timed_out=True)
        return Progress(id=self._id, usage=self._usage(), cancelled=True)

    def _usage(self) -> api.Usage:
        sequence = self.sequence
        return api.Usage(prompt_tokens=sequence.computed, thread_seconds=sequence.thread_seconds)
