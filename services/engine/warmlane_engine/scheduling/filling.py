"""Decides how long a step may take, and whose tokens go into it.

When aims collide, the order is: a tenant's cap, its guarantee, inter-token targets, throughput.
"""

from warmlane_engine.limits import Limits
from warmlane_engine.scheduling.costs import ROW_TOKENS, TILE_TOKENS, CostModel
from warmlane_engine.scheduling.lanes import Lane
from warmlane_engine.scheduling.plan import Chunk, Purpose, Sequence

_LONGEST_STEP_SECONDS = 0.5
_SHADOW_STEP_SECONDS = 0.02  # What a live request may have to wait for.
_WORTH_SHARING_TOKENS = 8  # Fewer are computed twice sooner than a step has passed.
_AIM = 0.85  # Of a target. The rest is for sampling, delivery and the cost model's error.
_LEAD = 0.25  # Of a step: how far a lane may get ahead, so that its work comes in useful batches.
_OVERDUE_PART = 0.25  # Of a lane's time, which its decodes must leave to overdue prompts.


class Filling:
    """One step in the making, for lanes that all have a running sequence."""

    def __init__(self, lanes: list[Lane], costs: CostModel, limits: Limits, threads: int) -> None:
        self._lanes = sorted(lanes, key=lambda lane: lane.turn)
        self._costs = costs
        self._limits = limits
        self._threads = threads
        self._chunks: list[Chunk] = []
        self._prompt_tokens_left = limits.max_batch_prefill_tokens
        deepest = max(sequence.computed for lane in lanes for sequence in lane.running)
        # A hair more than the dearest token, so that rounding never leaves one out.
        self._token_seconds = 1.001 * costs.chunk_seconds(deepest, 1)
        self._step_seconds = self._choose_step_seconds()

    def fill(self) -> list[Chunk]:
        """Serves the lanes in turn, but none that is ahead of where the slowest can get to.

        A tenant with few streams can use only a little of a step. If the others took the rest,
        opening more streams would buy more than a share.
        """
        horizon = min(lane.turn + self._demand(lane) / lane.share.weight for lane in self._lanes)
        left_seconds = self._step_seconds
        for lane in self._lanes:
            if lane.turn > horizon:
                break
            allowed = (horizon - lane.turn) * lane.share.weight + _LEAD * self._step_seconds
            left_seconds -= self._serve(lane, min(allowed, self._capped(lane), left_seconds))
        return self._chunks

    @property
    def longest_seconds(self) -> float:
        return self._costs.seconds.call + self._step_seconds

    def _choose_step_seconds(self) -> float:
        """The time for chunks. Splitting a lane's decodes over steps would not help its pauses."""
        overhead = self._costs.seconds.call
        targets = [
            max(_AIM * lane.share.inter_token_seconds - overhead, 1.001 * self._seconds(decodes))
            for lane in self._lanes
            if (decodes := lane.decodes)
        ]
        shadow = self._lanes[0].running[0].purpose is Purpose.SHADOW
        longest = _SHADOW_STEP_SECONDS if shadow else _LONGEST_STEP_SECONDS
        seconds = min([longest - overhead, *targets])
        return max(seconds, ROW_TOKENS * self._token_seconds)

    def _demand(self, lane: Lane) -> float:
        return min(self._seconds(lane.running), self._capped(lane))

    def _capped(self, lane: Lane) -> float:
        """A capped lane takes a little of each step rather than all of one and then a pause."""
        part = min(1, (lane.share.max_threads or self._threads) / self._threads)
        return max(part * self._step_seconds, ROW_TOKENS * self._token_seconds)

    def _serve(self, lane: Lane, seconds: float) -> float:
        """Adds up to `seconds` of a lane's work, and returns how much."""
        prompts = lane.prompts
        overdue = sorted((s for s in prompts if s.overdue), key=lambda s: s.last_step)
        reserved = max(_OVERDUE_PART * seconds, self._token_seconds) if overdue else 0
        left = seconds
        for sequence in sorted(lane.decodes, key=lambda s: s.last_step):
            if self._costs.chunk_seconds(sequence.computed, 1) > left - reserved:
                break
            left -= self._add(sequence, 1)
        line = _leaders(overdue + [sequence for sequence in prompts if not sequence.overdue])
        served = 0
        for sequence in line:
            if not (count := self._prompt_tokens(sequence, left)):
                break
            left -= self._add(sequence, count)
            self._prompt_tokens_left -= count
            served += 1
            if count < sequence.pending:
                break
        self._age(lane, [sequence for sequence in line[served:] if not sequence.overdue])
        return seconds - left

    def _prompt_tokens(self, sequence: Sequence, seconds: float) -> int:
        at_most = min(sequence.pending, self._prompt_tokens_left)
        count = self._costs.tokens_within(seconds, sequence.computed, at_most)
        if count == at_most:
            return count
        beside = sum(len(chunk.tokens) for chunk in self._chunks) if count < TILE_TOKENS else 0
        odd_tokens = (beside + count) % ROW_TOKENS
        return count - odd_tokens if count > odd_tokens else count

    def _age(self, lane: Lane, left_out: list[Sequence]) -> None:
        lane.full_steps = lane.full_steps + 1 if left_out else 0
        if left_out and lane.full_steps >= self._limits.max_waiting_tokens:
            left_out[0].overdue, lane.full_steps = True, 0

    def _add(self, sequence: Sequence, count: int) -> float:
        self._chunks.append(sequence.next_chunk(count))
        return self._costs.chunk_seconds(sequence.computed, count)

    def _seconds(self, sequences: list[Sequence]) -> float:
        most = self._limits.max_batch_prefill_tokens
        return sum(self._costs.chunk_seconds(s.computed, min(s.pending, most)) for s in sequences)


def _leaders(line: list[Sequence]) -> list[Sequence]:
    """Leaves out each prompt whose next tokens one before it is about to put into the cache."""
    leaders: dict[object, Sequence] = {}
    for sequence in line:
        upcoming = sequence.tokens[: sequence.computed + _WORTH_SHARING_TOKENS]
        can_follow = sequence.pending > _WORTH_SHARING_TOKENS and not sequence.uncached
        leaders.setdefault(tuple(upcoming) if can_follow else sequence, sequence)
    return list(leaders.values())
