"""What `warmlane check` prints."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

from warmlane_cli.placement import memory_budget, place_engines
from warmlane_common.config import Config, EngineSettings
from warmlane_common.errors import UserError
from warmlane_common.units import format_bytes
from warmlane_engine.backend.model import Model
from warmlane_engine.limits import engine_bytes, resolve_limits
from warmlane_engine.models.pull import cached


def describe(config: Config) -> Iterator[str]:
    yield f"listen         {config.listen}"
    yield f"memory_budget  {format_bytes(memory_budget(config))}"
    paths = {name: cached(model.source) for name, model in config.models.items()}
    if missing := [config.models[name].source for name, path in paths.items() if not path]:
        yield from (f"Limits are known once you have run: warmlane pull {s}" for s in missing)
        return
    for engine in place_engines(config, {name: path for name, path in paths.items() if path}):
        yield f"\nmodels.{engine.name}"
        try:
            yield from (f"  {key:<26}{value}" for key, value in _describe_engine(engine))
        except UserError as error:
            raise UserError(f"models.{engine.name}: {error}") from error
    yield ""


def _describe_engine(engine: EngineSettings) -> Iterator[tuple[str, object]]:
    with Model(Path(engine.model), load="shape") as model:
        shape = model.shape()
    limits = resolve_limits(engine, shape, engine.memory_budget)
    cells = limits.max_batch_total_tokens
    yield "file", engine.model
    yield "threads", engine.threads
    yield from dataclasses.asdict(limits).items()
    yield (
        "memory",
        f"{format_bytes(engine_bytes(shape, cells))} at most, with "
        f"{format_bytes(shape.weights_bytes)} of weights and "
        f"{format_bytes(cells * shape.cell_bytes)} of KV cache",
    )
