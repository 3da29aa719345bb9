"""Ends an engine whose step has hung. Its links break, and so its streams fail over."""

import asyncio

import structlog

from warmlane_common.lifecycle import exit_now
from warmlane_engine.loop.step_loop import StepLoop

log = structlog.get_logger()


async def exit_if_hung(step_loop: StepLoop, limit_seconds: float = 60) -> None:
    """Counts its own checks and not time, so that a machine that slept does not seem hung."""
    began, checks = None, 0
    while checks < 10:
        await asyncio.sleep(limit_seconds / 10)
        checks = checks + 1 if began is not None and step_loop.step_began == began else 0
        began = step_loop.step_began
    log.error("step hung", limit_seconds=limit_seconds)
    exit_now(1)  # The step's thread would never let an orderly exit finish.
