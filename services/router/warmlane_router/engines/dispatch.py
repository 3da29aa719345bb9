"""Keeps each job on some engine until it ends, and each tenant's shares up to date."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator

from warmlane.internal.v1.engine_pb2 import Progress
from warmlane_common.errors import Reason, RequestError
from warmlane_router.admission.accounts import Account, Lane
from warmlane_router.admission.local_limits import waited_too_long
from warmlane_router.admission.thread_shares import share
from warmlane_router.engines.crash_retry import Strikes
from warmlane_router.engines.link import Link
from warmlane_router.engines.pool import Pool
from warmlane_router.engines.selection import EngineSelector
from warmlane_router.jobs.job import EngineLost, Job, OutOfTime

_RESTART_SECONDS = 120.0


class Dispatcher:
    """A job is placed, stranded or ended.

    Engines and timers move it, so a caller that has stopped reading delays nothing.
    """

    def __init__(self, pool: Pool, selector: EngineSelector) -> None:
        self.warming_seconds = 0.0  # How long a restarted engine may stay closed.
        self._pool = pool
        self._selector = selector
        self._placed: dict[Job, tuple[Link, int]] = {}
        self._stranded: dict[Job, asyncio.TimerHandle] = {}
        self._streams: dict[Lane, Counter[Link]] = {}
        self._strikes = Strikes()

    @contextlib.asynccontextmanager
    async def running(self, job: Job) -> AsyncIterator[None]:
        """Leaving the scope stops the job, and awaits its final usage."""
        self._place(job, await self._pool.require(job.model))
        later, settings = asyncio.get_running_loop().call_later, job.settings
        timers = (
            later(settings.max_queue_wait, self._stop_if_queued, job),
            later(settings.max_runtime, self._stop, job, OutOfTime()),
        )
        try:
            yield
        finally:
            for timer in timers:
                timer.cancel()
            self._stop(job, EngineLost())  # Nobody is left to read the cause.
            await job.ended.wait()

    def update_shares(self) -> None:
        for lane in self._streams:
            self._send_shares(lane.account)

    def stop_all(self) -> None:
        for job in [*self._stranded, *self._placed]:
            self._stop(job, EngineLost())

    def engines_changed(self) -> None:
        self._pool.refresh()
        self._selector.keep_engines({link for link in self._pool.links if link.serving})
        self._resume_stranded()

    def progressed(self, job: Job, progress: Progress) -> None:
        job.receive(progress)
        if progress.tokens:
            self._selector.release(job)
        if progress.HasField("end"):
            self._unplace(job)
            self._forget(job)
        elif self._strikes.note_progress(job, job.model, job.results):
            self._resume_stranded()

    def lost(self, jobs: list[Job], drained: bool) -> None:
        """An engine that was asked to stop casts no suspicion on what it had."""
        for job in jobs:
            self._unplace(job)
            job.spans.lose_engine()
            cause = job.stop_cause
            if not drained and self._strikes.strike(job, job.model, job.results):
                cause = cause or RequestError(
                    Reason.REQUEST_KILLS_ENGINES,
                    "three engines in a row died on this request. Do not retry it as it is.",
                )
            if cause:
                self._strikes.forget(job, job.model)
                job.end(cause)
            else:
                self._strand(job)
        self._resume_stranded()

    def _stop_if_queued(self, job: Job) -> None:
        if job.ticket.queued:
            limit_seconds = job.settings.max_queue_wait
            self._stop(job, waited_too_long(job.tenant, limit_seconds))

    def _stop(self, job: Job, cause: Exception) -> None:
        if job.ended.is_set() or job.stop_cause:
            return
        job.stop_cause = cause
        if job in self._placed:
            link, submission_id = self._placed[job]
            link.cancel(submission_id)
        else:
            self._stranded.pop(job).cancel()
            job.end(cause)
            self._forget(job)

    def _forget(self, job: Job) -> None:
        if self._strikes.forget(job, job.model):
            self._resume_stranded()

    def _strand(self, job: Job) -> None:
        later, seconds = asyncio.get_running_loop().call_later, self.warming_seconds
        self._stranded[job] = later(_RESTART_SECONDS + seconds, self._give_up, job)

    def _give_up(self, job: Job) -> None:
        if self._successors(job):  # It only waits for its turn as a suspect.
            self._strand(job)
        else:
            self._stop(job, EngineLost())

    def _resume_stranded(self) -> None:
        for job in list(self._stranded):
            links = self._successors(job)
            if links and self._strikes.take_turn(job, job.model):
                self._stranded.pop(job).cancel()
                self._place(job, links)

    def _successors(self, job: Job) -> list[Link]:
        """Token ids and vectors mean something only beside others of the same model file."""
        return [
            link
            for link in self._pool.serving(job.model)
            if not job.results or link.model.digest == job.digest
        ]

    def _place(self, job: Job, links: list[Link]) -> None:
        lane = job.ticket.lane
        streams = self._streams.setdefault(lane, Counter())
        chosen = self._selector.choose(job, links, streams)
        streams[chosen] += 1
        if streams[chosen] == 1:
            self._send_shares(lane.account)
        job.spans.dispatch(chosen.address, job.results)
        self._placed[job] = chosen, chosen.submit(job)

    def _unplace(self, job: Job) -> None:
        lane, (link, _) = job.ticket.lane, self._placed.pop(job)
        self._selector.release(job)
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
