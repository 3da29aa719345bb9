"""The metrics that are read from the router's tenants and engines at each collection.

A series disappears with its tenant or engine, and a counter reports 0 before its first event.
Collection runs on an exporter's thread, so whatever the event loop changes is copied first.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping

from opentelemetry.metrics import CallbackOptions, Observation

from warmlane.v1.admin_pb2 import ENGINE_STATE_WARMING
from warmlane_common.telemetry.log_writer import LogWriter
from warmlane_router.admission.accounts import Account, Lane
from warmlane_router.admission.shared_limits import SharedLimits
from warmlane_router.api.statuses import CODES
from warmlane_router.engines.link import Link
from warmlane_router.engines.pool import Pool
from warmlane_router.jobs.metrics import meter, queue_labels, statuses_without_tenant
from warmlane_router.live_config import LiveConfig
from warmlane_router.usage.ledger import Ledger
from warmlane_router.warming.client import WarmerClient

Series = Iterable[tuple[float, Mapping[str, str]]]

_NO_TENANT = "(none)"  # No tenant can have this name.
_REFUSALS = [reason.value for reason, code in CODES.items() if code.name == "RESOURCE_EXHAUSTED"]
_STATUSES = ["OK", "ABORTED", "DEADLINE_EXCEEDED", "INTERNAL", "RESOURCE_EXHAUSTED", "UNAVAILABLE"]
_ENGINE_GAUGES = {
    "batch_sequences": "Sequences in the last step.",
    "waiting_sequences": "Sequences that wait for a slot.",
    "threads": "Compute threads.",
}
_ENGINE_COUNTERS = {
    "steps": "Steps with live work.",
    "step_seconds": "The time of those steps.",
    "step_sequences": "Live sequences in those steps.",
    "prompt_tokens": "Prompt tokens of the live sequences that have ended.",
    "cached_prompt_tokens": "Those of them that came from the cache.",
    "preemptions": "Times that a live sequence lost its cells.",
}


def observe(
    live: LiveConfig,
    pool: Pool,
    shared_limits: SharedLimits,
    warmer: WarmerClient | None,
    ledger: Ledger | None,
) -> None:
    """Registers the instruments that read the router's state at each collection."""
    _observe_tenants(live)
    _observe_engines(pool)
    if ledger:
        _observe_ledger(live, ledger)

    def serving_engines() -> Series:
        models = [name for link in list(pool.links) if link.serving for name in link.models]
        expected = live.policy.config.models.keys() - pool.unloaded
        return [(models.count(name), {"model": name}) for name in expected]

    _gauge("model.serving_engines", "Warm engines that take work.", serving_engines)
    _gauge(
        "router.config_problems",
        "Why the config file is not in force; `warmlane status` lists them.",
        lambda: [(len(live.problems()), {})],
    )
    _counter(
        "router.dropped_logs",
        "Log lines that could not be written.",
        lambda: [(LogWriter.dropped_lines, {})],
    )
    if shared_limits.shared is not None:
        _gauge(
            "router.limits_shared",
            "1 if Valkey answers.",
            lambda: [(bool(shared_limits.shared), {})],
        )
    if warmer:
        _gauge(
            "router.warmer_connected", "1 if the warmer answers.", lambda: [(warmer.answers, {})]
        )


def _observe_tenants(live: LiveConfig) -> None:
    def accounts() -> list[Account]:
        return list(live.admission.accounts.values())

    def each(read: Callable[[Account], float]) -> Callable[[], Series]:
        return lambda: [(read(account), {"tenant": account.name}) for account in accounts()]

    def split(label: str, read: Callable[[Account], Mapping[str, int]]) -> Series:
        for account in accounts():
            for key, value in read(account).items():
                yield value, {"tenant": account.name, label: str(key)}

    def requests() -> Series:
        yield from split("status", lambda a: dict.fromkeys(_STATUSES, 0) | a.statuses)
        for status, count in ({"UNAUTHENTICATED": 0} | statuses_without_tenant).items():
            yield count, {"tenant": _NO_TENANT, "status": status}

    def oldest_waits() -> Series:
        policy, now = live.policy, time.monotonic()
        for account in accounts():
            names = tenant.names if (tenant := policy.tenants.get(account.name)) else ()
            models = (model for name in names for model in policy.routes.get(name, ()))
            waits = {(Lane(account), model): 0.0 for model in models}
            for ticket, since in reversed(account.queued_since.copy().items()):
                waits[ticket.lane, ticket.model] = max(0, now - since)
            yield from ((wait, queue_labels(*queue)) for queue, wait in waits.items())

    _counter("tenant.requests", "RPCs that have ended.", requests)
    _counter(
        "tenant.refusals",
        "Requests that a budget kept out.",
        lambda: split("reason", lambda a: dict.fromkeys(_REFUSALS, 0) | a.refusals),
    )
    _counter("tenant.tokens", "Cached ones are a part of prompt.", lambda: split("kind", _tokens))
    _counter(
        "tenant.thread_seconds", "Compute that was billed.", each(lambda a: a.thread_seconds.total)
    )
    _counter(
        "tenant.slo_misses",
        "Answers whose mean pause was over inter_token_target.",
        each(lambda a: a.slo_misses),
    )
    _gauge("tenant.streams", "Open requests.", each(lambda a: a.streams))
    _gauge("tenant.oldest_wait_seconds", "The age of the oldest queued request.", oldest_waits)


def _observe_ledger(live: LiveConfig, ledger: Ledger) -> None:
    def budgets() -> Series:
        for tenant, settings in live.policy.config.tenants.items():
            for budget in ledger.budgets(tenant, settings):
                yield budget.spent / budget.limit, {"tenant": tenant, "budget": budget.name}

    def one(read: Callable[[], float]) -> Callable[[], Series]:
        return lambda: [(read(), {})]

    _gauge("tenant.budget_spent", "The fraction of a daily or monthly budget.", budgets)
    _gauge(
        "ledger.problems", "Faults of the database or spool.", one(lambda: len(ledger.problems()))
    )
    _gauge("ledger.waiting_records", "Not in the database yet.", one(lambda: ledger.waiting))
    _counter("ledger.dropped_records", "Lost to a full spool.", one(lambda: ledger.dropped))


def _observe_engines(pool: Pool) -> None:
    def engines() -> list[tuple[Link, dict[str, str]]]:
        by_address = {link.address: link for link in list(pool.links)}
        return [
            (link, {"engine": address, "model": link.model.name})
            for address, link in by_address.items()
        ]

    def each(read: Callable[[Link], float]) -> Callable[[], Series]:
        return lambda: [(read(link), labels) for link, labels in engines()]

    def reported(field: str, total: bool) -> Callable[[], Series]:
        """A broken link has no figures. Zeros would look like a counter's reset."""
        return lambda: [
            (getattr(load.totals if total else load, field), labels)
            for link, labels in engines()
            if (load := link.load).threads
        ]

    def cells() -> Series:
        for link, labels in engines():
            if (load := link.load).total_cells:
                # Cells that are reserved but not yet filled may still hold a cached prefix.
                cached = min(load.cached_cells, load.total_cells - load.used_cells)
                free = load.total_cells - load.used_cells - cached
                for state, count in ("used", load.used_cells), ("cached", cached), ("free", free):
                    yield count, labels | {"state": state}

    for field, description in _ENGINE_GAUGES.items():
        _gauge(f"engine.{field}", description, reported(field, total=False))
    for field, description in _ENGINE_COUNTERS.items():
        _counter(f"engine.{field}", description, reported(field, total=True))
    _gauge("engine.kv_cells", "KV cells.", cells)
    _gauge("engine.serving", "1 if it is warm and takes work.", each(lambda link: link.serving))
    _gauge(
        "engine.warming",
        "1 during its warm-up.",
        each(lambda link: link.state == ENGINE_STATE_WARMING),
    )


def _tokens(account: Account) -> dict[str, int]:
    return {
        "prompt": account.prompt_tokens,
        "cached": account.cached_prompt_tokens,
        "generated": account.generated_tokens,
    }


def _counter(name: str, description: str, read: Callable[[], Series]) -> None:
    meter.create_observable_counter(f"warmlane.{name}", [_callback(read)], _unit(name), description)


def _gauge(name: str, description: str, read: Callable[[], Series]) -> None:
    meter.create_observable_gauge(f"warmlane.{name}", [_callback(read)], _unit(name), description)


def _unit(name: str) -> str:
    return "s" if name.endswith("_seconds") else ""


def _callback(read: Callable[[], Series]) -> Callable[[CallbackOptions], Iterator[Observation]]:
    return lambda _: (Observation(float(value), labels) for value, labels in read())
