"""`warmlane up`: a router and its engines on one machine."""

import asyncio
import contextlib
import json
import sys
from pathlib import Path

from warmlane_cli import state_folder
from warmlane_cli.children import ChildFailed, spawn
from warmlane_cli.placement import place_engines
from warmlane_common import lifecycle
from warmlane_common.config import Config
from warmlane_common.config_file import ConfigSource

_QUESTION = "Why is the sky blue?"


async def run_stack(source: ConfigSource, folder: Path | None, sample: bool) -> None:
    config = source.load()
    stop = lifecycle.stop_on_signal()
    with state_folder.claim(folder or state_folder.default_state_folder(config.listen)) as sockets:
        serving = asyncio.create_task(_serve(source, config, sockets, sample))
        serving.add_done_callback(lambda _: stop.set())
        await stop.wait()
        serving.cancel()
        try:
            await serving
        except ChildFailed:
            sys.exit(1)
        except asyncio.CancelledError:
            pass


async def _serve(source: ConfigSource, config: Config, sockets: Path, sample: bool) -> None:
    addresses = [f"unix:{sockets}/{index}.sock" for index in range(len(config.models))]
    flags = [*source.flags(), *(f"--engine={address}" for address in addresses)]
    # The router starts first, to find a taken port before a long download. It also stops
    # first, so that its open streams still have engines.
    async with (
        contextlib.AsyncExitStack() as engines,
        spawn("router", *flags, drain_seconds=config.drain_timeout) as router,
    ):
        address = await router.read_line()
        paths = {name: await _pull(model.source) for name, model in config.models.items()}
        children = [router]
        for settings, listen in zip(place_engines(config, paths), addresses, strict=True):
            flags = settings.model_copy(update={"listen": listen}).flags()
            children.append(await engines.enter_async_context(spawn("engine", *flags)))
            await children[-1].read_line()
        await router.read_line()
        await _greet(address, sample)
        exits = [asyncio.create_task(child.failure()) for child in children]
        raise await next(asyncio.as_completed(exits))


async def _pull(source: str) -> Path:
    """In a process of its own, which takes a conversion's memory with it."""
    async with spawn("pull", "--", source) as child:
        return Path(await child.read_line())


async def _greet(address: str, sample: bool) -> None:
    address = address.replace("0.0.0.0:", "127.0.0.1:").replace("[::]:", "[::1]:")
    if sample:
        print(f"\n> {_QUESTION}", flush=True)
        flags = [f"--address={address}", "--temperature=0", "--max-new-tokens=96"]
        async with spawn("generate", *flags, _QUESTION, stdout=None) as child:
            await child.process.wait()
    request = {"messages": [{"role": "user", "content": _QUESTION}], "max_new_tokens": 64}
    print(
        f"\nServing on {address}. Try:\n\n  grpcurl -plaintext -d '{json.dumps(request)}' "
        f"{address} warmlane.v1.InferenceService/GenerateStream\n",
        flush=True,
    )
