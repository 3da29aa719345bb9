"""The router's end of the stream that it shares with one engine."""

import asyncio
import contextlib
import itertools
from typing import Protocol, cast

import grpc
import structlog

from warmlane.internal.v1 import engine_pb2 as wire
from warmlane.internal.v1 import engine_pb2_grpc as stubs
from warmlane.v1 import admin_pb2 as admin
from warmlane.v1 import inference_pb2 as api
from warmlane_common.rpc import engine_key
from warmlane_common.rpc.grpc_channel import redial
from warmlane_router.jobs.job import Job

_Stream = grpc.aio.StreamStreamCall[wire.LinkRequest, wire.LinkResponse]
log = structlog.get_logger()

# Each write wakes threads in two processes, so messages that come within this gap are batched.
_WRITE_GAP_SECONDS = 0.003


class Listener(Protocol):
    def engines_changed(self) -> None: ...
    def progressed(self, job: Job, progress: wire.Progress) -> None: ...
    def lost(self, jobs: list[Job], suspects: list[Job]) -> None: ...
    def update_shares(self) -> None: ...


class Link:
    def __init__(self, address: str, listener: Listener) -> None:
        self.address = address
        self.state = admin.ENGINE_STATE_CONNECTING
        self.model = api.Model()  # What it serves, or last served.
        self.models: dict[str, api.Model] = {}  # That, and its adapters.
        self.adapter_problems: list[str] = []
        self.kernels = ""
        self.load = wire.Load()
        self.retired = False
        self._listener = listener
        self._ids = itertools.count(1)
        self._open: dict[int, Job] = {}
        self._queued_ids: set[int] = set()  # Those that the engine has said are only waiting.
        self._foreign_sequences = 0
        self._shares: dict[str, wire.Share] = {}
        self._unsent = wire.LinkRequest()
        self._has_unsent = asyncio.Event()

    @property
    def serving(self) -> bool:
        return self.state == admin.ENGINE_STATE_SERVING

    @property
    def idle(self) -> bool:
        return not self._open

    @property
    def sequences(self) -> int:
        """This router's sequences now, plus other routers' as of the engine's last report."""
        return len(self._open) + self._foreign_sequences

    async def run(self) -> None:
        """Keeps the link up until it is cancelled, or is retired and has no stream left."""
        async with contextlib.aclosing(redial(self.address)) as channels:
            while not self.retired:
                stub = stubs.EngineServiceStub(await anext(channels))
                try:
                    await self._exchange(cast("stubs.EngineServiceAsyncStub", stub).Link())
                except grpc.aio.AioRpcError as error:
                    if error.code() is grpc.StatusCode.UNAUTHENTICATED:
                        self._note_refused_key()
                        await asyncio.sleep(1)
                except Exception:  # Its jobs have failed over, and the other links are sound.
                    log.exception("link failed", engine=self.address)

    def retire(self) -> None:
        self.retired = True
        self._enter(admin.ENGINE_STATE_DRAINING)

    def set_share(self, share: wire.Share) -> None:
        if self._shares.get(share.lane) != share:
            self._shares[share.lane] = share
            self._unsent.shares.append(share)
            self._has_unsent.set()

    def submit(self, job: Job, submission: wire.Submission) -> int:
        """Returns the submission's id. The listener is told of the job's progress or loss."""
        submission.id = next(self._ids)
        self._open[submission.id] = job
        self._unsent.submissions.append(submission)
        self._has_unsent.set()
        return submission.id

    def cancel(self, submission_id: int) -> None:
        self._unsent.cancellations.append(submission_id)
        self._has_unsent.set()

    async def _exchange(self, stream: _Stream) -> None:
        writer = asyncio.create_task(self._write_all(stream))
        try:
            async for response in stream:
                self._receive(response)
                if self.state == admin.ENGINE_STATE_DRAINING and self.idle:
                    break  # Hanging up tells a draining engine that it may exit.
        finally:
            writer.cancel()
            stream.cancel()
            self._reset()

    def _reset(self) -> None:
        """Hands the jobs of a link that has ended back to the listener."""
        jobs, queued_ids = self._open, self._queued_ids
        drained = self.state == admin.ENGINE_STATE_DRAINING
        self._open, self._queued_ids, self._shares = {}, set(), {}
        self._unsent = wire.LinkRequest()
        self._set_load(wire.Load())
        if self.state != admin.ENGINE_STATE_KEY_REFUSED:
            self._enter(admin.ENGINE_STATE_CONNECTING)
        if jobs:
            log.warning(
                "engine lost", model=self.model.name, engine=self.address, streams=len(jobs)
            )
            # No job is blamed if the engine was asked to stop.
            suspects = [] if drained else [jobs[id] for id in jobs if id not in queued_ids]
            self._listener.lost(list(jobs.values()), suspects)

    async def _write_all(self, stream: _Stream) -> None:
        # The reader sees the same failure, and deals with it.
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            while await self._has_unsent.wait():
                self._has_unsent.clear()
                request, self._unsent = self._unsent, wire.LinkRequest()
                await stream.write(request)
                await asyncio.sleep(_WRITE_GAP_SECONDS)

    def _receive(self, response: wire.LinkResponse) -> None:
        self._queued_ids.update(id for id in response.queued_ids if id in self._open)
        for progress in response.progress:
            self._queued_ids.discard(progress.id)
            if job := self._open.get(progress.id):
                if progress.HasField("end"):
                    del self._open[progress.id]
                self._listener.progressed(job, progress)
        if response.HasField("load"):
            self._set_load(response.load)
        if response.HasField("model"):
            self.model, self.kernels = response.model, response.kernels
            self.models, self.adapter_problems = {self.model.name: self.model}, []
        if response.HasField("adapters"):
            self.models = {each.name: each for each in (self.model, *response.adapters.models)}
            self.adapter_problems = list(response.adapters.problems)
            if self.serving:
                self._listener.engines_changed()
        if response.draining:
            self._enter(admin.ENGINE_STATE_DRAINING)
        elif self.state != admin.ENGINE_STATE_DRAINING:
            warming = response.warming
            self._enter(admin.ENGINE_STATE_WARMING if warming else admin.ENGINE_STATE_SERVING)

    def _set_load(self, load: wire.Load) -> None:
        earlier, self.load = self.load, load
        reported = load.running_sequences + load.waiting_sequences
        self._foreign_sequences = max(0, reported - len(self._open))
        if load.foreign_lanes != earlier.foreign_lanes:
            self._listener.update_shares()

    def _enter(self, state: "admin.EngineState.ValueType") -> None:
        was_serving, self.state = self.serving, state
        if self.serving != was_serving:
            event = "engine linked" if self.serving else "engine unlinked"
            log.info(event, model=self.model.name, engine=self.address)
            self._listener.engines_changed()

    def _note_refused_key(self) -> None:
        if self.state != admin.ENGINE_STATE_KEY_REFUSED:
            self._enter(admin.ENGINE_STATE_KEY_REFUSED)
            log.error(
                "engine refused our key",
                engine=self.address,
                advice=f"Set {engine_key.VARIABLE} to the same value for it and this router.",
            )
