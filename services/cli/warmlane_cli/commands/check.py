"""`warmlane check`."""

import contextlib
import itertools
import sys
from collections import Counter
from collections.abc import Iterator, Set
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from warmlane_cli.commands.setup import DEFAULT_CONFIG
from warmlane_common.config.units import format_bytes
from warmlane_common.errors import UserError

if TYPE_CHECKING:
    from warmlane_cli.supervisor.model_files import ModelFile
    from warmlane_cli.supervisor.placement import Placement
    from warmlane_cli.supervisor.rollout import EngineSpec
    from warmlane_common.config.schema import Config
    from warmlane_common.machine import Topology


def check(
    file: Annotated[Path, Argument(help="The TOML file.")] = DEFAULT_CONFIG,
    config: Annotated[Path | None, Option(metavar="FILE", help="The same, as for up.")] = None,
    engines: Annotated[int | None, Option(metavar="N", min=1, max=64, help="As for up.")] = None,
) -> None:
    """Validate a config, and print its limits and memory."""
    from warmlane_common import machine
    from warmlane_common.config.load import ConfigSource

    config = config or file
    print("\n".join(describe(settings := ConfigSource(config).load(), engines)))
    if warning := overcommitment(settings, machine.read_topology().cores):
        print(f"warning: {warning}", file=sys.stderr)
    print(f"{config} is valid.")


def overcommitment(config: "Config", cores: int) -> str:
    """Says so if the tenants are guaranteed more threads than there are."""
    from warmlane_router.admission.thread_shares import guaranteed_threads

    if (threads := sum(map(guaranteed_threads, config.tenants.values()))) <= cores:
        return ""
    return (
        f"the tenants' guarantees add up to {threads:g} threads, and this machine has {cores} "
        f"core(s). When all are busy, each gets {cores / threads:.0%} of its threads, unless "
        "engines run on other machines too."
    )


def describe(config: "Config", engines: int | None = None) -> Iterator[str]:
    """Yields the lines that say how `up --engines ENGINES` would run `config` on this machine."""
    from warmlane_cli.supervisor.rollout import wanted_engines
    from warmlane_common import machine
    from warmlane_common.config.database import OFF
    from warmlane_common.rpc.tls import Certificates
    from warmlane_router.usage.connection import open_database
    from warmlane_warmer.requests_file import read_requests

    topology = machine.read_topology()
    budget_bytes = config.memory_budget or machine.default_memory_budget()
    yield f"listen         {config.listen}"
    if config.tls:
        Certificates(*config.tls.files)
        yield f"tls            {config.tls.cert_file}"
    yield f"cores          {topology.cores}"
    yield f"memory_budget  {format_bytes(budget_bytes)}"
    if database := config.usage.database:
        open_database(config.usage, Path())  # This checks the URL, and does not connect.
        yield f"usage          {database if database == OFF else 'PostgreSQL'}"
    requests, problems = read_requests(config)
    if problems:
        raise UserError("\nerror: ".join(problems))
    if requests_file := config.warming.requests_file:
        yield f"requests_file  {requests_file} ({len(requests):,} to replay)"
    wanted = wanted_engines(config, topology, engines)
    missing = {spec: _sources_to_pull(spec) for spec in wanted}
    pulled = {spec: count for spec, count in wanted.items() if not missing[spec]}
    # The pulled models are always checked, but their limits depend on the sizes of the others.
    lines = list(_describe_models(config, pulled, topology, budget_bytes)) if pulled else []
    if sources := dict.fromkeys(itertools.chain(*missing.values())):
        lines = [f"Limits are known once you have run: warmlane pull {s}" for s in sources]
    yield from lines


def _sources_to_pull(spec: "EngineSpec") -> list[str]:
    from warmlane_engine.models.pull import cached

    with _blaming(spec.name):
        return [s for s in (spec.source, spec.load.draft) if s and not cached(s)]


def _describe_models(
    config: "Config", wanted: "dict[EngineSpec, int]", topology: "Topology", budget_bytes: int
) -> Iterator[str]:
    from warmlane_cli.supervisor.memory import parts_for
    from warmlane_cli.supervisor.model_files import measure
    from warmlane_cli.supervisor.placement import place
    from warmlane_cli.supervisor.rollout import wish_of
    from warmlane_engine.limits import engine_bytes, resolve_limits

    files = {}
    for spec in wanted:
        with _blaming(spec.name):
            draft = measure(spec.load.draft) if spec.load.draft else None
            files[spec] = measure(spec.source).for_spec(spec, draft)
    on_demand = {spec: n for spec, n in wanted.items() if config.models[spec.name].idle_unload}
    residents = [spec for spec in Counter(wanted).elements() if spec not in on_demand]
    parts = dict(zip(residents, parts_for(residents, on_demand, files, budget_bytes), strict=True))
    for spec in residents:
        with _blaming(spec.name):
            limits = resolve_limits(spec.limits, files[spec].shape, parts[spec])
        budget_bytes -= engine_bytes(files[spec].shape, limits)
    parts |= {spec: budget_bytes // count for spec, count in on_demand.items()}
    wishes = [wish_of(spec, config) for spec in Counter(wanted).elements()]
    placements = iter(place(topology, [None] * len(wishes), wishes))
    for spec, count in wanted.items():
        with _blaming(spec.name):
            rows = list(_describe_model(spec, files[spec], parts[spec]))
        rows += [(f"engine {n + 1}", _describe_placement(next(placements))) for n in range(count)]
        rows += _describe_adapters(config.adapters_of(spec.name), files[spec])
        yield f"\nmodels.{spec.name}"
        yield from (f"  {key:<26}{value}" for key, value in rows)
    yield ""


@contextlib.contextmanager
def _blaming(model: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"models.{model}: {error}") from error


def _describe_adapters(paths: dict[str, str], file: "ModelFile") -> Iterator[tuple[str, object]]:
    from warmlane_engine.backend.model import Model
    from warmlane_engine.models import adapter_files

    for name, path in paths.items():
        with _blaming(name), Model(Path(file.path), load="shape") as base:
            ranks = [len(delta.a) for delta in adapter_files.read(Path(path), base)]
        yield "adapter", f"{name}, of rank {max(ranks)} on {len(ranks):,} matrices"


def _describe_model(
    spec: "EngineSpec", file: "ModelFile", part_bytes: int
) -> Iterator[tuple[str, object]]:
    from warmlane_common.config.schema import LimitSettings
    from warmlane_engine.backend.draft import check_vocabularies
    from warmlane_engine.backend.model import Model
    from warmlane_engine.limits import cache_bytes, engine_bytes, resolve_limits

    shape = file.shape
    limits = resolve_limits(spec.limits, shape, part_bytes)
    cells = limits.max_batch_total_tokens
    yield "file", file.path
    if file.draft_path:
        with (
            Model(Path(file.path), "shape") as model,
            Model(Path(file.draft_path), "shape") as draft,
        ):
            check_vocabularies(model, draft)
        yield "draft", file.draft_path
    if shape.task == "embed":
        yield "embedding_dimensions", shape.embedding_dimensions
    if shape.task == "rerank":
        yield "reranks", "yes"
    if shape.task != "generate":
        yield "max_input_length", limits.max_input_length
        yield "max_batch_prefill_tokens", limits.max_batch_prefill_tokens
        yield "max_batch_total_tokens", cells
    else:
        yield from ((key, getattr(limits, key)) for key in LimitSettings.model_fields)
        yield "cache", shape.cache_kind
        yield from _describe_chats(spec, file)
    use = "KV cache" if shape.task == "generate" else "activations"
    yield (
        "memory of each engine",
        f"{format_bytes(engine_bytes(shape, limits))} at most, with "
        f"{format_bytes(shape.weights_bytes)} of weights and "
        f"{format_bytes(cache_bytes(shape, limits))} of {use}",
    )


def _describe_chats(spec: "EngineSpec", file: "ModelFile") -> Iterator[tuple[str, object]]:
    from warmlane_engine.backend.model import Model
    from warmlane_engine.input.chats import Chats, read_template

    with Model(Path(file.path), load="vocabulary") as model:
        chats = Chats(model.vocabulary(), read_template(spec.chat.chat_template))
    dialect, thinking = chats.with_tools, chats.thinking
    if problem := dialect.template.problem:
        yield "chat", f"no: {problem}"
        return
    origin = "its own" if dialect.is_native else "not its own: warmlane describes the tools"
    yield "tool format", f"{dialect.calls.label} ({origin})"
    yield "reasoning", f"between {thinking.opens} and {thinking.closes}" if thinking else "none"


def _describe_placement(placement: "Placement") -> str:
    threads = "1 thread" if placement.threads == 1 else f"{placement.threads} threads"
    cpus = placement.cpus
    return f"{threads} on CPUs {_ranges(cpus)}" if cpus else f"{threads}, not pinned"


def _ranges(cpus: Set[int]) -> str:
    """Formats CPU numbers as `lscpu` does: 0-5,48-53."""
    groups = itertools.groupby(enumerate(sorted(cpus)), key=lambda item: item[1] - item[0])
    runs = [[cpu for _, cpu in group] for _, group in groups]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
