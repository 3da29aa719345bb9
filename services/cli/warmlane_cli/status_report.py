"""What `warmlane status` prints."""

from google.protobuf import json_format

from warmlane.v1 import admin_pb2 as admin


def as_json(state: admin.GetStatusResponse) -> str:
    return json_format.MessageToJson(
        state, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )


def as_tables(state: admin.GetStatusResponse) -> str:
    summary = [f"{state.used_workers:,} of {state.workers:,} workers are in use."]
    summary += [f"The config file is not fully in force: {p}" for p in state.config_problems]
    tenants = ["TENANT", "STREAMS", "QUEUED", "THREADS USED", "GUARANTEED", "CAP", "REFUSED"]
    engines = ["MODEL", "STATE", "THREADS", "BATCH", "SLOTS", "WAITING", "KV CELLS", "ADDRESS"]
    return "\n\n".join(
        [
            "\n".join(summary),
            _table([tenants, *map(_tenant_row, state.tenants)]),
            _table([engines, *map(_engine_row, state.engines)]),
        ]
    )


def _tenant_row(tenant: admin.TenantStatus) -> list[str]:
    return [
        tenant.name,
        f"{tenant.streams:,}/{tenant.max_streams:,}",
        f"{tenant.queued_streams:,}",
        f"{tenant.used_threads:.2f}",
        f"{tenant.threads:g}",
        f"{tenant.max_threads:g}" if tenant.HasField("max_threads") else "-",
        ", ".join(f"{n:,} {reason}" for reason, n in sorted(tenant.refusals.items())) or "0",
    ]


def _engine_row(engine: admin.EngineStatus) -> list[str]:
    state = admin.EngineState.Name(engine.state).removeprefix("ENGINE_STATE_")
    return [
        engine.model or "-",
        state.lower().replace("_", " "),
        str(engine.threads),
        str(engine.batch_sequences),
        f"{engine.running_sequences}/{engine.max_sequences}",
        f"{engine.waiting_sequences:,}",
        f"{engine.used_cells:,}/{engine.total_cells:,}",
        engine.address,
    ]


def _table(rows: list[list[str]]) -> str:
    """Never wrapped or cut to the terminal's width, so that grep and awk can read it."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
