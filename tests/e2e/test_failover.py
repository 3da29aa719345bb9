"""Engines that are killed under open streams."""

import asyncio

import pytest

from tests.chats import count_to, counted, text_of
from tests.processes import Service, Stack, free_address, wait_until
from warmlane.client import AsyncClient, Client
from warmlane.v1 import admin_pb2 as admin


@pytest.fixture(scope="module")
def lanes(tmp_path_factory, model_table):
    config = f"""
    admin_keys = ["admin-key"]
    [models.chat]
    {model_table}engines = 2
    [models.vault]
    {model_table}engines = 1
    dedicated_to = "bank"
    [tenants.web]
    api_keys = ["web-key"]
    inter_token_target = "1s"  # Long steps start all 16 before any of them ends.
    [tenants.bank]
    api_keys = ["bank-key"]
    """
    with Stack(tmp_path_factory.mktemp("lanes"), config=config) as stack:
        yield stack


async def test_killing_an_engine_under_sixteen_streams_fails_none_and_spares_a_lane(lanes):
    async def rest_of(stream, first):
        return [first, *[chunk async for chunk in stream]]

    async with (
        AsyncClient(lanes.address, "web-key") as web,
        AsyncClient(lanes.address, "bank-key") as bank,
    ):
        streams = [client.stream(**count_to(20)) for client in [web] * 16 + [bank]]
        firsts = await asyncio.gather(*map(anext, streams[:16]))
        firsts.append(await anext(streams[16]))
        lanes.engines("chat")[0].kill()
        answers = await asyncio.gather(*map(rest_of, streams, firsts))
    assert [text_of(chunks) for chunks in answers] == [counted(20)] * 17
    assert {chunks[-1].finish.usage.generated_tokens for chunks in answers} == {len(counted(20))}
    wait_until(lambda: len(lanes.logs("request finished", rpc="GenerateStream")) == 17)
    moved = lanes.logs("request finished", failovers=1)
    assert [line["tenant"] for line in moved] == ["web"] * 8


def test_penalties_and_stop_strings_carry_over_to_a_restarted_engine(lanes):
    request = {"prompt": " a" * 30, "temperature": 0, "max_new_tokens": 80, "ignore_eos": True}
    request["stop"] = [" a never"]  # So each token is held back until the next.
    with Client(lanes.address, "bank-key") as bank:
        # The penalty uses up a's lead after 40 tokens. No choice is near enough to a tie for the
        # rounding of a rebuilt sequence to turn it.
        a, b = bank.tokenize(prompt=" a b")
        request |= {"frequency_penalty": 2, "logit_bias": {a: 100, b: 28.3}}
        expected = " a" * 40 + " b"
        assert bank.generate(**request).text.startswith(expected)
        stream, chunks = bank.stream(**request), []
        while sum(len(chunk.tokens) for chunk in chunks) < 8:
            chunks.append(next(stream))
        lanes.engines("vault")[0].kill()
        assert text_of([*chunks, *stream]).startswith(expected)
    assert wait_until(lambda: lanes.logs("request finished", tenant="bank", failovers=1))


def test_a_router_says_once_that_an_engine_refuses_its_key(tmp_path, model_path):
    address, flags = free_address(), ["--model", model_path]
    theirs = {"WARMLANE_ENGINE_KEY": "a" * 16}
    ours = {"WARMLANE_ENGINE_KEY": "b" * 16, "WARMLANE_ADMIN_KEY": "admin-key"}
    small = ["--max-batch-total-tokens", 256]
    with (
        Service(tmp_path / "engine", "engine", *flags, *small, address=address, env=theirs),
        Service(tmp_path / "router", "router", *flags, "--engine", address, env=ours) as router,
        Client(router.address, "admin-key") as client,
    ):
        router.wait_for(lambda: router.logs("engine refused our key"))
        assert client.status().engines[0].state == admin.ENGINE_STATE_KEY_REFUSED
    assert len(router.logs("engine refused our key")) == 1
