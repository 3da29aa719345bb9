"""How a service learns that it should stop, and how it tells `warmlane up` that it is ready.

`up` holds the other end of a child's stdin and stdout. That works on every platform, and the
pipes close even if `up` is killed.
"""

import asyncio
import os
import signal
import threading

SUPERVISED = "WARMLANE_SUPERVISED"
READY = "ready"


def stop_on_signal() -> asyncio.Event:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


def exit_with_supervisor() -> None:
    def watch() -> None:
        while os.read(0, 1):
            pass
        os._exit(1)

    if SUPERVISED in os.environ:
        threading.Thread(target=watch, name="supervisor-watch", daemon=True).start()


def tell_supervisor(line: str) -> None:
    if SUPERVISED in os.environ:
        print(line, flush=True)
