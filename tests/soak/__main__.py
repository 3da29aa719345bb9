"""`make soak`: mixed traffic on a cluster whose parts are killed and frozen at random."""

import asyncio
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
import typer

from tests.cluster import ADMIN_KEY, ROUTERS, Cluster
from tests.conftest import MODEL
from tests.observability import Jaeger
from tests.postgres import Postgres
from tests.soak.callers import NO_ROUTER, SECRET, TENANTS, Callers
from tests.soak.faults import Faults
from tests.soak.heavy_callers import TENANT, HeavyCallers
from tests.soak.ledger import check_ledger
from tests.web import Gateway
from warmlane.client import Client
from warmlane_engine.models.pull import pull

WARM_UP_PART = 0.1
KILLING_PART = 0.55  # After it our own processes are only frozen, so that a leak has time to show.
MOST_GROWTH = 0.05


def main(minutes: float = 20, seed: int = 1):
    folder = Path(tempfile.mkdtemp(prefix="warmlane-soak-"))
    print(f"Logs are in {folder}.", flush=True)
    with Jaeger(folder / "jaeger") as jaeger, Postgres() as postgres:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": jaeger.otlp_http}
        env["OTEL_EXPORTER_OTLP_PROTOCOL"] = "http/protobuf"
        settings = f'[usage]\ndatabase = "{postgres.url}"\n{TENANTS}{TENANT}'
        with Cluster(folder, pull(MODEL), settings, cells=2048, env=env) as cluster:
            gateway = Gateway(folder / "gateway", f"--router={cluster.addresses[ROUTERS[0]]}")
            cluster.services["gateway"] = cluster.enter_context(gateway)
            cluster.history.append(gateway)
            problems = asyncio.run(
                soak(cluster, jaeger, postgres, 60 * minutes, random.Random(seed))
            )
    for problem, count in Counter(problems).items():
        print(f"FAILED {count}x: {problem}")
    sys.exit(bool(problems))


async def soak(cluster, jaeger, postgres, seconds, draws):
    faults = Faults(cluster, jaeger, postgres, random.Random(draws.random()))
    callers = Callers({router: cluster.addresses[router] for router in ROUTERS}, draws)
    end = time.monotonic() + seconds
    addresses = cluster.addresses[ROUTERS[0]], cluster.services["gateway"].address
    heavy = HeavyCallers(*addresses, random.Random(draws.random()))
    calling = asyncio.gather(callers.run_until(end), heavy.run_until(end))
    samples = []
    for part in WARM_UP_PART, KILLING_PART:
        await asyncio.to_thread(faults.run_until, end - (1 - part) * seconds, True)
        await heavy.prime()
        await asyncio.sleep(11)  # For freed memory to be returned.
        samples.append(resident_bytes(cluster))
    await asyncio.to_thread(faults.run_until, end - 30, False)
    await calling
    await asyncio.sleep(11)  # For the engines' next report, and for freed memory to be returned.

    print_counts("Requests", Counter(f"{r.kind}: {r.outcome}" for r in callers.requests))
    print_counts("Heavy callers", heavy.outcomes)
    print_counts("Faults", faults.counts)
    ends = {name: [] for name in ROUTERS}
    for service in cluster.history:
        ends.get(service.folder.name.rpartition("-")[0], []).extend(
            service.logs("request finished")
        )
    lines = [line for each in ends.values() for line in each]
    print(f"Requests that failed over: {sum('failovers' in line for line in lines):,}")
    last_memory = resident_bytes(cluster)
    with Client(cluster.addresses[ROUTERS[0]], ADMIN_KEY) as admin:
        totals = admin.usage(first_day="2000-01-01").rows
    return [
        *faults.problems,
        *heavy.problems,
        *(problem for request in callers.requests for problem in request.problems),
        *check_ends(
            callers.requests, Counter(line.get("trace_id") for line in lines), faults.outages
        ),
        *check_ledger(postgres, totals, callers.requests, ends, faults.outages),
        *check_budgets(cluster),
        *check_memory(samples[0], samples[-1], last_memory),
        *check_logs(cluster),
        *check_telemetry(jaeger),
    ]


def check_ends(requests, ends, outages):
    for request in requests:
        # A caller takes up to two seconds to reconnect.
        was_down = any(
            o.router == request.router and o.start <= request.ended <= o.end + 2 for o in outages
        )
        if request.outcome == NO_ROUTER and not was_down:
            yield "a request found no router, though its own was up"
        # A deadline can pass before the call has reached a router.
        allowed = (0, 1) if was_down or request.outcome == "DEADLINE_EXCEEDED" else (1,)
        if (count := ends[request.trace_id]) not in allowed:
            yield f"a router logged the end of a {request.kind} request {count} times"


def check_budgets(cluster):
    held = Counter(leases=cluster.valkey.leases())
    for status in map(cluster.status, ROUTERS):
        held["workers"] += status.used_workers
        held["streams"] += sum(t.streams + t.queued_streams for t in status.tenants)
        held["sequences"] += sum(e.running_sequences + e.waiting_sequences for e in status.engines)
        held["cells"] += sum(e.used_cells for e in status.engines)
    print_counts("Still held", held)
    return [f"{name} did not return to zero" for name, count in held.items() if count]


def resident_bytes(cluster):
    processes = {name: psutil.Process(s.process.pid) for name, s in cluster.services.items()}
    return {name: (p.pid, p.memory_info().rss) for name, p in processes.items()}


def check_memory(warm, warm_again, last):
    print("Resident memory, after warm-up and at the end")
    for name, (pid, after) in last.items():
        restarted = pid != warm[name][0]
        _, before = (warm_again if restarted else warm)[name]
        note = ", since its last restart" * restarted
        print(
            f"  {name}: {before / 1e6:.1f}, {after / 1e6:.1f} MB, {after / before - 1:+.1%}{note}"
        )
        if after > (1 + MOST_GROWTH) * before:
            yield f"{name} grew by more than {MOST_GROWTH:.0%}"


def check_logs(cluster):
    for service in cluster.history:
        for text, what in (SECRET, "a prompt or a key"), ("Traceback", "a traceback"):
            if text in service.stderr:
                yield f"the log of {service.folder.name} holds {what}"


def check_telemetry(jaeger):
    exports = {
        "traces": [
            t for service in ("router", "warmer") for t in jaeger.traces(f"warmlane-{service}")
        ],
        "exports of metrics": jaeger.metrics(),
    }
    for name, items in exports.items():
        print(f"Searched {len(items):,} {name} for prompts and keys.")
        if not items or SECRET in repr(items):
            yield f"the {name} are missing, or hold a prompt or a key"


def print_counts(title, counts):
    print(f"{title}: {counts.total():,}")
    for name, count in sorted(counts.items()):
        print(f"  {name}: {count:,}")


typer.run(main)
