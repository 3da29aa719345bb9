"""Notes each long hold of this process's event loop, and each step, in a file."""

import asyncio
import os
import sys
import time

VARIABLE = "LOOP_PROBE_FILE"
_WORTH_NOTING_SECONDS = 0.005
_BEAT_SECONDS = 0.005


def install() -> None:
    """`cpu` is the CPU time of one round of the loop. `late` is a timer's delay, by any cause."""
    service = next((s for s in ("router", "gateway", "engine") if s in sys.orig_argv), None)
    notes = os.open(os.environ[VARIABLE], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    run, beating = asyncio.BaseEventLoop._run_once, False  # type: ignore[attr-defined]

    def note(kind: str, seconds: float) -> None:
        if seconds > _WORTH_NOTING_SECONDS:
            os.write(notes, f"{time.monotonic()} {service} {kind} {seconds}\n".encode())

    def beat(due: float) -> None:
        note("late", (now := time.monotonic()) - due)
        asyncio.get_running_loop().call_later(_BEAT_SECONDS, beat, now + _BEAT_SECONDS)

    def timed(loop: asyncio.BaseEventLoop) -> None:
        nonlocal beating
        if not beating:
            beating = True
            beat(time.monotonic())
        start = time.thread_time()
        run(loop)
        note("cpu", time.thread_time() - start)

    if service == "engine":
        from warmlane_engine.loop.step_loop import StepLoop

        note_step = StepLoop._note_step

        def noted(loop: StepLoop, seconds: float) -> None:
            note("step", seconds)
            note_step(loop, seconds)

        StepLoop._note_step = noted  # type: ignore[method-assign,assignment]
    if service:
        asyncio.BaseEventLoop._run_once = timed  # type: ignore[attr-defined]
