"""The sample of live requests that waits to be sent to the warmer."""

import random
from collections import deque
from collections.abc import Callable

from warmlane.internal.v1.warmer_pb2 import Sample

MOST_SAMPLES = 64
MOST_BYTES = 2 * 2**20


class SampleQueue:
    """Bounded and lossy: when it is full, the oldest sample goes."""

    def __init__(self, draw: Callable[[], float] = random.random) -> None:
        self.fraction = 0.0
        self._draw = draw
        self._samples: deque[Sample] = deque()
        self._bytes = 0

    def wants(self, recurs: bool) -> bool:
        """Always takes a prefix that recurs: a quiet tenant's could go undrawn for a long time."""
        return self.fraction > 0 and (recurs or self._draw() < self.fraction)

    def add(self, sample: Sample) -> None:
        self._samples.append(sample)
        self._bytes += sample.ByteSize()
        while len(self._samples) > MOST_SAMPLES or self._bytes > MOST_BYTES:
            self._bytes -= self._samples.popleft().ByteSize()

    def take(self) -> list[Sample]:
        """Removes and returns all samples, oldest first."""
        samples, self._samples, self._bytes = self._samples, deque(), 0
        return list(samples)

    def forget(self, tenant: str) -> None:
        for sample in self.take():
            if sample.tenant != tenant:
                self.add(sample)
