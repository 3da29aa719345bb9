"""The base of both schedulers: their sequences, and the lanes that take turns by weight."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict

from warmlane.internal.v1.engine_pb2 import Load
from warmlane_engine.data.plan import Plan, Result
from warmlane_engine.data.sequence import OWN_LANES, Purpose, Sequence
from warmlane_engine.scheduling.lanes import Lane, Share


class FairQueue(ABC):
    """A tenant's lane exists for as long as it has a sequence or a link has a share for it."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.fewest_threads = 1  # Each step then uses one thread, so a busy core stalls no other.
        self.sequences: dict[int, Sequence] = {}
        self.lanes: defaultdict[str, Lane] = defaultdict(Lane)
        self._shadows = self.lanes[Purpose.SHADOW.value]
        self._turn = 0.0  # The lowest turn among the lanes that could run in the last step.

    @property
    def busy(self) -> bool:
        """Whether it has any work but shadows."""
        return bool(self._busy_lanes())

    def links_by_lane(self) -> dict[str, set[int]]:
        """The links that have sequences in each of the tenants' lanes."""
        lanes = self.lanes.items()
        return {name: set(lane.links) for name, lane in lanes if name not in OWN_LANES}

    def set_share(self, link: int, lane: str, share: Share, now: float) -> None:
        self.lanes[lane].shares[link] = share
        self._update(lane, now)

    def drop_shares(self, link: int, now: float) -> None:
        for name, lane in list(self.lanes.items()):
            if lane.shares.pop(link, None):
                self._update(name, now)

    def add(self, sequence: Sequence, now: float) -> None:
        if not self.busy:  # Once the engine has been idle, all lanes start level.
            self._turn = max(lane.turn for lane in self.lanes.values())
        self.sequences[sequence.id] = sequence
        self.lanes[sequence.lane].enqueue(sequence)
        self._update(sequence.lane, now)

    def remove(self, sequence: Sequence, now: float) -> None:
        self._release(lane := self.lanes[sequence.lane], sequence)
        del self.sequences[sequence.id]
        lane.links -= Counter([sequence.link])
        if lane.links or not lane.shares:  # An idle lane keeps the share that it last ran on.
            self._update(sequence.lane, now)

    def charge_side_work(self, name: str, thread_seconds: float, now: float) -> None:
        """Counts work that ran beside the steps as if it had been part of one."""
        if lane := self.lanes.get(name):
            lane.turn = max(lane.turn, self._turn)
            lane.charge_turn_and_cap(thread_seconds / self.threads, self.threads, now, now)

    def busy_weights(self) -> dict[str, float]:
        return {name: lane.share.weight for name, lane in self.lanes.items() if lane.links}

    @abstractmethod
    def plan(self, now: float, cores_idle: bool = True) -> Plan:
        """A plan without passes means that nothing can run before `wake_at`."""

    @abstractmethod
    def commit(self, plan: Plan, result: Result, now: float) -> None:
        """Advances the plan's sequences by what was computed and sampled, and bills them."""

    @abstractmethod
    def wake_at(self, now: float) -> float | None:
        """When to plan again after a plan without passes, or None if there is no work."""

    @abstractmethod
    def load(self) -> Load: ...

    @abstractmethod
    def _release(self, lane: Lane, sequence: Sequence) -> None:
        """Takes the sequence out of its lane, and frees what it holds."""

    def _update(self, name: str, now: float) -> None:
        lane = self.lanes[name]
        lane.combine_shares(now)
        if not (lane.links or lane.shares or name in OWN_LANES):
            del self.lanes[name]

    def _line_up(self, ready: list[Lane]) -> None:
        for lane in ready:
            lane.turn = max(lane.turn, self._turn)  # Idle time earns no credit.
        self._turn = min(lane.turn for lane in ready)

    def _busy_lanes(self) -> list[Lane]:
        return [lane for lane in self.lanes.values() if lane.links and lane is not self._shadows]
