"""A scheduler on a made-up machine with a made-up clock."""

import random
from collections import Counter, defaultdict
from dataclasses import dataclass

from warmlane_engine.backend.calibration import OWN_ATTENTION, STOCK_ATTENTION, calibrate
from warmlane_engine.limits import Limits
from warmlane_engine.scheduling.costs import CostModel, Terms
from warmlane_engine.scheduling.lanes import Share
from warmlane_engine.scheduling.plan import Copy, Sequence
from warmlane_engine.scheduling.profile import Profile
from warmlane_engine.scheduling.scheduler import Scheduler

STOCK_PROFILE = STOCK_ATTENTION._replace(row_tokens=4)


@dataclass(frozen=True)
class Machine:
    threads: int
    seconds: Terms
    profile: Profile = STOCK_PROFILE

    def costs(self):
        return CostModel(self.seconds, self.profile)


# Fitted to measured steps of SmolLM2-135M at Q4_0 on two Zen 3 cores.
SMALL = Machine(2, Terms(0.003, 0.0017, 0.001, 0.0006, 6e-6, 1.2e-6, 1.5e-7))
# Estimated, for a 7B model at Q4_0 on 64 cores: 4 GB of weights at 100 GB/s for each call, 14
# GFLOP a token at 5 TFLOP/s, and 512 KiB of KV a cell.
LARGE = Machine(64, Terms(0.04, 0.0028, 0.001, 0.0001, 5e-6, 6e-7, 2e-8))
# Fitted to SmolLM2-1.7B at Q4_K_M on two Ice Lake cores, with our kernels and with the stock ones.
OURS = Machine(
    2, Terms(0.04, 0.0045, 0, 0.0004, 1e-5, 1e-6, 0), OWN_ATTENTION._replace(free_tokens=3)
)
STOCK = Machine(2, Terms(0.09, 0.016, 0.03, 0.001, 3e-5, 3e-6, 1e-7))
# So fast that time never limits a step.
INSTANT = Machine(2, Terms(*[1e-9] * 7))


class Simulation:
    """The scheduler starts from its own calibration, and each call's time is off by up to 20%."""

    def __init__(
        self, machine=INSTANT, cells=32_768, prefill=512, waiting=20, slots=128, partial_hits=True
    ):
        self.machine = machine
        self.limits = Limits(cells - 1, cells, prefill, cells, waiting, slots, partial_hits)
        self._truth = machine.costs()
        self._random = random.Random(0)
        self.costs = calibrate(self._time_prompt, 512, machine.profile)
        self.scheduler = Scheduler(self.limits, self.costs, machine.threads)
        self.now = 0.0
        self.ends = {}  # The length at which each open sequence finishes.
        self.token_times = defaultdict(list)
        self.spent = Counter()  # True thread-seconds, by tenant.
        self._loops = {}
        self.computed_tokens = 0
        self.cores_idle = True
        self.next_token = lambda tokens: self._random.randrange(10**6)  # The model.
        # The backend's cells: for each slot, its tokens, and who computed each and when.
        self._tokens, self._cells = defaultdict(list), defaultdict(list)
        self._holders = Counter()

    def share(self, tenant, **share):
        self.scheduler.set_share(tenant, Share(**share), self.now)

    def text(self, length):
        return [self._random.randrange(10**6) for _ in range(length)]

    def add(self, prompt, answer_tokens=10**9, tenant="", **fields):
        """`prompt` is a list of tokens, or the length of one that is like no other."""
        tokens = self.text(prompt) if isinstance(prompt, int) else list(prompt)
        self.scheduler.add(sequence := Sequence(tokens, tenant, **fields))
        self.ends[sequence] = sequence.max_tokens = len(tokens) + answer_tokens
        return sequence

    def answer(self, prompt, answer_tokens=1, **fields):
        sequence = self.add(prompt, answer_tokens, **fields)
        while sequence in self.ends:
            self.step()
        return sequence

    def keep_open(self, tenant, streams, prompt_tokens, answer_tokens):
        """Callers who send another request as soon as one has been answered."""
        for _ in range(streams):
            request = prompt_tokens, answer_tokens, tenant
            self._loops[self.add(*request)] = request

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        del self.ends[sequence]
        if request := self._loops.pop(sequence, None):
            self._loops[self.add(*request)] = request

    def step(self):
        """Returns the number of tokens that it computed for each sequence."""
        plan = self.scheduler.plan(self.now, self.cores_idle)
        self._check(plan)
        seconds = [self._time(call) for call in plan.calls]
        self.now += sum(seconds)
        for chunk in plan.chunks:
            for drafted in [*chunk.draft, None][: chunk.logits]:
                chunk.sequence.tokens.append(self.next_token(chunk.sequence.tokens))
                self.token_times[chunk.sequence].append(self.now)
                if chunk.sequence.tokens[-1] != drafted:
                    break
        self.scheduler.commit(plan, seconds, self.now)
        for sequence, *_ in plan.chunks:
            if len(sequence.tokens) == self.ends[sequence]:
                self.remove(sequence)
        if not plan.calls and self.ends:
            assert self.scheduler.wake_at(self.now) > self.now, "work waits for no reason"
            self.now = self.scheduler.wake_at(self.now)
        return {chunk.sequence: len(chunk.tokens) for chunk in plan.chunks}

    def run(self, seconds):
        """Returns the threads that each tenant used on average."""
        start, before = self.now, self.spent.copy()
        while self.ends and self.now < start + seconds:
            self.step()
        return {t: (self.spent[t] - before[t]) / (self.now - start) for t in self.spent}

    def _time(self, call):
        seconds = self._truth.call_seconds(call) * self._random.uniform(0.8, 1.2)
        costs = [self._truth.chunk_seconds(chunk.start, len(chunk.tokens)) for chunk in call]
        for chunk, cost in zip(call, costs, strict=True):
            self.spent[chunk.sequence.tenant] += self.machine.threads * seconds * cost / sum(costs)
        return seconds

    def _time_prompt(self, tokens):
        return self._truth.call_seconds([Sequence([0] * tokens, slot=0).next_chunk(tokens)])

    def _check(self, plan):
        """What llama.cpp would abort on, or silently get wrong."""
        for edit in plan.edits:
            self._edit(edit)
        assert self.scheduler.cache.cells == len(self._holders)
        for sequence, slot, start, tokens, *_ in plan.chunks:
            assert 0 <= slot < self.limits.slots
            assert self._tokens[slot] == sequence.tokens[:start]
            assert not start or self._cells[slot][0][0] == sequence.tenant
            cells = [(sequence.tenant, self.computed_tokens + n) for n in range(len(tokens))]
            self.computed_tokens += len(tokens)
            self._append(slot, tokens, cells)
        assert len(self._holders) <= self.limits.max_batch_total_tokens
        largest_call = self.limits.max_batch_prefill_tokens + self.limits.max_sequences
        assert sum(len(chunk.tokens) for chunk in plan.chunks) <= max(largest_call, 32)

    def _edit(self, edit):
        if isinstance(edit, Copy):
            source, slot, length = edit
            assert self.limits.partial_hits and not self._cells[slot]
            self._append(slot, self._tokens[source][:length], self._cells[source][:length])
            return
        assert self.limits.partial_hits or not edit.start
        for cell in self._cells[edit.slot][edit.start :]:
            self._holders[cell] -= 1
            if not self._holders[cell]:
                del self._holders[cell]
        del self._tokens[edit.slot][edit.start :], self._cells[edit.slot][edit.start :]

    def _append(self, slot, tokens, cells):
        self._tokens[slot] += tokens
        self._cells[slot] += cells
        self._holders.update(cells)
