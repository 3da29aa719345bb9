"""Keeps each job on some engine until it ends, and each tenant's shares up to date."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator

import structlog

from warmlane.internal.v1.engine_pb2 import Progress
from warmlane_common.errors import Reason, RequestError, drop_frames, internal_error
from warmlane_common.telemetry import tracing
from warmlane_router.admission.accounts import Account, Lane
from warmlane_router.admission.local_limits import waited_too_long
from warmlane_router.admission.thread_shares import share
from warmlane_router.engines.crash_retry import CrashRetry
from warmlane_router.engines.link import Link
from warmlane_router.engines.pool import Pool
from warmlane_router.engines.selection import EngineSelector
from warmlane_router.jobs.job import EngineLost, Job, OutOfTime

log = structlog.get_logger()

_RESTART_SECONDS = 120.0  # How long a stranded job waits for an engine, besides its warm-up.


class Dispatcher:
    """A job is placed on an engine, stranded while it waits for another, or ended.

    Only engines' reports and timers change that, so a caller that stops reading delays nothing.
    """

    def __init__(self, pool: Pool, selector: EngineSelector) -> None:
        self.warming_seconds = 0.0  # How long a restarted engine may take to warm up.
        self._pool = pool
        self._selector = selector
        self._placed: dict[Job, tuple[Link, int]] = {}
        self._stranded: dict[Job, asyncio.TimerHandle] = {}
        self._streams: dict[Lane, Counter[Link]] = {}
        self._crash_retry = CrashRetry()

    @contextlib.asynccontextmanager
    async def running(self, job: Job) -> AsyncIterator[None]:
        """Leaving the scope stops the job, and awaits its final usage."""
        with self._pool.demand.using(job.model):
            waited_seconds = (
                await self._await_loading(job) if job.model in self._pool.unloaded else 0
            )
            async with self._placing(job, waited_seconds):
                yield

    async def _await_loading(self, job: Job) -> float:
        """Returns the seconds that it took."""
        started, limit_seconds = time.monotonic(), job.settings.max_queue_wait
        try:
            with tracing.scope(tracing.child(job.rpc.span, "load model")):
                await asyncio.wait_for(self._pool.until_loaded(job.model), limit_seconds)
        except TimeoutError:
            raise waited_too_long(job.tenant, limit_seconds) from None
        finally:
            job.rpc.log_fields["loading_seconds"] = round(time.monotonic() - started, 3)
        return time.monotonic() - started

    @contextlib.asynccontextmanager
    async def _placing(self, job: Job, waited_seconds: float) -> AsyncIterator[None]:
        links = await self._pool.require(job.model)
        with self._error_boundary(job):
            self._place(job, links)
        later, settings = asyncio.get_running_loop().call_later, job.settings
        timers = (
            later(settings.max_queue_wait - waited_seconds, self._stop_if_queued, job),
            later(settings.max_runtime, self._stop, job, OutOfTime()),
        )
        try:
            yield
        finally:
            for timer in timers:
                timer.cancel()
            self._stop(job, EngineLost())  # The caller has gone, so any cause will do.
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
        if not job.ended.is_set():
            with self._error_boundary(job):
                job.receive(progress)
        if progress.tokens:
            self._selector.release(job)
        if ends := progress.HasField("end"):
            self._unplace(job)
        if ends or self._crash_retry.is_cleared(job):
            self._forget(job)

    def lost(self, jobs: list[Job], suspects: list[Job]) -> None:
        """A link broke. `suspects` are those of its jobs that may have crashed the engine."""
        culprit = self._crash_retry.blame(suspects)
        for job in jobs:
            self._unplace(job)
            self._crash_retry.leave_trial(job)
            if job is culprit:
                message = "engines keep dying on this request. Do not retry it as it is."
                job.stop_cause = RequestError(Reason.REQUEST_KILLS_ENGINES, message)
            if not job.ended.is_set():
                job.spans.lose_engine()
                if job.stop_cause:
                    job.end(job.stop_cause)
                else:
                    self._strand(job)
            if job.ended.is_set():
                self._crash_retry.forget(job)
        self._resume_stranded()

    @contextlib.contextmanager
    def _error_boundary(self, job: Job) -> Iterator[None]:
        """Keeps an exception from reaching the link, which carries other tenants' jobs too."""
        try:
            yield
        except Exception as error:
            if isinstance(error, RequestError):  # Its answer has outgrown the router's memory.
                job.spans.end(error.reason.value)
                job.fail(error)
            else:
                log.exception("request failed", request_id=job.rpc.request_id)
                job.fail(internal_error())
            drop_frames(error)
            if job in self._placed:
                link, submission_id = self._placed[job]
                link.cancel(submission_id)
            else:
                self._selector.release(job)
                self._forget(job)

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
        if self._crash_retry.forget(job):
            self._resume_stranded()

    def _strand(self, job: Job) -> None:
        later, seconds = asyncio.get_running_loop().call_later, self.warming_seconds
        self._stranded[job] = later(_RESTART_SECONDS + seconds, self._give_up, job)

    def _give_up(self, job: Job) -> None:
        if self._successors(job):  # It is a suspect that waits for its trial.
            self._strand(job)
        else:
            self._stop(job, EngineLost())

    def _resume_stranded(self) -> None:
        resumable = [job for job in self._stranded if self._successors(job)]
        chosen = self._crash_retry.choose(resumable)
        for job in chosen:
            self._stranded.pop(job).cancel()
        for job in chosen:
            with self._error_boundary(job):
                self._place(job, self._successors(job))

    def _successors(self, job: Job) -> list[Link]:
        """A job that has results can go on only with the model file that made them."""
        return [
            link
            for link in self._pool.serving(job.model)
            if not job.results or link.models[job.model].digest == job.digest
        ]

    def _place(self, job: Job, links: list[Link]) -> None:
        lane = job.ticket.lane
        streams = self._streams.get(lane) or Counter()
        link = self._selector.choose(job, links, streams)
        job.spans.dispatch(link.address, job.results)
        submission = job.submit_to(link.models[job.model].digest)
        if job.model != link.model.name:
            submission.adapter, job.rpc.adapter = job.model, job.digest
        self._streams[lane] = streams
        streams[link] += 1
        if streams[link] == 1:
            self._send_shares(lane.account)
        self._placed[job] = link, link.submit(job, submission)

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
        engines = {lane: count for lane in lanes if (count := self._engines_with(lane))}
        for lane in engines:
            for link in self._streams.get(lane, ()):
                link.set_share(share(lane, engines))

    def _engines_with(self, lane: Lane) -> int:
        """Counts the engines on which any router has streams of this lane."""
        ours = self._streams.get(lane, ())
        return sum(
            link in ours or lane.name in link.load.foreign_lanes for link in self._pool.links
        )
