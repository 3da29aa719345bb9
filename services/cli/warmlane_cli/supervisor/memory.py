"""Divides the memory budget among engines."""

from collections.abc import Mapping, Sequence

from warmlane_cli.supervisor.model_files import ModelFile
from warmlane_cli.supervisor.rollout import EngineSpec
from warmlane_engine.limits import useful_bytes


def parts_for(
    starting: Sequence[EngineSpec],
    on_demand: Mapping[EngineSpec, int],
    files: Mapping[EngineSpec, ModelFile],
    room_bytes: int,
) -> list[int]:
    """For engines that stay loaded. It leaves a part for the largest model that loads on demand."""
    sizes = {spec: count * files[spec].shape.weights_bytes for spec, count in on_demand.items()}
    largest = max(sizes, key=sizes.__getitem__, default=None)
    if not starting:
        return []
    specs = [*starting, *([largest] * on_demand[largest] if largest else [])]
    weights = [files[spec].shape.weights_bytes for spec in specs]
    useful = [useful_bytes(spec.limits, files[spec].shape) for spec in specs]
    return divide_memory(room_bytes, weights, useful)[: len(starting)]


def divide_memory(
    room_bytes: int, weights_bytes: Sequence[int], useful_bytes: Sequence[int | None] = ()
) -> list[int]:
    """Each engine gets room for its weights, and an equal part of the rest.

    An engine gets at most its `useful_bytes`. The surplus goes to those without such a limit.
    """
    spare_bytes = room_bytes - sum(weights_bytes)
    parts = [max(1, weights + spare_bytes // len(weights_bytes)) for weights in weights_bytes]
    if takers := useful_bytes.count(None):
        pairs = list(zip(parts, useful_bytes, strict=True))
        surplus = sum(max(0, part - useful) for part, useful in pairs if useful)
        return [min(part, useful) if useful else part + surplus // takers for part, useful in pairs]
    return parts
