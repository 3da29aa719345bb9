"""How a service learns that it should stop, and how it talks with `warmlane up`.

`up` holds the other end of a child's stdin and stdout. That works on every platform, and the
pipes close even if `up` is killed. Each line on stdin is a message in JSON.
"""

import asyncio
import contextlib
import json
import logging
import os
import queue
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypedDict

SUPERVISED = "WARMLANE_SUPERVISED"
READY = "ready"
USED = "used "  # From a router, before the name of a model that loads on demand.
ROUTED = "routed "  # From a router, before the names of all models that it may send requests to.
# An engine prints this once it has imported OpenMP, which counts the usable cores at that moment.
# With more threads than that it runs slowly, so an engine that was pinned earlier could not grow.
PINNABLE = "pinnable"
PING = "ping"
ALIVE = "alive"  # The answer to a ping.


class Order(TypedDict, total=False):
    """One line of JSON from `up`. Each key that is present replaces its earlier value."""

    threads: int  # For an engine.
    cores_lock: str  # For an engine: a file that it shares with the others on its cores, or "".
    cpus: list[int]  # For a sharded engine, which pins its own threads: its CPUs, or none for all.
    weights_folder: str  # For an engine as it starts: where it shares its weights with others.
    adapters: dict[str, str]  # For an engine: the path of each, by name.
    on_demand: dict[str, dict[str, Any]]  # For a router: the models that load when they are used.
    failed: list[str]  # For a router: the models that it should not wait for.
    engines: list[str]  # For a router or the warmer: the addresses to link to.
    config: dict[str, Any]  # For all but engines: the config that `up` has accepted.
    refusal: str  # For all but engines: why `up` has refused the latest edit, or "".
    earlier_configs: list[dict[str, Any]]  # For a router that starts during a transition.
    problem: str  # For a router: why the engines do not match the config, or "".


def exit_now(code: int) -> NoReturn:
    """Ends the process from any thread, once its last log lines have had a second to get out."""
    logging.shutdown()
    os._exit(code)


def _read_messages() -> Iterator[Any]:
    pending = b""
    # Not sys.stdin: Python cannot exit while a thread holds the lock of its buffer.
    while data := os.read(0, 2**16):
        *lines, pending = (pending + data).split(b"\n")
        yield from map(json.loads, lines)
    exit_now(1)


_messages = _read_messages()
_orders: queue.SimpleQueue[Order | str] = queue.SimpleQueue()
_loop_answers = threading.Event()


def stop_on_signal() -> asyncio.Event:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


def exit_on_sigterm() -> None:
    """Applies until `stop_on_signal`. A container's first process ignores SIGTERM by default."""
    signal.signal(signal.SIGTERM, lambda *_: exit_now(0))


def peek_first_order() -> Order:
    """Must run before `exit_with_supervisor`. `follow_orders` still delivers this order."""
    order: Order = next(_messages)
    _orders.put(order)
    return order


def exit_with_supervisor() -> None:
    """Reads `up`'s messages in a thread, which answers pings while the process is loading."""

    def watch() -> None:
        with contextlib.suppress(OSError):
            for message in _messages:
                if message == PING and not _loop_answers.is_set():
                    tell_supervisor(ALIVE)
                else:
                    _orders.put(message)
        exit_now(1)

    if SUPERVISED in os.environ:
        threading.Thread(target=watch, name="supervisor-watch", daemon=True).start()


def follow_orders(obey: Callable[[Order], None]) -> None:
    """Calls `obey` on the running loop with every order, including any that came earlier.

    From now on that loop answers the pings too, so that `up` notices if it hangs.
    """
    loop = asyncio.get_running_loop()

    def take(message: Order | str) -> None:
        if isinstance(message, str):
            tell_supervisor(ALIVE)
        else:
            obey(message)

    def relay() -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            while True:
                loop.call_soon_threadsafe(take, _orders.get())

    _loop_answers.set()
    threading.Thread(target=relay, name="supervisor-orders", daemon=True).start()


def tell_supervisor(line: str) -> None:
    if SUPERVISED in os.environ:
        os.write(1, os.fsencode(f"{line}\n"))  # One write, since two threads use stdout.
