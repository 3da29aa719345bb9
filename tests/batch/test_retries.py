import asyncio

import pytest
from grpc import StatusCode

from tests.processes import free_address
from warmlane.client import AsyncClient, WarmlaneError
from warmlane.v1.inference_pb2 import GenerateRequest
from warmlane_batch import retries
from warmlane_batch.retries import Outage, Verdict, judge, wait_seconds
from warmlane_batch.sender import Sender
from warmlane_batch.stream_limit import StreamLimit
from warmlane_common.errors import UserError
from warmlane_common.rpc.router_address import RouterAddress
from warmlane_router.api.statuses import CODES


def test_only_a_fault_of_the_line_itself_becomes_an_error_record():
    verdicts = {reason: judge(WarmlaneError("", code, reason)) for reason, code in CODES.items()}
    recorded = {CODES[reason].name for reason, v in verdicts.items() if v is Verdict.BAD_LINE}
    assert not recorded & {"RESOURCE_EXHAUSTED", "UNAVAILABLE", "ABORTED", "UNAUTHENTICATED"}
    assert verdicts["PROMPT_TOO_LONG"] is verdicts["REQUEST_KILLS_ENGINES"] is Verdict.BAD_LINE
    assert verdicts["INVALID_KEY"] is Verdict.FATAL
    assert all(judge(WarmlaneError("", code)) is not Verdict.BAD_LINE for code in StatusCode)


def test_a_prompt_that_never_starts_within_max_runtime_fails_in_the_end():
    error = WarmlaneError("", StatusCode.DEADLINE_EXCEEDED, "RUNTIME_LIMIT")
    assert [judge(error, count).name for count in (1, 2, 3)] == ["BUSY", "BUSY", "BAD_LINE"]


def test_a_wait_is_at_least_what_the_router_asks_and_stops_growing():
    error = WarmlaneError("", StatusCode.RESOURCE_EXHAUSTED, "TOKEN_RATE_LIMIT", "", 40)
    assert wait_seconds(error, 0, draw=0) == 40 and wait_seconds(error, 10**6, draw=1) == 55


def test_an_outage_ends_with_an_answer_or_a_long_calm():
    outage = Outage()
    assert [outage.note_failure(now) for now in (0, 40, 80, 500, 510)] == [0, 40, 80, 0, 10]
    outage.note_answer()
    assert outage.note_failure(511) == 0


async def test_a_router_that_stays_away_stops_the_job(monkeypatch):
    monkeypatch.setattr(retries, "MAX_OUTAGE_SECONDS", 0.01)
    router = RouterAddress(free_address())
    async with AsyncClient(router.address) as client:
        with pytest.raises(UserError, match=r"gave up after .* no router answers"):
            await Sender(client, router, 1).answer(GenerateRequest(prompt="a"))


@pytest.mark.parametrize("max_streams", [1, 6, 19])
async def test_a_job_keeps_to_the_streams_that_it_gets(max_streams):
    streams, held, refusals = StreamLimit(20), set(), []

    async def ask(number):
        try:
            async with streams.hold():
                if len(held) == max_streams:
                    raise WarmlaneError("", StatusCode.RESOURCE_EXHAUSTED, "STREAM_LIMIT")
                held.add(number)
                await asyncio.sleep(0)
                held.remove(number)
                return number
        except WarmlaneError:
            refusals.append(number)
            return await ask(number)

    assert await asyncio.gather(*map(ask, range(40))) == list(range(40))
    assert refusals == [max_streams]
