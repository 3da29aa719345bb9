"""Divides this machine among the engines of a config."""

from pathlib import Path

from warmlane_common import machine
from warmlane_common.config import Config, EngineSettings
from warmlane_engine.models.shards import shards


def memory_budget(config: Config) -> int:
    return config.memory_budget or machine.default_memory_budget()


def place_engines(config: Config, paths: dict[str, Path]) -> list[EngineSettings]:
    """Each engine gets memory for its weights, and an equal part of the rest and of the cores."""
    weights = {name: sum(s.stat().st_size for s in shards(path)) for name, path in paths.items()}
    spare_bytes = (memory_budget(config) - sum(weights.values())) // len(paths)
    return [
        EngineSettings.model_construct(
            name=name,
            model=str(paths[name]),
            threads=max(1, machine.usable_cores() // len(paths)),
            memory_budget=max(1, weights[name] + spare_bytes),
            drain_timeout=config.drain_timeout,
            **model.model_dump(exclude={"source"}),
        )
        for name, model in config.models.items()
    ]
