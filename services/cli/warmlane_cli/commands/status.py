"""`warmlane status`."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from warmlane_cli.commands import connection
from warmlane_cli.commands.connection import CaFile, OptionalAddress, StateDir, Tls
from warmlane_cli.tables import table
from warmlane_common.config.units import format_bytes

if TYPE_CHECKING:
    from warmlane.v1 import admin_pb2 as admin

_SHOWN_PREFIXES = 10
_TENANT_HEADS = ["TENANT", "STREAMS", "QUEUED", "THREADS USED", "GUARANTEED", "CAP", "HIT RATE"]
_TENANT_HEADS += ["REFUSED"]
_ENGINE_HEADS = ["MODEL", "STATE", "THREADS", "BATCH", "SLOTS", "WAITING", "KV CELLS", "CACHED"]
_ENGINE_HEADS += ["ADDRESS", "KERNELS"]
_KEY_HEADS = ["KEY", "TENANT", "LAST USED", "EXPIRES"]
_PREFIX_HEADS = ["PREFIX", "TENANT", "MODEL", "TOKENS", "HEAT", "SNAPSHOTS", "EXPIRES"]


def status(
    address: OptionalAddress = None,
    state_dir: StateDir = None,
    tls: Tls = False,
    ca_file: CaFile = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of tables.")] = False,
) -> None:
    """Show a router's tenants, keys, engines, hot prefixes and problems.

    The key is WARMLANE_ADMIN_KEY, or else the one in the state folder.
    """
    with connection.as_operator(address, state_dir, tls, ca_file) as client:
        state = client.status(timeout=30)
    print(connection.as_json(state) if as_json else _as_tables(state))


def _as_tables(state: "admin.GetStatusResponse") -> str:
    from warmlane_cli.usage.terminal import budget_table

    summary = [f"{state.used_workers:,} of {state.workers:,} workers are in use."]
    summary += [f"The config file is not fully in force: {p}" for p in state.config_problems]
    if state.limits_shared:
        summary.append("Limits are shared with other routers. The figures below are this one's.")
    elif state.HasField("limits_shared"):
        summary.append("Valkey is out of reach, so each router applies the limits by itself.")
    keys = [_key_row(tenant.name, key) for tenant in state.tenants for key in tenant.keys]
    parts = [
        "\n".join(summary + _ledger_lines(state.ledger)),
        table([_TENANT_HEADS, *map(_tenant_row, state.tenants)]),
        *([table([_KEY_HEADS, *keys])] if keys else []),
        *budget_table([budget for tenant in state.tenants for budget in tenant.budgets]),
        table([_ENGINE_HEADS, *map(_engine_row, state.engines)]),
        *_adapter_lines(state),
        *(_warmer_parts(state.warmer) if state.HasField("warmer") else ["No warmer answers."]),
    ]
    return "\n\n".join(parts)


def _adapter_lines(state: "admin.GetStatusResponse") -> list[str]:
    listed = {e.model: ", ".join(e.adapters) for e in state.engines if e.adapters}
    return ["\n".join(f"Adapters of {m}: {names}" for m, names in listed.items())] * bool(listed)


def _ledger_lines(ledger: "admin.LedgerStatus") -> list[str]:
    lines = [f"The usage ledger has a problem: {problem}" for problem in ledger.problems]
    if lines or ledger.dropped_records:
        waiting, dropped = ledger.waiting_records, ledger.dropped_records
        lines.append(f"Usage records that wait: {waiting:,}. Lost to a full spool: {dropped:,}.")
    return lines


def _key_row(tenant: str, key: "admin.KeyStatus") -> list[str]:
    used = key.last_use_time.ToJsonString() if key.HasField("last_use_time") else "-"
    return [key.name, tenant, used, key.expires or "-"]


def _warmer_parts(warmer: "admin.WarmerStatus") -> list[str]:
    count, shown = len(warmer.prefixes), warmer.prefixes[:_SHOWN_PREFIXES]
    lines = [f"Hot prefixes: {count:,}. Requests shadowed: {warmer.shadowed_requests:,}."]
    lines += [f"The warmer has a problem: {problem}" for problem in warmer.problems]
    if count > len(shown):
        lines.append(f"These are the hottest {len(shown)}. --json lists the others too.")
    listing = [table([_PREFIX_HEADS, *map(_prefix_row, shown)])] if shown else []
    return ["\n".join(lines), *listing]


def _tenant_row(tenant: "admin.TenantStatus") -> list[str]:
    return [
        tenant.name,
        f"{tenant.streams:,}/{tenant.max_streams:,}",
        f"{tenant.queued_streams:,}",
        f"{tenant.used_threads:.2f}",
        f"{tenant.threads:g}",
        f"{tenant.max_threads:g}" if tenant.HasField("max_threads") else "-",
        f"{tenant.cached_prompt_tokens / tenant.prompt_tokens:.0%}"
        if tenant.prompt_tokens
        else "-",
        ", ".join(f"{n:,} {reason}" for reason, n in sorted(tenant.refusals.items())) or "0",
    ]


def _engine_row(engine: "admin.EngineStatus") -> list[str]:
    from warmlane.v1.admin_pb2 import EngineState

    state = EngineState.Name(engine.state).removeprefix("ENGINE_STATE_")
    return [
        engine.model or "-",
        state.lower().replace("_", " "),
        str(engine.threads),
        str(engine.batch_sequences),
        f"{engine.running_sequences}/{engine.max_sequences}",
        f"{engine.waiting_sequences:,}",
        f"{engine.used_cells:,}/{engine.total_cells:,}",
        f"{engine.cached_cells:,}",
        engine.address or "-",
        engine.kernels or "-",
    ]


def _prefix_row(prefix: "admin.StoredPrefix") -> list[str]:
    return [
        prefix.id,
        prefix.tenant,
        prefix.model,
        f"{prefix.tokens:,}",
        f"{prefix.heat:.1f}",
        format_bytes(prefix.snapshot_bytes) if prefix.snapshot_bytes else "-",
        prefix.expire_time.ToJsonString(),
    ]
