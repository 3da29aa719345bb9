"""Learns an engine's hot prefixes, and saves their snapshots."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

import grpc
import structlog

from warmlane.internal.v1 import warming_pb2 as wire
from warmlane_warmer.engines.connection import Connection
from warmlane_warmer.engines.warmer_state import WarmerState
from warmlane_warmer.storage.prefixes import Key, Use
from warmlane_warmer.storage.retention import Snapshot
from warmlane_warmer.storage.snapshot_file import UnfinishedFile, layout_tag, tokens_tag
from warmlane_warmer.storage.store import on_disk_thread

log = structlog.get_logger()

# The least time between snapshots of one text whose tokens vary, as when a template adds the date.
_REPLACE_SECONDS = 600.0
_RETRY_SECONDS = 30.0


async def learn(state: WarmerState, engine: Connection) -> dict[Key, wire.Prefix]:
    """Records what real requests have used, and returns the engine's hot set."""
    listed = await engine.hot_set()
    if engine.own_replays or not state.config_accepted:
        return listed
    now = time.time()
    used = engine.meter.read({key: prefix.heat for key, prefix in listed.items()}, now)
    uses = [
        Use(key, len(listed[key].token_ids), max(listed[key].heat, 1), at)
        for key, at in used.items()
    ]
    if uses:
        # The meter reports each use only once, so a cancellation must not lose them.
        await asyncio.shield(on_disk_thread(state.store.update, state.config, now, uses))
    return listed


@contextlib.asynccontextmanager
async def not_counted_as_use(engine: Connection) -> AsyncIterator[None]:
    """Ignores the heat that our replays add, or every restart would renew every prefix."""
    engine.own_replays += 1
    try:
        yield
    finally:
        try:
            with contextlib.suppress(grpc.aio.AioRpcError, TimeoutError):
                async with asyncio.timeout(2):
                    listed = await engine.hot_set()
                engine.meter.read({key: p.heat for key, p in listed.items()}, time.time())
        finally:
            engine.own_replays -= 1


async def learn_and_save(state: WarmerState, engine: Connection) -> None:
    store = state.store
    for key, listed in (await learn(state, engine)).items():
        async with state.saving:  # One at a time, so that each counts against the budget.
            prefix = store.prefixes.get(key)
            if prefix and prefix.id in store.ranks and time.monotonic() >= state.save_again_at:
                await _save_if_new(state, engine, prefix.id, listed)


async def _save_if_new(
    state: WarmerState, engine: Connection, prefix_id: str, listed: wire.Prefix
) -> None:
    tags = layout_tag(engine.status.layout), tokens_tag(listed.token_ids)
    new = Snapshot(prefix_id, *tags, size_bytes=0, saved_at=time.time())
    for old in state.store.snapshots:
        if old[:2] == new[:2] and (
            old.tokens_tag == new.tokens_tag or new.saved_at < old.saved_at + _REPLACE_SECONDS
        ):
            return
    try:
        await _save(state, engine, listed, new)
    except grpc.aio.AioRpcError as error:
        if error.code() is not grpc.StatusCode.NOT_FOUND:
            raise
    except OSError as error:
        state.save_again_at = time.monotonic() + _RETRY_SECONDS
        folder = state.store.folder.path
        state.report("saving", [f"cannot save a snapshot in {folder}: {error.strerror}."])


async def _save(state: WarmerState, engine: Connection, listed: wire.Prefix, new: Snapshot) -> None:
    store, tokens = state.store, len(listed.token_ids)
    served = state.useful_layout_tags()

    async def make_room() -> bool:
        sized = new._replace(size_bytes=listed.snapshot_bytes or int(tokens * engine.token_bytes))
        return await on_disk_thread(
            store.make_room, sized, served, state.config.warming.disk_budget
        )

    # Check before the first piece too, or a snapshot that cannot fit is fetched at every poll.
    if not await make_room():
        return
    piece = await engine.save_piece(listed, start=0)
    engine.token_bytes = piece.ByteSize() / piece.end + 5  # 5 for a token's id and framing.
    if not await make_room():
        return
    unfinished = UnfinishedFile(store.folder.unfinished_path())
    try:
        await on_disk_thread(unfinished.begin, listed.token_ids)
        await on_disk_thread(unfinished.add, piece)
        while piece.end < tokens:
            piece = await engine.save_piece(listed, start=piece.end)
            await on_disk_thread(unfinished.add, piece)
        if await on_disk_thread(store.commit, unfinished, new):
            log.info("snapshot saved", prefix=new.prefix_id, model=engine.model, tokens=tokens)
            state.report("saving", [])
    finally:
        await asyncio.shield(on_disk_thread(unfinished.close))
