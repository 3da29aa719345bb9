"""Compares the ledger with what the callers were told, and with the routers' logs."""

from collections import Counter
from datetime import datetime

COUNTS = "prompt_tokens", "cached_prompt_tokens", "generated_tokens"
UNMETERED = {"ListModels", "GetStatus", "GetUsage"}
LOST_SECONDS = 1


def check_ledger(postgres, totals, requests, ends, outages):
    """`ends` has each router's `request finished` lines, and `totals` is a report by tenant."""
    columns = f"request_id, tenant, {', '.join(COUNTS)}"
    rows = postgres.query(f"SELECT {columns} FROM warmlane_requests")
    records = {request_id: rest for request_id, *rest in rows}
    logged = {
        line["request_id"]: (router, datetime.fromisoformat(line["timestamp"]).timestamp())
        for router, lines in ends.items()
        for line in lines
        if "tenant" in line and line["rpc"] not in UNMETERED
    }
    lost = logged.keys() - records.keys()
    answered = [r for r in requests if r.usage and r.request_id not in lost]
    print(
        f"Ledger: {len(rows):,} records, {len(answered):,} of them checked against their answers."
    )
    print(f"  Lost to {len(outages)} kills of a router: {len(lost)}")
    for router, ended in map(logged.get, lost):
        if not any(o.router == router and -0.1 < o.start - ended <= LOST_SECONDS for o in outages):
            yield "a request that did not end just before a kill is missing from the ledger"
    if len(records) != len(rows) or records.keys() - logged.keys():
        yield "the ledger has a request twice, or one that never ended"
    for request in answered:
        counted = [request.tenant, *(getattr(request.usage, name) for name in COUNTS)]
        if records.get(request.request_id) != counted:
            yield "a record differs from the usage that its caller was told"
    sums = Counter()
    for tenant, *counts in records.values():
        sums.update({(tenant, name): n for name, n in zip(COUNTS, counts, strict=True)})
        sums[tenant, "requests"] += 1
    reported = {
        (r.tenant, name): getattr(r, name) for r in totals for name in ("requests", *COUNTS)
    }
    if reported != dict(sums):
        yield "the ledger's totals are not the sums of its records"
