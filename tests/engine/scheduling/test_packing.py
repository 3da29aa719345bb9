"""Steps of an embedding model on two threads, in which a token takes one a millisecond."""

import itertools
from collections import Counter, deque

import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmlane_engine.data.plan import Result
from warmlane_engine.data.sequence import Sequence
from warmlane_engine.limits import Limits
from warmlane_engine.scheduling.lanes import Share
from warmlane_engine.scheduling.packing import Packer

LIMITS = Limits(256, 256, 100, 512, max_waiting_tokens=0, max_sequences=16)


class Loop:
    def __init__(self, **shares):
        self.now, self.tokens, self.open = 0.0, Counter(), deque()
        self.packer = Packer(LIMITS, token_thread_seconds=0.005, threads=2)  # A poor first guess.
        for lane, share in shares.items():
            self.packer.set_share(0, lane, share, self.now)

    def add(self, tenant, lengths):
        ends = list(itertools.accumulate(lengths))
        self.packer.add(sequence := Sequence([0] * ends[-1], tenant, input_ends=ends), self.now)
        return sequence

    def step(self):
        """Keeps two steps open, and ends the older."""
        while len(self.open) < 2:
            if (plan := self.packer.plan(self.now)).passes:
                self.open.append((plan, self.now))
            elif self.open:
                break
            else:
                self.now = self.packer.wake_at(self.now)
        plan, began = self.open.popleft()
        seconds = sum(len(chunk.tokens) for chunk in plan.chunks) / 1000
        self.now = max(self.now, began + seconds)
        self.packer.commit(plan, Result({}, [seconds]), self.now)
        for chunk in plan.chunks:
            sequence = self.packer.sequences[chunk.sequence_id]
            self.tokens[sequence.tenant] += len(chunk.tokens)
            if not sequence.pending:
                self.packer.remove(sequence, self.now)
        return plan


def test_inputs_of_different_requests_and_tenants_share_a_step():
    loop = Loop()
    sequences = [loop.add("a", [10, 20]), loop.add("a", [30]), loop.add("b", [40])]
    loop.step()
    assert not loop.packer.busy
    assert [s.thread_seconds for s in sequences] == pytest.approx([0.03, 0.03, 0.04])


def test_a_query_is_in_the_next_step_or_behind_its_own_tenants_corpus_in_the_one_after():
    loop = Loop()
    loop.add("bulk", [25] * 2048)
    for _ in range(10):
        other, own = loop.add("web", [10]), loop.add("bulk", [10])
        loop.step()  # This one may have been open already.
        loop.step()
        assert not other.pending
        loop.step()
        assert not own.pending


def test_a_corpus_ends_however_many_queries_keep_coming():
    loop = Loop()
    corpus = loop.add("a", [50] * 20)
    for _ in range(20):
        for _ in range(20):
            loop.add("a", [10])
        loop.step()
    assert not corpus.pending


def test_busy_tenants_get_tokens_by_weight_whatever_their_inputs_lengths():
    loop = Loop(a=Share(weight=3), b=Share(weight=1))
    loop.add("a", [10] * 2048)
    loop.add("b", [200] * 2048)
    for _ in range(200):
        loop.step()
    assert loop.tokens["a"] / loop.tokens["b"] == pytest.approx(3, rel=0.05)


def test_a_cap_holds_on_an_idle_engine():
    loop = Loop(a=Share(max_threads=0.5))
    corpus = loop.add("a", [20] * 500)
    while corpus.pending:
        loop.step()
    assert corpus.thread_seconds / loop.now == pytest.approx(0.5, rel=0.05)


@given(st.lists(st.tuples(st.sampled_from("abc"), st.lists(st.integers(1, 256), min_size=1))))
def test_every_input_is_read_once_and_whole_within_the_backends_limits(requests):
    loop = Loop()
    sequences = [loop.add(tenant, lengths) for tenant, lengths in requests]
    by_id = {sequence.id: sequence for sequence in sequences}
    while loop.packer.busy:
        chunks, inputs = loop.step().chunks, 0
        for chunk in chunks:
            sequence = by_id[chunk.sequence_id]
            ends = [end for end in sequence.input_ends if chunk.start < end <= sequence.computed]
            assert ends[-1] == sequence.computed
            assert [chunk.start + n for n in itertools.accumulate(chunk.input_lengths)] == ends
            inputs += len(ends)
        assert inputs <= LIMITS.max_sequences
        assert inputs == 1 or sum(len(c.tokens) for c in chunks) <= LIMITS.max_batch_prefill_tokens
    assert loop.tokens.total() == sum(len(sequence.tokens) for sequence in sequences)
