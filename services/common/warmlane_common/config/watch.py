"""Follows a config file as it changes."""

import asyncio
import contextlib
import signal
from collections.abc import AsyncIterator
from pathlib import Path

from warmlane_common.config.load import ConfigSource
from warmlane_common.config.schema import Config
from warmlane_common.errors import UserError
from warmlane_common.files import read_text

_POLL_SECONDS = 0.25


async def watch(source: ConfigSource) -> AsyncIterator[Config | UserError]:
    """Yields the config, or why it is refused: once at first, then on each change and SIGHUP.

    It compares text, so renames, symlink swaps and coarse timestamps need no special care.
    """
    hangup = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, hangup.set)
    loaded, earlier = None, _read(source.path)
    while True:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(hangup.wait(), _POLL_SECONDS)
        text = _read(source.path)
        # A file that is being written in place may be valid, and yet lack half of its tenants.
        settled, earlier = text == earlier, text
        if hangup.is_set() or (settled and text != loaded):
            hangup.clear()
            loaded = text
            yield _load(source)


def _read(path: Path | None) -> str:
    try:
        return read_text(path) if path else ""
    except UserError as error:
        return str(error)


def _load(source: ConfigSource) -> Config | UserError:
    try:
        return source.load()
    except UserError as error:
        return error
