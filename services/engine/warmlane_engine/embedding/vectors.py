"""The answer to an Embed or Rerank request: its vectors, as progress for the router."""

import itertools

from warmlane.internal.v1.engine_pb2 import Progress, Submission
from warmlane.v1 import inference_pb2 as api
from warmlane_engine.backend.encoder import normalized
from warmlane_engine.data.plan import Rows
from warmlane_engine.data.sequence import Sequence


class Vectors:
    def __init__(self, submission: Submission, inputs: list[list[int]], normalizes: bool) -> None:
        tokens = list(itertools.chain.from_iterable(inputs))
        bounds = [0, *itertools.accumulate(map(len, inputs))]
        self.sequence = Sequence(tokens, submission.tenant, max_tokens=len(tokens))
        self.sequence.input_ends = bounds[1:]
        self.sequence.computed = bounds[submission.embedded_inputs]
        self.id = submission.id
        self._dimensions = submission.embed.dimensions
        self._normalizes = normalizes
        self._unsent: list[list[float]] = []

    def is_ready(self) -> bool:
        return True

    def consume(self, rows: Rows, draft: list[int]) -> list[int]:
        if 0 < self._dimensions < rows.shape[1]:
            rows = rows[:, : self._dimensions]
            rows = normalized(rows) if self._normalizes else rows
        self._unsent += rows.tolist()
        return []

    def progress(self) -> Progress:
        progress = Progress(id=self.id, usage=self.usage())
        for values in self._unsent:
            progress.embeddings.add(values=values)
        self._unsent = []
        if not self.sequence.pending:
            progress.finished = api.FINISH_REASON_END_OF_TEXT
        return progress

    def cut_short(self) -> Progress:
        return Progress(id=self.id, usage=self.usage())

    def usage(self) -> api.Usage:
        sequence = self.sequence
        return api.Usage(prompt_tokens=sequence.computed, thread_seconds=sequence.thread_seconds)
