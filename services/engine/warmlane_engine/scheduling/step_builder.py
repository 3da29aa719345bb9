"""Decides how long a step may take, and whose tokens go into it.

When aims collide, the order is: a tenant's cap, its guarantee, inter-token targets, throughput.
"""

import functools
import math

from warmlane_engine.data.plan import Chunk, Pass
from warmlane_engine.data.sequence import MOST_SCORED_TOKENS, Purpose, Sequence
from warmlane_engine.limits import Limits
from warmlane_engine.scheduling.costs import CostModel
from warmlane_engine.scheduling.lanes import Lane
from warmlane_engine.scheduling.tiles import gather_tile

_LONGEST_STEP_SECONDS = 0.5
_LONGEST_LONE_STEP_SECONDS = 3.0  # What a request that arrives just then may have to wait for.
_SHADOW_STEP_SECONDS = 0.02  # What a live request may have to wait for.
_AIM = 0.9  # Of a target. The rest is for sampling, delivery and the cost model's error.
_LEAST_WORK = 0.5  # Of a pass's fixed cost. Less work would hardly shorten a step.
_LEAD = 0.25  # Of a step: how far a lane may get ahead, so that its work comes in useful batches.
_OVERDUE_PART = 0.25  # Of a lane's time, which its decodes must leave to overdue prompts.
_WORTH_SHARING_TOKENS = 8  # Computing fewer twice is quicker than waiting a step to share them.
_BURST_PROMPTS = 3
# The fraction that a pass's fixed cost may add to the cost of the prompts that it reads.
_STREAMING_OVERHEAD = 0.2  # Beside streams.
_BURST_OVERHEAD = 0.1  # Beside streams, in a burst.
_LONE_OVERHEAD = 0.04  # When they keep nobody else waiting.
_SLACK = 1.001  # So that rounding never leaves a token out.


class StepBuilder:
    """Builds one step from lanes that can each step."""

    def __init__(
        self, lanes: list[Lane], costs: CostModel, limits: Limits, threads: int, alone: bool
    ) -> None:
        """`alone` says that no other lane has work, not even one that its cap holds back."""
        self.chunks: list[Chunk] = []
        self.tiles: list[Pass] = []  # More chunks, which are cheap only in exactly these passes.
        self._lanes = sorted(lanes, key=lambda lane: lane.turn)
        self._costs = costs
        self._limits = limits
        self._threads = threads
        self._prompt_tokens_left = limits.max_batch_prefill_tokens
        self._scored_tokens_left = MOST_SCORED_TOKENS
        line_of = _line if limits.partial_hits else _line_for_checkpoints
        self._lines = {lane: line_of(lane.prompts) for lane in lanes}
        self._tile_of = {lane: gather_tile(line, costs) for lane, line in self._lines.items()}
        self._decode_seconds = {lane: self._seconds(lane.decodes) for lane in self._lanes}
        deepest = max(sequence.computed for lane in lanes for sequence in lane.running)
        self._token_seconds = _SLACK * costs.chunk_seconds(deepest, 1)
        row_seconds = costs.profile.row_tokens * self._token_seconds
        row_seconds += max(s.sampling_seconds for lane in lanes for s in lane.running)
        self._shortest_seconds = max(row_seconds, _LEAST_WORK * costs.seconds.forward_pass)
        self._step_seconds = self._choose_step_seconds(alone)

    @property
    def longest_seconds(self) -> float:
        return self._costs.seconds.forward_pass + self._step_seconds

    def fill(self) -> None:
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

    def _choose_step_seconds(self, alone: bool) -> float:
        """The time for chunks, on top of a pass's fixed cost."""
        lane, first = self._lanes[0], self._lanes[0].running[0]
        longest = _SHADOW_STEP_SECONDS if first.purpose is Purpose.SHADOW else _LONGEST_STEP_SECONDS
        room = longest - self._costs.seconds.forward_pass
        # Background work must not hold up the next request that arrives.
        if alone and not lane.decodes and not first.background:
            efficient = self._efficient_seconds(first, _LONE_OVERHEAD)
            room = max(room, min(efficient, _LONGEST_LONE_STEP_SECONDS))
        targets = [self._target(lane, room) for lane in self._lanes if lane.decodes]
        return max(min([room, *targets]), self._shortest_seconds)

    def _target(self, lane: Lane, room_seconds: float) -> float:
        # Splitting a lane's decodes over steps would not shorten its pauses.
        needed = _SLACK * self._decode_seconds[lane]
        burst = lane.prompts and len(lane.prompts) + len(lane.waiting) >= _BURST_PROMPTS
        if burst and lane.share.yields_to_bursts:
            tile = self._tile_of[lane]
            if tile and needed + self._costs.pass_seconds(tile) <= room_seconds:
                needed += self._costs.pass_seconds(tile)
            else:
                needed += self._efficient_seconds(lane.prompts[0], _BURST_OVERHEAD)
        allowed = _AIM * lane.share.inter_token_seconds - self._costs.seconds.forward_pass
        # Where a shorter step is efficient already, the rest of the target is kept as a margin.
        return max(min(allowed, self._ample_seconds), allowed / 2, needed)

    @functools.cached_property
    def _ample_seconds(self) -> float:
        """Enough for all decodes, and an efficient chunk of the deepest prompt."""
        if not (prompts := [prompt for line in self._lines.values() for prompt in line]):
            return math.inf
        deepest = max(prompts, key=lambda prompt: prompt.computed)
        chunk_seconds = self._efficient_seconds(deepest, _STREAMING_OVERHEAD)
        return sum(self._decode_seconds.values()) + chunk_seconds

    def _efficient_seconds(self, prompt: Sequence, overhead: float) -> float:
        tokens = self._costs.efficient_tokens(overhead)
        return _SLACK * self._costs.chunk_seconds(prompt.computed, tokens)

    def _demand(self, lane: Lane) -> float:
        return min(self._seconds(lane.running), self._capped(lane))

    def _capped(self, lane: Lane) -> float:
        """A capped lane takes a little of each step rather than all of one and then a pause."""
        part = min(1, (lane.share.max_threads or self._threads) / self._threads)
        return max(part * self._step_seconds, self._shortest_seconds)

    def _serve(self, lane: Lane, seconds: float) -> float:
        """Adds up to `seconds` of a lane's work, and returns how much."""
        line, tile = self._lines[lane], self._tile_of[lane]
        overdue = bool(line) and line[0].overdue
        reserved = max(_OVERDUE_PART * seconds, self._token_seconds) if overdue else 0
        left = seconds
        for sequence in sorted(lane.decodes, key=lambda s: s.last_step):
            if self._chunk_seconds(sequence, 1) > left - reserved:
                break
            left -= self._add(sequence, 1)
        tile_tokens = sum(len(chunk.tokens) for chunk in tile)
        may_tile = len(tile) > 1 and self._prompt_tokens_left >= tile_tokens
        if may_tile and (tile_seconds := self._costs.pass_seconds(tile)) <= _SLACK * left:
            self.tiles.append(tile)
            self._prompt_tokens_left -= tile_tokens
            left, served = left - tile_seconds, [chunk.sequence_id for chunk in tile]
        else:
            left, served = self._read(line, left)
        self._age(lane, [s for s in line if not s.overdue and s.id not in served])
        return seconds - left

    def _read(self, line: list[Sequence], seconds: float) -> tuple[float, list[int]]:
        """Adds prompt chunks. Returns the seconds that are left, and the ids that were served."""
        served = []
        for sequence in line:
            if not (count := self._prompt_tokens(sequence, seconds)):
                break
            seconds -= self._add(sequence, count)
            self._prompt_tokens_left -= count
            self._scored_tokens_left -= sequence.scored_tokens(count)
            served.append(sequence.id)
            if count < sequence.readable:
                break
        return seconds, served

    def _prompt_tokens(self, sequence: Sequence, seconds: float) -> int:
        at_most = min(sequence.readable, self._prompt_tokens_left)
        if sequence.scored_tokens(at_most):
            counts = range(min(at_most, self._scored_tokens_left), 0, -1)
            count = next((n for n in counts if self._chunk_seconds(sequence, n) <= seconds), 0)
        else:
            count = self._costs.tokens_within(seconds, sequence.computed, at_most)
        if count == at_most:
            return count
        return self._costs.profile.trim(count, sum(len(chunk.tokens) for chunk in self.chunks))

    def _age(self, lane: Lane, left_out: list[Sequence]) -> None:
        lane.full_steps = lane.full_steps + 1 if left_out else 0
        if left_out and lane.full_steps >= self._limits.max_waiting_tokens:
            left_out[0].overdue, lane.full_steps = True, 0

    def _add(self, sequence: Sequence, count: int) -> float:
        self.chunks.append(sequence.next_chunk(count))
        return self._chunk_seconds(sequence, count)

    def _chunk_seconds(self, sequence: Sequence, count: int) -> float:
        scored = sequence.scored_tokens(count)
        sampling_seconds = sequence.sampling_seconds * (1 if sequence.pending == 1 else scored)
        return self._costs.chunk_seconds(sequence.computed, count, scored) + sampling_seconds

    def _seconds(self, sequences: list[Sequence]) -> float:
        most = self._limits.max_batch_prefill_tokens
        return sum(self._chunk_seconds(s, min(s.readable, most)) for s in sequences if s.pending)


def _line(prompts: list[Sequence]) -> list[Sequence]:
    """Prompts in reading order, overdue ones first. Of those that go on alike, only the first."""
    leaders: dict[object, Sequence] = {}
    for sequence in _overdue_first(prompts):
        upcoming = sequence.tokens[: sequence.computed + _WORTH_SHARING_TOKENS]
        can_follow = sequence.pending > _WORTH_SHARING_TOKENS and _takes_hits(sequence)
        leaders.setdefault((sequence.cache_key, *upcoming) if can_follow else sequence, sequence)
    return list(leaders.values())


def _line_for_checkpoints(prompts: list[Sequence]) -> list[Sequence]:
    """As `_line`, where a prompt can follow another only to a checkpoint that it will leave."""
    leaders: list[Sequence] = []
    for sequence in _overdue_first(prompts):
        if not (_takes_hits(sequence) and any(_leads(leader, sequence) for leader in leaders)):
            leaders.append(sequence)
    return leaders


def _takes_hits(sequence: Sequence) -> bool:
    return not (sequence.uncached or sequence.unscored)


def _leads(leader: Sequence, follower: Sequence) -> bool:
    first = follower.computed + _WORTH_SHARING_TOKENS
    stop = next((stop for stop in leader.stops if first <= stop < len(follower.tokens)), 0)
    is_alike = stop > 0 and leader.cache_key == follower.cache_key
    return is_alike and leader.tokens[:stop] == follower.tokens[:stop]


def _overdue_first(prompts: list[Sequence]) -> list[Sequence]:
    return sorted(prompts, key=lambda s: (not s.overdue, s.overdue and s.last_step))
