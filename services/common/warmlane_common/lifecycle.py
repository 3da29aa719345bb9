"""How a service learns that it should stop, and how it talks with `warmlane up`.

`up` holds the other end of a child's stdin and stdout. That works on every platform, and the
pipes close even if `up` is killed.
"""

import asyncio
import contextlib
import json
import os
import queue
import signal
import threading
from collections.abc import Callable
from typing import TypedDict

SUPERVISED = "WARMLANE_SUPERVISED"
READY = "ready"
PING = "ping"
ALIVE = "alive"  # The answer to a ping.


class Order(TypedDict, total=False):
    """One line of JSON from `up`. Each key that is present replaces its earlier value."""

    threads: int  # For an engine.
    cores_lock: str  # For an engine: a file that it shares with the others on its cores, or "".
    engines: list[str]  # For a router or the warmer: the addresses to link to.
    problem: str  # For a router: why the engines do not match the config, or "".


_orders: queue.SimpleQueue[Order] = queue.SimpleQueue()


def stop_on_signal() -> asyncio.Event:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


def exit_on_sigterm() -> None:
    """Until `stop_on_signal`. As a container's first process, we would otherwise ignore it."""
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))


def exit_with_supervisor() -> None:
    """Also answers its pings, from a thread, so that a process that is loading does too."""

    def watch() -> None:
        # Unbuffered, since Python cannot exit while a thread holds a buffer's lock.
        with open(0, "rb", buffering=0, closefd=False) as stdin, contextlib.suppress(OSError):
            for message in map(json.loads, stdin):
                if message == PING:
                    tell_supervisor(ALIVE)
                else:
                    _orders.put(message)
        os._exit(1)

    if SUPERVISED in os.environ:
        threading.Thread(target=watch, name="supervisor-watch", daemon=True).start()


def follow_orders(obey: Callable[[Order], None]) -> None:
    """Calls `obey` on the running loop with every order, those that came earlier too."""
    loop = asyncio.get_running_loop()

    def relay() -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            while True:
                loop.call_soon_threadsafe(obey, _orders.get())

    threading.Thread(target=relay, name="supervisor-orders", daemon=True).start()


def tell_supervisor(line: str) -> None:
    if SUPERVISED in os.environ:
        os.write(1, os.fsencode(f"{line}\n"))  # In one piece, since two threads write.
