"""A scheduler on a made-up machine with a made-up clock."""

import bisect
import random
from collections import Counter, defaultdict

from tests.engine.scheduling.machines import INSTANT, Work
from warmlane_engine.backend.calibration import OWN_ATTENTION, STOCK_ATTENTION, calibrate
from warmlane_engine.cache.checkpoints import new_cache
from warmlane_engine.data.plan import Copy, Result
from warmlane_engine.data.sequence import Sequence
from warmlane_engine.limits import Limits
from warmlane_engine.scheduling.lanes import Share
from warmlane_engine.scheduling.prompt_lookup import PromptLookup
from warmlane_engine.scheduling.scheduler import Scheduler


class Simulation:
    """The scheduler starts from its own calibration, and each pass's time is off by up to 20%."""

    def __init__(self, machine=INSTANT, cells=32_768, prefill=512, waiting=20, slots=128, **state):
        """`state` may give `partial_hits` and `rollback_tokens`."""
        self.machine = machine
        self.limits = Limits(cells - 1, cells, prefill, cells, waiting, slots, **state)
        self._random = random.Random(0)
        attention = STOCK_ATTENTION if machine.stock_attention else OWN_ATTENTION
        self.costs = calibrate(lambda n: machine.pass_seconds([Work(0, n)]), 512, attention)
        self.scheduler = Scheduler(
            self.limits, self.costs, machine.threads, new_cache, PromptLookup()
        )
        self.now = 0.0
        self.ends = {}  # The length at which each open sequence finishes.
        self.token_times = defaultdict(list)
        self.spent = Counter()  # True thread-seconds, by tenant.
        self.sampling_seconds = Counter()  # For each step of a sequence, by tenant.
        self._loops = {}
        self.computed_tokens = 0
        self.cores_idle = True
        self.next_token = lambda tokens: self._random.randrange(10**6)  # The model.
        # The backend's cells: for each slot, its tokens, and who computed each and when.
        self._tokens, self._cells = defaultdict(list), defaultdict(list)
        self._holders = Counter()
        self._drafted = Counter()  # For each slot, the tokens that it can still take back.
        self._rolled_back = set()

    def share(self, tenant, link=0, **share):
        self.scheduler.set_share(link, tenant, Share(**share), self.now)

    def text(self, length):
        return [self._random.randrange(10**6) for _ in range(length)]

    def add(self, prompt, answer_tokens=10**9, tenant="", **fields):
        """`prompt` is a list of tokens, or the length of one that is like no other."""
        tokens = self.text(prompt) if isinstance(prompt, int) else list(prompt)
        self.scheduler.add(sequence := Sequence(tokens, tenant, **fields), self.now)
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
        self.scheduler.remove(sequence, self.now)
        del self.ends[sequence]
        if request := self._loops.pop(sequence, None):
            self._loops[self.add(*request)] = request

    def step(self):
        """Returns the number of tokens that it computed for each sequence."""
        plan = self.scheduler.plan(self.now, self.cores_idle)
        self._check(plan)
        seconds = [self._time(chunks) for chunks in plan.passes]
        self.now += sum(seconds)
        stepped = {self.scheduler.sequences[chunk.sequence_id]: chunk for chunk in plan.chunks}
        tokens = {s.id: self._sample(s, chunk) for s, chunk in stepped.items() if chunk.logits}
        sampling = {
            s.id: self.sampling_seconds[s.tenant] * (chunk.scored + bool(chunk.logits))
            for s, chunk in stepped.items()
            if chunk.rows
        }
        for sequence in stepped:
            self.spent[sequence.tenant] += self.machine.threads * sampling.get(sequence.id, 0)
        self.now += sum(sampling.values())
        self.scheduler.commit(plan, Result(tokens, seconds, sampling), self.now)
        for sequence in stepped:
            if len(sequence.tokens) == self.ends[sequence]:
                self.remove(sequence)
        if not plan.passes and self.ends:
            assert self.scheduler.wake_at(self.now) > self.now, "work waits for no reason"
            self.now = self.scheduler.wake_at(self.now)
        return {sequence: len(chunk.tokens) for sequence, chunk in stepped.items()}

    def run(self, seconds):
        """Returns the threads that each tenant used on average."""
        start, before = self.now, self.spent.copy()
        while self.ends and self.now < start + seconds:
            self.step()
        return {t: (self.spent[t] - before[t]) / (self.now - start) for t in self.spent}

    def _sample(self, sequence, chunk):
        sampled = []
        for drafted in [*chunk.draft, None]:
            sampled.append(self.next_token(sequence.tokens + sampled))
            self.token_times[sequence].append(self.now)
            if sampled[-1] != drafted:
                break
        return sampled

    def _time(self, chunks):
        works = [Work(c.start, len(c.tokens), c.rows, self._shared(c, chunks[0])) for c in chunks]
        seconds = self.machine.pass_seconds(works) * self._random.uniform(0.8, 1.2)
        parts = list(map(self.machine.work_seconds, works))
        for chunk, part in zip(chunks, parts, strict=True):
            tenant = self.scheduler.sequences[chunk.sequence_id].tenant
            self.spent[tenant] += self.machine.threads * seconds * part / sum(parts)
        return seconds

    def _shared(self, chunk, first):
        """The cells that two chunks really share, whatever the plan says."""
        ours, theirs = self._cells[chunk.slot], self._cells[first.slot]
        positions = range(0 if chunk is first else min(chunk.start, first.start))
        return bisect.bisect(positions, False, key=lambda n: ours[n] != theirs[n])

    def _check(self, plan):
        """What llama.cpp would abort on, or silently get wrong."""
        for edit in plan.edits:
            self._edit(edit)
        assert self.scheduler.cache.cells == len(self._holders)
        for sequence_id, slot, start, tokens, logits, *_ in plan.chunks:
            sequence = self.scheduler.sequences[sequence_id]
            assert 0 <= slot < self.limits.slots
            assert self._tokens[slot] == sequence.tokens[:start]
            assert not start or self._cells[slot][0][0] == sequence.tenant
            cells = [(sequence.tenant, self.computed_tokens + n) for n in range(len(tokens))]
            self.computed_tokens += len(tokens)
            self._append(slot, tokens, cells)
            self._drafted[slot] = max(0, logits - 1)
            self._rolled_back.discard(slot)
            if self._drafted[slot] and self.limits.rollback_tokens is not None:
                assert len(plan.chunks) == 1 and logits - 1 <= self.limits.rollback_tokens
        assert len(self._holders) <= self.limits.max_batch_total_tokens
        assert sum(chunk.scored for chunk in plan.chunks) <= 32
        largest_step = self.limits.max_batch_prefill_tokens + self.limits.max_sequences
        assert sum(len(chunk.tokens) for chunk in plan.chunks) <= max(largest_step, 32)

    def _edit(self, edit):
        if isinstance(edit, Copy):
            source, slot, length = edit
            assert not self._cells[slot]
            if not self.limits.partial_hits:
                assert length == len(self._tokens[source]) and source not in self._rolled_back
            self._append(slot, self._tokens[source][:length], self._cells[source][:length])
            return
        drafted = self._drafted.pop(edit.slot, 0)
        self._rolled_back.discard(edit.slot)
        if edit.start and not self.limits.partial_hits:
            assert len(self._tokens[edit.slot]) - edit.start <= drafted
            self._rolled_back.add(edit.slot)
        for cell in self._cells[edit.slot][edit.start :]:
            self._holders[cell] -= 1
            if not self._holders[cell]:
                del self._holders[cell]
        del self._tokens[edit.slot][edit.start :], self._cells[edit.slot][edit.start :]

    def _append(self, slot, tokens, cells):
        self._tokens[slot] += tokens
        self._cells[slot] += cells
        self._holders.update(cells)
