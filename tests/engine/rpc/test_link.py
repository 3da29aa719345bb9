"""A real engine in this process, with the test in the role of its routers and its warmer."""

import contextlib
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import pytest_asyncio
from opentelemetry.sdk.trace import TracerProvider
from structlog.testing import capture_logs

from tests.engine.preparers import QUIET
from warmlane.internal.v1 import engine_pb2 as wire
from warmlane.internal.v1 import engine_pb2_grpc, warming_pb2, warming_pb2_grpc
from warmlane.v1 import inference_pb2 as api
from warmlane_common.config.schema import EngineSettings
from warmlane_common.telemetry import tracing
from warmlane_engine import assembly
from warmlane_engine.backend.model import Model
from warmlane_engine.constraints.constraint import Constraint
from warmlane_engine.constraints.grammars import Grammars
from warmlane_engine.input.prompts import Prompts
from warmlane_engine.limits import Limits
from warmlane_engine.loop.billing import Billing
from warmlane_engine.output.answer import Answer
from warmlane_engine.output.detokenizer import Detokenizer
from warmlane_engine.output.sampling import Sampler
from warmlane_engine.rpc.link import EngineService
from warmlane_engine.rpc.spans import SequenceTrace
from warmlane_engine.scheduling.recorder import Recorder
from warmlane_engine.warming.hot_set import HotSet
from warmlane_engine.warming.snapshots import Snapshots

pytestmark = [QUIET, pytest.mark.asyncio(loop_scope="module")]
PATIENCE_SECONDS = 60
PAUSED = 1e-6  # A max_threads that tokenizing one request spends for minutes.


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def channel(model_path, best_kernels):
    async with contextlib.AsyncExitStack() as scope:
        address = f"unix:{scope.enter_context(tempfile.TemporaryDirectory())}/engine"
        settings = EngineSettings.model_construct(threads=1, warming_timeout=None)
        model = scope.enter_context(Model(model_path, load="weights"))
        served = api.Model(name="chat", max_input_length=255, max_total_tokens=256)
        limits, thread = Limits(255, 256, 64, 512, 20, 8), ThreadPoolExecutor(1)
        loaded = assembly.Loaded(model, None, served, limits, shards=1)
        parts = await scope.enter_async_context(assembly.generating(settings, loaded, thread))
        step_loop, _, preparer, decoder, readiness, warming, billing, adapters = parts
        server = grpc.aio.server()
        service = EngineService(step_loop, preparer, decoder, readiness, billing, "stock", adapters)
        engine_pb2_grpc.add_EngineServiceServicer_to_server(service, server)
        warming_pb2_grpc.add_WarmingServiceServicer_to_server(warming, server)
        server.add_insecure_port(address)
        thread.submit(step_loop.run)
        scope.callback(thread.shutdown)
        scope.callback(step_loop.stop)
        await server.start()
        scope.push_async_callback(server.stop, None)
        yield await scope.enter_async_context(grpc.aio.insecure_channel(address))


class Router:
    def __init__(self, channel):
        self.stream = engine_pb2_grpc.EngineServiceStub(channel).Link(timeout=PATIENCE_SECONDS)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stream.cancel()

    async def send(self, **fields):
        await self.stream.write(wire.LinkRequest(**fields))

    async def until(self, holds):
        while not holds(response := await self.stream.read()):
            pass
        return response

    async def end(self):
        """The last progress of the next sequence that ends."""
        response = await self.until(lambda r: any(p.HasField("end") for p in r.progress))
        return response.progress[-1]

    async def foreign_lanes_become(self, lanes):
        await self.until(lambda r: r.HasField("load") and r.load.foreign_lanes == lanes)


def submission(id=1, tenant="web", **request):
    request = {"prompt": "Count:", "max_new_tokens": 3, "ignore_eos": True} | request
    return wire.Submission(id=id, tenant=tenant, request=request)


def fail_once(monkeypatch, owner, method):
    original = getattr(owner, method)

    def fail(*_, **__):
        setattr(owner, method, original)
        raise ZeroDivisionError("a secret prompt")

    monkeypatch.setattr(owner, method, fail)


def logged_exceptions(logs):
    return sum(bool(line.get("exc_info")) for line in logs)


async def test_a_share_ends_with_its_link(channel):
    with Router(channel) as staying:
        await staying.send(shares=[wire.Share(lane="a")], submissions=[submission(1, "a")])
        await staying.end()
        with Router(channel) as leaving:
            capped = wire.Share(lane="a", max_threads=PAUSED)
            await leaving.send(shares=[capped], submissions=[submission(1, "a")])
            await leaving.until(lambda r: r.queued_ids)
        await staying.send(submissions=[submission(2, "a")])
        assert (await staying.end()).finished


async def test_a_router_is_told_the_lanes_in_which_other_routers_have_sequences(channel):
    with Router(channel) as first, Router(channel) as second:
        for router, lane in (first, "b"), (second, "c"):
            capped = wire.Share(lane=lane, max_threads=PAUSED)
            await router.send(shares=[capped], submissions=[submission(1, lane)])
        await first.foreign_lanes_become(["c"])
        await second.foreign_lanes_become(["b"])
        await first.send(cancellations=[1])
        await second.foreign_lanes_become([])


@pytest.mark.parametrize(
    ("owner", "method"),
    [
        (SequenceTrace, "__init__"),
        (Answer, "__init__"),
        (SequenceTrace, "follow"),
        (Recorder, "_mark"),
        (Recorder, "_enter"),
        (Constraint, "restrict"),
        (Sampler, "choose"),
        (Detokenizer, "push"),
        (Recorder, "_count_step"),
        (Answer, "progress"),
        (SequenceTrace, "_export"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
async def test_an_exception_ends_one_sequence_and_no_other(channel, monkeypatch, owner, method):
    monkeypatch.setattr(tracing, "tracer", TracerProvider().get_tracer("test"))
    fail_once(monkeypatch, owner, method)
    ends = []
    with Router(channel) as router, capture_logs() as logs:
        await router.send(submissions=[submission(id, regex="[0-9]{9}") for id in (1, 2)])
        while len(ends) < 2:
            ends += [p for p in (await router.stream.read()).progress if p.HasField("end")]
    failed, finished = sorted(ends, key=lambda end: end.finished)
    assert failed.refused.reason == "INTERNAL_ERROR" and "secret" not in failed.refused.message
    assert finished.finished and finished.usage.generated_tokens == 3
    assert logged_exceptions(logs) == 1


async def test_an_exception_while_cancelling_still_ends_the_sequence(channel, monkeypatch):
    fail_once(monkeypatch, Answer, "cut_short")
    with Router(channel) as router:
        capped = wire.Share(lane="d", max_threads=PAUSED)
        await router.send(shares=[capped], submissions=[submission(1, "d")])
        await router.until(lambda r: r.queued_ids)
        await router.send(cancellations=[1])
        assert (await router.end()).refused.reason == "INTERNAL_ERROR"


async def test_a_grammar_that_fails_is_billed_only_for_the_tokens_that_it_made(channel):
    with Router(channel) as router:
        grammar, tokens = 'start: "a" <|im_end|> "b"', []
        await router.send(submissions=[submission(grammar=grammar)])
        while True:
            news = (await router.stream.read()).progress
            tokens += [token.text for progress in news for token in progress.tokens]
            if news and news[-1].HasField("end"):
                break
    assert news[-1].refused.reason == "INVALID_FIELD"
    assert tokens == ["a"] and news[-1].usage.generated_tokens == 1


async def test_a_progress_comes_before_the_step_that_begins_to_read_a_prompt(channel):
    with Router(channel) as router:
        await router.send(submissions=[submission()])
        (first,) = (await router.until(lambda r: r.progress)).progress
    assert not first.tokens and not first.usage.generated_tokens


async def test_an_id_is_reported_as_queued_once_and_no_later_than_its_first_progress(channel):
    queued, started, ended = [], set(), set()
    with Router(channel) as router:
        refused = submission(3, max_new_tokens=999)
        await router.send(submissions=[submission(1), submission(2), refused])
        while len(ended) < 3:
            response = await router.stream.read()
            assert started.isdisjoint(response.queued_ids)
            queued += response.queued_ids
            started |= {progress.id for progress in response.progress}
            ended |= {progress.id for progress in response.progress if progress.HasField("end")}
    assert queued == [1, 2]


async def test_resumed_submissions_are_read_before_those_that_wait(channel, monkeypatch):
    monkeypatch.setattr(Billing, "_threads", lambda *_: 1)  # The cap is to hold up only steps.
    waiting = [submission(id, "e", prompt=f"{id} " * 50) for id in range(1, 7)]
    waiting[4].resumed = waiting[5].resumed = True
    with Router(channel) as router:
        capped = wire.Share(lane="e", max_threads=PAUSED)
        await router.send(shares=[capped], submissions=waiting)
        await router.until(lambda r: r.load.running_sequences + r.load.waiting_sequences == 6)
        await router.send(shares=[wire.Share(lane="e")])
        order = {}
        while len(order) < 6:
            order |= {progress.id: None for progress in (await router.stream.read()).progress}
    # The first two may have been given slots before the others had been prepared.
    assert [id for id in order if id > 2] == [5, 6, 3, 4]


async def test_an_exception_in_tokenize_is_an_internal_error(channel, monkeypatch):
    fail_once(monkeypatch, Prompts, "tokenize")
    request = wire.TokenizeRequest(request={"prompt": "a"})
    with capture_logs() as logs:
        response = await engine_pb2_grpc.EngineServiceStub(channel).Tokenize(request)
    assert response.refused.reason == "INTERNAL_ERROR" and logged_exceptions(logs) == 1


REPLAY = warming_pb2.ReplayRequest(tenant="web", request={"prompt": "Count:"})


@pytest.mark.parametrize(
    ("rpc", "message", "owner", "method"),
    [
        ("Replay", REPLAY, Answer, "__init__"),
        ("Replay", REPLAY, Sampler, "choose"),
        ("Replay", REPLAY, SequenceTrace, "_export"),
        ("ListPrefixes", warming_pb2.ListPrefixesRequest(), HotSet, "describe"),
        ("SavePiece", warming_pb2.SavePieceRequest(), Snapshots, "save"),
        ("LoadPiece", warming_pb2.LoadPieceRequest(), Snapshots, "checksum"),
        ("Forget", warming_pb2.ForgetRequest(), Grammars, "forget"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_an_exception_ends_one_warming_rpc(channel, monkeypatch, rpc, message, owner, method):
    stub = warming_pb2_grpc.WarmingServiceStub(channel)
    monkeypatch.setattr(tracing, "tracer", TracerProvider().get_tracer("test"))
    fail_once(monkeypatch, owner, method)
    with capture_logs() as logs, pytest.raises(grpc.aio.AioRpcError) as error:
        await getattr(stub, rpc)(message, timeout=PATIENCE_SECONDS)
    assert error.value.code() is grpc.StatusCode.INTERNAL and "secret" not in error.value.details()
    assert logged_exceptions(logs) == 1
    assert (await stub.Replay(REPLAY, timeout=PATIENCE_SECONDS)).usage.prompt_tokens


@contextlib.contextmanager
def held_masks(monkeypatch):
    release, compute = threading.Event(), Constraint._compute_mask
    monkeypatch.setattr(Constraint, "_compute_mask", lambda c: release.wait(60) and compute(c))
    try:
        yield
    finally:
        release.set()


async def test_a_sequence_whose_mask_is_late_sits_out_and_then_goes_on(channel, monkeypatch):
    greedy = {"regex": "[0-9]{9}", "sampling": {"temperature": 0}}

    async def tokens_until_an_end():
        news = []
        while not any(progress.HasField("end") for progress in news):
            news += (await router.stream.read()).progress
        return [(progress.id, token.text) for progress in news for token in progress.tokens]

    with Router(channel) as router:
        await router.send(submissions=[submission(1, "f", **greedy)])
        expected = [text for _, text in await tokens_until_an_end()]
        with held_masks(monkeypatch):
            await router.send(submissions=[submission(2, "f", **greedy)])
            await router.until(lambda r: any(p.tokens for p in r.progress))
            await router.send(submissions=[submission(3, "f", max_new_tokens=9)])
            assert [id for id, _ in await tokens_until_an_end()] == [3] * 9
        assert await tokens_until_an_end() == [(2, text) for text in expected[1:]]


async def test_a_cancelled_sequence_stays_open_until_its_mask_can_be_billed(channel, monkeypatch):
    with Router(channel) as router:
        with held_masks(monkeypatch):
            await router.send(submissions=[submission(1, "g", regex="[0-9]{9}")])
            await router.until(lambda r: any(p.tokens for p in r.progress))
            await router.send(submissions=[submission(2, "g")])
            assert (await router.end()).id == 2
            await router.send(cancellations=[1], submissions=[submission(3, "g")])
            assert (await router.end()).id == 3
        assert (await router.end()).cancelled


async def test_tokenizing_is_billed_and_spends_its_tenants_cap(channel):
    def tokenize(id, tenant):
        return wire.Submission(id=id, tenant=tenant, tokenize={"prompt": "a b"})

    with Router(channel) as router:
        await router.send(shares=[wire.Share(lane="h", max_threads=PAUSED)])
        await router.send(submissions=[tokenize(1, "h")])
        end = await router.end()
        assert api.TokenizeResponse.FromString(end.tokenized).token_texts == ["a", " b"]
        assert end.usage.thread_seconds > 0
        await router.send(submissions=[tokenize(2, "h"), tokenize(3, "i")])
        assert (await router.end()).id == 3
        await router.send(shares=[wire.Share(lane="h")])
        assert (await router.end()).id == 2
