"""What `warmlane check` prints."""

import itertools
from collections import Counter
from collections.abc import Iterator, Set

from warmlane_cli.supervisor.model_files import ModelFile, measure
from warmlane_cli.supervisor.placement import Seat, divide_memory, place
from warmlane_cli.supervisor.rollout import Entry, wanted_engines
from warmlane_common import machine
from warmlane_common.config.schema import Config, LimitSettings
from warmlane_common.config.units import format_bytes
from warmlane_common.errors import UserError
from warmlane_common.rpc.tls import Certificates
from warmlane_engine.limits import engine_bytes, resolve_limits, useful_bytes
from warmlane_engine.models.pull import cached
from warmlane_warmer.requests_file import read_requests


def describe(config: Config, engines: int | None = None) -> Iterator[str]:
    """What `up --engines ENGINES` would make of `config` on this machine."""
    topology = machine.read_topology()
    budget_bytes = config.memory_budget or machine.default_memory_budget()
    yield f"listen         {config.listen}"
    if config.tls:
        Certificates(*config.tls.files)
        yield f"tls            {config.tls.cert_file}"
    yield f"cores          {topology.cores}"
    yield f"memory_budget  {format_bytes(budget_bytes)}"
    requests, problems = read_requests(config)
    if problems:
        raise UserError("\nerror: ".join(problems))
    if requests_file := config.warming.requests_file:
        yield f"requests_file  {requests_file} ({len(requests):,} to replay)"
    wanted = wanted_engines(config, topology, engines)
    paths = {entry: cached(entry.source) for entry in wanted}
    if missing := [entry.source for entry, path in paths.items() if not path]:
        yield from (f"Limits are known once you have run: warmlane pull {s}" for s in missing)
        return
    files = {entry: measure(path) for entry, path in paths.items() if path}
    entries = list(Counter(wanted).elements())
    seats = iter(place(topology, [None] * len(entries)))
    weights = [files[entry].shape.weights_bytes for entry in entries]
    useful = [useful_bytes(entry.limits, files[entry].shape) for entry in entries]
    parts = divide_memory(budget_bytes, weights, useful)
    for entry, part_bytes in dict(zip(entries, parts, strict=True)).items():
        try:
            rows = list(_describe_model(entry, files[entry], part_bytes))
        except UserError as error:
            raise UserError(f"models.{entry.name}: {error}") from error
        rows += [(f"engine {n + 1}", _describe_seat(next(seats))) for n in range(wanted[entry])]
        yield f"\nmodels.{entry.name}"
        yield from (f"  {key:<26}{value}" for key, value in rows)
    yield ""


def _describe_model(entry: Entry, file: ModelFile, part_bytes: int) -> Iterator[tuple[str, object]]:
    shape = file.shape
    limits = resolve_limits(entry.limits, shape, part_bytes)
    cells = limits.max_batch_total_tokens
    yield "file", file.path
    if shape.embedding_dimensions:
        yield "embedding_dimensions", shape.embedding_dimensions
        yield "max_input_length", limits.max_input_length
        yield "max_batch_prefill_tokens", limits.max_batch_prefill_tokens
        yield "max_batch_total_tokens", cells
    else:
        yield from ((key, getattr(limits, key)) for key in LimitSettings.model_fields)
    use = "activations" if shape.embedding_dimensions else "KV cache"
    yield (
        "memory of each engine",
        f"{format_bytes(engine_bytes(shape, cells))} at most, with "
        f"{format_bytes(shape.weights_bytes)} of weights and "
        f"{format_bytes(cells * shape.cell_bytes)} of {use}",
    )


def _describe_seat(seat: Seat) -> str:
    threads = "1 thread" if seat.threads == 1 else f"{seat.threads} threads"
    return f"{threads} on CPUs {_ranges(seat.cpus)}" if seat.cpus else f"{threads}, not pinned"


def _ranges(cpus: Set[int]) -> str:
    """As `lscpu` writes them: 0-5,48-53."""
    groups = itertools.groupby(enumerate(sorted(cpus)), key=lambda item: item[1] - item[0])
    runs = [[cpu for _, cpu in group] for _, group in groups]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
