"""Pulls and measures a model in a process of its own.

So a conversion's memory is freed afterwards, a pull can be killed, and `up` loads no native code.
"""

import asyncio
import dataclasses
import json
import sys
from collections.abc import Callable, Set

from warmlane_cli.supervisor.process import as_child, spawn
from warmlane_cli.supervisor.rollout import EngineSpec
from warmlane_common.errors import UserError
from warmlane_common.lifecycle import tell_supervisor
from warmlane_engine.limits import Shape, as_loaded
from warmlane_engine.models import facts


@dataclasses.dataclass(frozen=True)
class ModelFile:
    path: str
    shape: Shape
    draft_path: str | None = None

    def for_spec(self, spec: EngineSpec, draft: "ModelFile | None") -> "ModelFile":
        shape = as_loaded(self.shape, spec.load, draft.shape if draft else None)
        return ModelFile(self.path, shape, draft.path if draft else None)


class Pulls:
    """Keeps the files of the specs that are wanted, and pulls those that it lacks."""

    def __init__(
        self, tasks: asyncio.TaskGroup, on_end: Callable[[EngineSpec, UserError | None], None]
    ) -> None:
        self.files: dict[EngineSpec, ModelFile] = {}
        self.running: dict[EngineSpec, asyncio.Task[None]] = {}
        self._tasks = tasks
        self._on_end = on_end

    def want(self, specs: Set[EngineSpec]) -> None:
        self.files = {spec: file for spec, file in self.files.items() if spec in specs}
        for spec in self.running.keys() - specs:
            self.running.pop(spec).cancel()
        for spec in specs - self.running.keys() - self.files.keys():
            self.running[spec] = self._tasks.create_task(self._pull(spec))

    async def _pull(self, spec: EngineSpec) -> None:
        error = None
        try:
            file = await _fetch(spec.source)
            draft = await _fetch(spec.load.draft) if spec.load.draft else None
            self.files[spec] = file.for_spec(spec, draft)
        except UserError as failure:
            error = failure
        del self.running[spec]
        self._on_end(spec, error)


async def _fetch(source: str) -> ModelFile:
    if known := await asyncio.to_thread(facts.recall, source):
        return ModelFile(str(known[0]), known[1])
    try:
        async with spawn(source, module=__name__) as child:
            lines = [line async for line in child.lines()]
    except (OSError, ValueError) as error:  # The source may be too long, or contain a NUL.
        raise UserError(f"cannot start its pull: {error}.") from error
    if child.process.returncode:
        raise UserError(child.cause("its pull"))
    fields = json.loads(lines[-1])
    return ModelFile(fields["path"], Shape(**fields["shape"]))


def measure(source: str) -> ModelFile:
    path, shape = facts.measured(source)
    return ModelFile(str(path), shape)


if __name__ == "__main__":
    with as_child():
        tell_supervisor(json.dumps(dataclasses.asdict(measure(sys.argv[1]))))
