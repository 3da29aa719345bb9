"""Collects the step loop's news, and decides when to pass it on."""

from collections import defaultdict
from collections.abc import Callable

from warmlane.internal.v1.engine_pb2 import Progress

Listener = Callable[[list[Progress]], None]
"""Receives the news of the answers that were submitted with it."""

# Each report wakes three processes on the cores that run the model, so quick steps share one.
_REPORT_SECONDS = 0.03


class Reports:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._news: defaultdict[Listener, list[Progress]] = defaultdict(list)
        self._publish_at = 0.0

    def add(self, listener: Listener, progress: Progress, urgent: bool) -> None:
        self._news[listener].append(progress)
        if urgent:
            self._publish_at = 0

    def publish(self, next_step_seconds: float | None) -> None:
        """Holds the news back only if another step is coming, and will end in time."""
        now = self._clock()
        can_wait = next_step_seconds is not None and now + next_step_seconds < self._publish_at
        if self._news and not can_wait:
            self._publish_at = now + _REPORT_SECONDS
            while self._news:
                listener, news = self._news.popitem()
                listener(news)
