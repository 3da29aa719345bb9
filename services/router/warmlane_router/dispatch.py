"""Keeps each answer on some engine until it ends, and each tenant's shares up to date."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator

from warmlane.internal.v1.engine_pb2 import Progress
from warmlane_common.errors import Reason, RequestError
from warmlane_router.accounts import Account, Lane
from warmlane_router.admission import waited_too_long
from warmlane_router.generation import EngineLost, Generation, OutOfTime
from warmlane_router.link import Link
from warmlane_router.pool import Pool
from warmlane_router.shares import share
from warmlane_router.steering import Steering
from warmlane_router.strikes import Strikes

_RESTART_SECONDS = 120.0


class Dispatcher:
    """A generation is placed, stranded or ended.

    Engines and timers move it, so a caller that has stopped reading delays nothing.
    """

    def __init__(self, pool: Pool, steering: Steering) -> None:
        self.warming_seconds = 0.0  # How long a restarted engine may stay closed.
        self._pool = pool
        self._steering = steering
        self._placed: dict[Generation, tuple[Link, int]] = {}
        self._stranded: dict[Generation, asyncio.TimerHandle] = {}
        self._streams: dict[Lane, Counter[Link]] = {}
        self._strikes = Strikes()

    @contextlib.asynccontextmanager
    async def running(self, generation: Generation) -> AsyncIterator[None]:
        """Leaving the scope stops the generation, and awaits its final usage."""
        self._place(generation, await self._pool.require(generation.model))
        later, settings = asyncio.get_running_loop().call_later, generation.settings
        timers = (
            later(settings.max_queue_wait, self._stop_if_queued, generation),
            later(settings.max_runtime, self._stop, generation, OutOfTime()),
        )
        try:
            yield
        finally:
            for timer in timers:
                timer.cancel()
            self._stop(generation, EngineLost())  # Nobody is left to read the cause.
            await generation.ended.wait()

    def update_shares(self) -> None:
        for lane in self._streams:
            self._send_shares(lane.account)

    def stop_all(self) -> None:
        for generation in [*self._stranded, *self._placed]:
            self._stop(generation, EngineLost())

    def engines_changed(self) -> None:
        self._pool.refresh()
        self._steering.keep_engines({link for link in self._pool.links if link.serving})
        self._resume_stranded()

    def progressed(self, generation: Generation, progress: Progress) -> None:
        generation.receive(progress)
        if progress.tokens:
            self._steering.release(generation)
        if progress.HasField("end"):
            self._unplace(generation)
            self._forget(generation)
        elif self._strikes.note_progress(
            generation, generation.model, len(generation.generated_ids)
        ):
            self._resume_stranded()

    def lost(self, generations: list[Generation], drained: bool) -> None:
        """An engine that was asked to stop casts no suspicion on what it had."""
        for generation in generations:
            self._unplace(generation)
            generation.legs.lose_engine()
            tokens, cause = len(generation.generated_ids), generation.stop_cause
            if not drained and self._strikes.strike(generation, generation.model, tokens):
                cause = cause or RequestError(
                    Reason.REQUEST_KILLS_ENGINES,
                    "three engines in a row died on this request. Do not retry it as it is.",
                )
            if cause:
                self._strikes.forget(generation, generation.model)
                generation.end(cause)
            else:
                self._strand(generation)
        self._resume_stranded()

    def _stop_if_queued(self, generation: Generation) -> None:
        if generation.ticket.queued:
            limit_seconds = generation.settings.max_queue_wait
            self._stop(generation, waited_too_long(generation.tenant, limit_seconds))

    def _stop(self, generation: Generation, cause: Exception) -> None:
        if generation.ended.is_set() or generation.stop_cause:
            return
        generation.stop_cause = cause
        if generation in self._placed:
            link, submission_id = self._placed[generation]
            link.cancel(submission_id)
        else:
            self._stranded.pop(generation).cancel()
            generation.end(cause)
            self._forget(generation)

    def _forget(self, generation: Generation) -> None:
        if self._strikes.forget(generation, generation.model):
            self._resume_stranded()

    def _strand(self, generation: Generation) -> None:
        later, seconds = asyncio.get_running_loop().call_later, self.warming_seconds
        self._stranded[generation] = later(_RESTART_SECONDS + seconds, self._give_up, generation)

    def _give_up(self, generation: Generation) -> None:
        if self._successors(generation):  # It only waits for its turn as a suspect.
            self._strand(generation)
        else:
            self._stop(generation, EngineLost())

    def _resume_stranded(self) -> None:
        for generation in list(self._stranded):
            links = self._successors(generation)
            if links and self._strikes.take_turn(generation, generation.model):
                self._stranded.pop(generation).cancel()
                self._place(generation, links)

    def _successors(self, generation: Generation) -> list[Link]:
        """Token ids mean something only to the model file that wrote them."""
        return [
            link
            for link in self._pool.serving(generation.model)
            if not generation.generated_ids or link.model.digest == generation.digest
        ]

    def _place(self, generation: Generation, links: list[Link]) -> None:
        lane = generation.ticket.lane
        streams = self._streams.setdefault(lane, Counter())
        chosen = self._steering.choose(generation, links, streams)
        streams[chosen] += 1
        if streams[chosen] == 1:
            self._send_shares(lane.account)
        generation.legs.dispatch(chosen.address, len(generation.generated_ids))
        self._placed[generation] = chosen, chosen.submit(generation)

    def _unplace(self, generation: Generation) -> None:
        lane, (link, _) = generation.ticket.lane, self._placed.pop(generation)
        self._steering.release(generation)
        streams = self._streams[lane]
        streams[link] -= 1
        if not streams[link]:
            del streams[link]
            if not streams:
                del self._streams[lane]
            self._send_shares(lane.account)

    def _send_shares(self, account: Account) -> None:
        lanes = Lane(account), Lane(account, lowered=True)
        engines = {lane: len(self._streams[lane]) for lane in lanes if lane in self._streams}
        for lane in engines:
            for link in self._streams[lane]:
                link.set_share(share(lane, engines))
