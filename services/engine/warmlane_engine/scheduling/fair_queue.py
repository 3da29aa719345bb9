"""What every scheduler shares: lanes that take turns by weight, and its face to the step loop."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from warmlane_engine.scheduling.lanes import Lane, Share
from warmlane_engine.scheduling.plan import Plan, Purpose, Sequence


@dataclass(frozen=True)
class Load:
    """The fields of the link's message of that name."""

    threads: int
    running_sequences: int
    waiting_sequences: int
    max_sequences: int
    token_thread_seconds: float
    batch_sequences: int
    used_cells: int = 0
    total_cells: int = 0
    cached_cells: int = 0


class Turns(ABC):
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.fewest_threads = 1  # So many meet at no barrier, so crowded cores stall none of them.
        self._lanes: defaultdict[str, Lane] = defaultdict(Lane)
        self._shadows = self._lanes[Purpose.SHADOW.value]
        self._step = 0
        self._turn = 0.0  # The lowest turn among the lanes that could run in the last step.

    @property
    def busy(self) -> bool:
        """Whether it has any work but shadows."""
        return bool(self._busy_lanes())

    @property
    def lanes(self) -> Mapping[str, Lane]:
        return self._lanes

    def set_share(self, lane: str, share: Share, now: float) -> None:
        self._lanes[lane].reshare(share, now)

    def add(self, sequence: Sequence) -> None:
        if not self.busy:  # After a lull, nobody owes anybody.
            self._turn = max((lane.turn for lane in self._lanes.values()), default=0)
        self._lanes[sequence.lane].waiting.append(sequence)

    @abstractmethod
    def remove(self, sequence: Sequence) -> None: ...

    @abstractmethod
    def forget(self, tenant: str) -> None:
        """Drops what is cached for it."""

    @abstractmethod
    def plan(self, now: float, cores_idle: bool = True) -> Plan:
        """A plan without calls means that nothing can run before `wake_at`."""

    @abstractmethod
    def commit(self, plan: Plan, call_seconds: list[float], now: float) -> None:
        """Call it once the tokens that the step yielded have been added to their sequences."""

    @abstractmethod
    def wake_at(self, now: float) -> float | None:
        """When to plan again after a plan without calls, or None if there is no work."""

    @abstractmethod
    def load(self) -> Load: ...

    def _line_up(self, ready: list[Lane]) -> None:
        for lane in ready:
            lane.turn = max(lane.turn, self._turn)  # Idle time earns no credit.
        self._turn = min(lane.turn for lane in ready)

    def _busy_lanes(self) -> list[Lane]:
        lanes = (lane for lane in self._lanes.values() if lane is not self._shadows)
        return [lane for lane in lanes if lane.running or lane.waiting]
