"""Fills the cache of an engine before traffic reaches it."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Iterator

import grpc
import structlog

from warmlane.internal.v1.warmer_pb2 import Move
from warmlane.internal.v1.warming_pb2 import ReplayRequest
from warmlane.v1.inference_pb2 import GenerateRequest
from warmlane_warmer.engines.connection import Connection
from warmlane_warmer.engines.learning import learn, not_counted_as_use
from warmlane_warmer.engines.warmer_state import WarmerState
from warmlane_warmer.requests_file import Line, read_requests
from warmlane_warmer.storage import retention, snapshot_file
from warmlane_warmer.storage.prefixes import Prefix
from warmlane_warmer.storage.store import on_disk_thread
from warmlane_warmer.tenants import may_use, minimal_chat

log = structlog.get_logger()

_NO_TENANT = "(warm-up)"  # No tenant can have this name.
_ASK_SECONDS = 2.0


async def warm_up(state: WarmerState, engine: Connection) -> None:
    """Loads the hottest prefixes first, and leaves out those that then find no room."""
    started, counts = time.monotonic(), Counter[str]()
    with engine.traced("warm-up", purpose="warm-up") as span:
        await _learn_from(state, {engine.model})
        async with not_counted_as_use(engine):
            for request in minimal_chat(), GenerateRequest(prompt="Hi"):  # It may have no template.
                if await _replay(state, engine, _NO_TENANT, request, displaces=True):
                    break
            await _jump_start(state, engine, counts)
            await _replay_configured(state, engine, counts)
        seconds = round(time.monotonic() - started, 3)
        log.info("engine warmed", model=engine.model, seconds=seconds, **counts)
        span.set_attributes({f"warmlane.{name}": count for name, count in counts.items()})


async def prepare(state: WarmerState, moves: list[Move]) -> None:
    tenants = state.config.served_tenants
    # The router may have applied the new config first, so a tenant that we do not know yet is fine.
    moves = [m for m in moves if m.tenant not in tenants or tenants[m.tenant].cache != "off"]
    models = {move.model for move in moves}
    await _learn_from(state, models.union(*(move.earlier_models for move in moves)))
    begun: set[Connection] = set()
    async with asyncio.TaskGroup() as tasks:
        while models:
            engines = [e for e in state.engines_of(models) if not e.status.draining]
            for engine in engines:
                if engine.serving and engine not in begun:
                    begun.add(engine)
                    tasks.create_task(_prepare_engine(state, engine, moves))
            # An engine that is loading has not said yet which model it serves.
            if not state.loading and begun >= set(engines) and models <= {e.model for e in engines}:
                break
            await asyncio.sleep(0.05)


async def check_requests_file(state: WarmerState) -> list[Line]:
    lines, problems = await asyncio.to_thread(read_requests, state.config)
    state.report("requests_file", problems)
    return lines


async def _learn_from(state: WarmerState, models: set[str]) -> None:
    """Learns from these models' engines now, since the last poll may be seconds old."""
    engines = [e for e in state.engines_of(models) if not e.status.warming]
    asks = [asyncio.wait_for(learn(state, engine), _ASK_SECONDS) for engine in engines]
    await asyncio.gather(*asks, return_exceptions=True)


async def _jump_start(state: WarmerState, engine: Connection, counts: Counter[str]) -> None:
    """Snapshots go first: all of them take less time than recomputing one."""
    config = state.config
    prefixes = [
        prefix
        for prefix in retention.kept(state.store.prefixes.values(), config, time.time())
        if prefix.key.model == engine.model and may_use(config, prefix.key.tenant, engine.model)
    ]
    missing = []
    for prefix in prefixes:
        with _if_room(counts):
            if await _load(state, engine, prefix):
                counts["restored"] += 1
            else:
                missing.append(prefix)
    for tenant, _, text in (prefix.key for prefix in missing):
        with _if_room(counts):
            request = GenerateRequest.FromString(text)
            counts["recomputed"] += await _replay(state, engine, tenant, request)


@contextlib.contextmanager
def _if_room(counts: Counter[str]) -> Iterator[None]:
    try:
        yield
    except grpc.aio.AioRpcError as error:
        if error.code() is not grpc.StatusCode.RESOURCE_EXHAUSTED:
            raise
        counts["without_room"] += 1


async def _load(state: WarmerState, engine: Connection, prefix: Prefix) -> bool:
    store, name = state.store, (prefix.id, snapshot_file.layout_tag(engine.status.layout))
    if not (snapshot := next((s for s in store.snapshots if s[:2] == name), None)):
        return False
    path = store.folder.path_of(snapshot)
    pieces = snapshot_file.read(path, prefix.key.tenant, snapshot.tokens_tag)
    try:
        while request := await on_disk_thread(lambda: next(pieces, None)):
            await engine.load_piece(request)
        return True
    except snapshot_file.DamagedError as error:
        cause = str(error)
    except grpc.aio.AioRpcError as error:
        if error.code() is not grpc.StatusCode.FAILED_PRECONDITION:
            raise
        cause = "the engine refused a piece"
    finally:
        await on_disk_thread(pieces.close)
    log.warning("snapshot discarded", prefix=prefix.id, cause=cause)
    with contextlib.suppress(OSError):
        await on_disk_thread(store.delete, [snapshot])
    return False


async def _replay_configured(state: WarmerState, engine: Connection, counts: Counter[str]) -> None:
    config = state.config
    tenants = {name: t for name, t in config.served_tenants.items() if t.cache != "off"}
    for name, tenant in tenants.items():
        if tenant.system_prompt and may_use(config, name, engine.model):
            request = minimal_chat(tenant.system_prompt)  # It may evict even hot prefixes.
            counts["replayed"] += await _replay(state, engine, name, request, displaces=True)
    refusals: dict[int, str] = {}
    for line in await check_requests_file(state):
        for name, models in line.models_by_tenant.items():
            if name not in tenants or engine.model not in models:
                continue
            request = line.request_of(tenants[name])
            with _if_room(counts):
                if await _replay(state, engine, name, request):
                    counts["replayed"] += 1
                else:
                    refusals[line.number] = (
                        f"{config.warming.requests_file}: line {line.number}: model "
                        f'"{engine.model}" refuses it, for its length, template or constraint.'
                    )
    state.report(f"models.{engine.model}", list(refusals.values())[:10])


async def _prepare_engine(state: WarmerState, engine: Connection, moves: list[Move]) -> None:
    moves = [move for move in moves if move.model == engine.model]
    requests = [(m.tenant, minimal_chat(m.system_prompt)) for m in moves if m.system_prompt]
    sources = {(move.tenant, model) for move in moves for model in move.earlier_models}
    learned = {(key.tenant, key.request): 0 for key in state.store.prefixes if key[:2] in sources}
    requests += [(tenant, GenerateRequest.FromString(text)) for tenant, text in learned]
    try:
        with engine.traced("prepare switch", purpose="warm-up"):
            async with not_counted_as_use(engine):
                for tenant, request in requests:
                    await _replay(state, engine, tenant, request, displaces=True)
    except grpc.aio.AioRpcError as error:  # An engine that died is warmed when it restarts.
        log.warning("warm-up cut short", model=engine.model, status=error.code().name)
    else:
        log.info("engine prepared", model=engine.model, replayed=len(requests))


async def _replay(
    state: WarmerState,
    engine: Connection,
    tenant: str,
    request: GenerateRequest,
    displaces: bool = False,
) -> bool:
    replay = ReplayRequest(tenant=tenant, request=request, displaces=displaces)
    return await engine.replay(replay, state.config.warming.timeout)
