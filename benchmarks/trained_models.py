"""Checks tools and reasoning on trained models that are too large for the tests."""

import asyncio
import json
from typing import Any

import typer

from benchmarks import servers
from warmlane.client import AsyncClient
from warmlane.v1 import inference_pb2 as api
from warmlane_engine.models.pull import pull

_SMOLLM3, _GRANITE = "HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.1-1b-a400m-instruct"
_CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_PRODUCT = {"properties": {"product": {"type": "integer"}}, "required": ["product"]}
_TOOLS = [{"name": "get_weather", "description": "Gets a city's weather.", "parameters": _CITY}]


def _ask(text: str) -> list[Any]:
    return [{"role": "user", "content": text}]


def _expect(holds: object, what: str, answer: api.GenerateResponse) -> None:
    calls = [(call.name, call.arguments) for call in answer.tool_calls]
    print(f"{what}: {answer.text!r} {calls or ''}")
    if not holds:
        raise SystemExit(f"error: that is wrong. Its reasoning was {answer.reasoning!r}.")


async def _tool_loop(client: AsyncClient, strict: bool) -> None:
    messages = _ask("What is the weather in Oslo right now?")
    options: dict[str, Any] = {"reasoning_effort": "none", "temperature": 0, "max_new_tokens": 80}
    options["tools"] = [tool | {"strict": strict} for tool in _TOOLS]
    answer = await client.generate(messages=messages, **options)
    calls = [(call.name, json.loads(call.arguments)) for call in answer.tool_calls]
    _expect(calls == [("get_weather", {"city": "Oslo"})], "it calls the tool", answer)
    result = {"content": "Snow, and -17 degrees.", "tool_call_id": answer.tool_calls[0].id}
    messages += [{"role": "assistant", "tool_calls": answer.tool_calls}, {"role": "tool", **result}]
    answer = await client.generate(messages=messages, **options)
    _expect("17" in answer.text and not answer.reasoning, "it uses the result", answer)


async def _smollm3(client: AsyncClient) -> None:
    for strict in False, True:
        await _tool_loop(client, strict)
    question = _ask("What is 12 times 12?")
    answer = await client.generate(messages=question, temperature=0, max_new_tokens=2000)
    is_apart = answer.reasoning and "think>" not in answer.reasoning + answer.text
    thought = f"it answers after {answer.finish.usage.reasoning_tokens} tokens of reasoning"
    _expect(is_apart and "144" in answer.text, thought, answer)
    capped: dict[str, Any] = {"temperature": 0, "max_reasoning_tokens": 24, "max_new_tokens": 50}
    answer = await client.generate(messages=question, **capped)
    _expect(not answer.text[:1].islower(), "it starts anew after its budget", answer)
    question = _ask('What is 12 times 12? Answer in JSON, with the key "product".')
    answer = await client.generate(messages=question, json_schema=_PRODUCT, **capped)
    is_right = answer.reasoning and json.loads(answer.text) == {"product": 144}
    _expect(is_right, "a schema follows its budget", answer)


async def _granite(client: AsyncClient) -> None:
    question = _ask("What is the capital of France?")
    answer = await client.generate(messages=question, temperature=0, max_new_tokens=40)
    _expect("Paris" in answer.text, "it chats", answer)


async def _run() -> None:
    for source, check in (_GRANITE, _granite), (_SMOLLM3, _smollm3):
        print(source)
        settings = f'[models.chat]\nsource = "{pull(source)}"\nmax_batch_total_tokens = 4096'
        async with (
            servers.warmlane(None, {"a": ""}, settings=settings) as server,
            AsyncClient(server.address, servers.key_of("a")) as client,
        ):
            await check(client)


def main() -> None:
    asyncio.run(_run())


if __name__ == "__main__":
    typer.run(main)
