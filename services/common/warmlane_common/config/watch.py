"""Follows a config file as it changes, and accepts or refuses each edit."""

import asyncio
import contextlib
import signal
from collections.abc import AsyncIterator
from pathlib import Path

from warmlane_common.config.load import ConfigSource
from warmlane_common.config.schema import Config, check_replacement
from warmlane_common.errors import UserError
from warmlane_common.files import read_text

_POLL_SECONDS = 0.25


async def decisions(source: ConfigSource, config: Config) -> AsyncIterator[Config | UserError]:
    """Yields each accepted edit of `config`, or why an edit is refused.

    Only `up` calls it, or a router that runs without `up`. Other services follow them.
    """
    async for _ in changes(source.path):
        try:
            edit = source.load()
            check_replacement(config, edit)
        except UserError as error:
            yield error
        else:
            config = edit
            yield config


async def changes(path: Path | None) -> AsyncIterator[None]:
    """Yields when the file should be loaded: at first, then on each change and SIGHUP.

    It compares text, so renames, symlink swaps and coarse timestamps need no special care.
    """
    hangup = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, hangup.set)
    loaded, earlier = None, _read(path)
    while True:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(hangup.wait(), _POLL_SECONDS)
        text = _read(path)
        # A file that is being written in place may be valid, and yet lack half of its tenants.
        settled, earlier = text == earlier, text
        if hangup.is_set() or (settled and text != loaded):
            hangup.clear()
            loaded = text
            yield


def _read(path: Path | None) -> str:
    try:
        return read_text(path) if path else ""
    except UserError as error:
        return str(error)
