"""Opens each request's bill, and paces a lane's side work by its share."""

import functools
from collections import Counter
from collections.abc import Callable

from warmlane_common.side_work import SideWork
from warmlane_engine.bills import Bill
from warmlane_engine.loop.step_loop import StepLoop
from warmlane_engine.scheduling.lanes import Share


class Billing:
    """It belongs to the event loop, and never waits for a step to end."""

    def __init__(self, step_loop: StepLoop) -> None:
        self._step_loop = step_loop
        self._side_work = SideWork[tuple[str, str]]()  # By lane and kind of work.
        self._weights: dict[str, float] = {}

    def open(self, lane: str, share: Callable[[], Share] = Share) -> Bill:
        self._weights[lane] = share().weight
        threads = functools.partial(self._threads, lane, share)
        return Bill(self._side_work, lane, threads, functools.partial(self._step_loop.charge, lane))

    def close(self) -> None:
        """Waits until no thread uses the vocabulary, so that the model can be freed."""
        self._side_work.close()

    def _threads(self, lane: str, share: Callable[[], Share]) -> float:
        """The lane's part of the engine, within its cap, divided among its busy queues."""
        queues = Counter(name for name, _ in list(self._side_work.queues))
        busy = {name: self._weights[name] for name in queues}
        busy |= self._step_loop.busy_weights | {lane: share().weight}
        part = self._step_loop.load.threads * busy[lane] / sum(busy.values())
        return min(part, share().max_threads or part) / max(1, queues[lane])
