"""A real link to an engine that says what ours never would, as a newer or a faulty one might."""

import asyncio
import contextlib

import pytest
from structlog.testing import capture_logs

from tests.router.configs import Clock, policy
from warmlane.internal.v1 import engine_pb2 as wire
from warmlane.internal.v1 import engine_pb2_grpc
from warmlane.v1 import inference_pb2 as api
from warmlane_common.errors import RequestError
from warmlane_common.rpc.grpc_server import Server
from warmlane_router.admission.estimates import Estimate
from warmlane_router.admission.local_limits import Admission
from warmlane_router.engines.dispatch import Dispatcher
from warmlane_router.engines.pool import Pool
from warmlane_router.engines.selection import EngineSelector
from warmlane_router.jobs.generation import Generation
from warmlane_router.jobs.rpc import Rpc
from warmlane_router.warming.sample_queue import SampleQueue

FINISHED = {"tokens": [api.Token(text="ok")], "finished": api.FINISH_REASON_MAX_TOKENS}
REPLIES = {
    "plain": FINISHED,
    "stray news": FINISHED,
    "new reason": {"refused": wire.Refusal(reason="ADAPTER_BUSY", message="its adapter is busy.")},
    "unfinished": {"tokens": [api.Token(text="boom")]},
}


class ScriptedEngine(engine_pb2_grpc.EngineServiceServicer):
    def __init__(self):
        self.links = 0

    async def Link(self, requests, context):
        self.links += 1
        yield wire.LinkResponse(model=api.Model(name="chat"))
        async for request in requests:
            prompts = {each.id: each.request.prompt for each in request.submissions}
            news = [wire.Progress(id=10**9)] if "stray news" in prompts.values() else []
            news += [wire.Progress(id=id, **REPLIES[prompt]) for id, prompt in prompts.items()]
            news += [wire.Progress(id=number, cancelled=True) for number in request.cancellations]
            yield wire.LinkResponse(progress=news)


@contextlib.asynccontextmanager
async def router(folder):
    engine, server = ScriptedEngine(), Server("engine", f"unix:{folder}/e", -1)
    engine_pb2_grpc.add_EngineServiceServicer_to_server(engine, server.grpc)
    await server.start()
    admission = Admission(policy({"web": {}}), Clock())

    async def ask(prompt):
        with admission.admit(admission.lane("web"), "chat", Estimate(), []) as ticket:
            job = Generation(Rpc(None), ticket, api.GenerateRequest(prompt=prompt))
            async with dispatcher.running(job):
                return (await job.read()).text

    async with asyncio.timeout(30), asyncio.TaskGroup() as tasks:
        dispatcher = Dispatcher(pool := Pool(tasks), EngineSelector(SampleQueue()))
        pool.set_addresses([server.address], dispatcher)
        await pool.changed.wait()
        yield ask
        assert await ask("plain") == "ok"
        assert engine.links == 1 and all(link.idle for link in pool.links)
        pool.close()
    await server.grpc.stop(0)


async def test_a_reason_that_only_a_newer_engine_knows_fails_one_request(tmp_path):
    async with router(tmp_path) as ask:
        with pytest.raises(RequestError, match="its adapter is busy") as error:
            await ask("new reason")
    assert error.value.reason == "INTERNAL_ERROR"


async def test_news_of_a_sequence_that_the_router_never_sent_is_ignored(tmp_path):
    async with router(tmp_path) as ask:
        assert await ask("stray news") == "ok"


async def test_a_bug_in_handling_one_job_fails_that_job_and_cancels_it(tmp_path, monkeypatch):
    collect = Generation._collect

    def faulty(self, progress):
        assert all(token.text != "boom" for token in progress.tokens)
        collect(self, progress)

    monkeypatch.setattr(Generation, "_collect", faulty)
    async with router(tmp_path) as ask:
        with capture_logs() as logs:
            failed, spared = await asyncio.gather(
                ask("unfinished"), ask("plain"), return_exceptions=True
            )
    assert (failed.reason, spared) == ("INTERNAL_ERROR", "ok")
    assert [line["event"] for line in logs] == ["request failed"]
