"""Pulls and measures a model in a process of its own.

So a conversion's memory is freed afterwards, a pull can be killed, and `up` loads no native code.
"""

import dataclasses
import json
import sys
from pathlib import Path

from warmlane_cli.supervisor.process import as_child, spawn
from warmlane_common.errors import UserError
from warmlane_common.lifecycle import tell_supervisor
from warmlane_engine.limits import Shape


@dataclasses.dataclass(frozen=True)
class ModelFile:
    path: str
    shape: Shape


async def fetch(source: str) -> ModelFile:
    try:
        async with spawn(source, module=__name__) as child:
            lines = [line async for line in child.lines()]
    except (OSError, ValueError) as error:  # The source may be too long, or contain a NUL.
        raise UserError(f"cannot start its pull: {error}.") from error
    if child.process.returncode:
        raise UserError(child.cause("its pull"))
    fields = json.loads(lines[-1])
    return ModelFile(fields["path"], Shape(**fields["shape"]))


def measure(path: Path) -> ModelFile:
    from warmlane_engine.backend.model import Model

    with Model(path, load="shape") as model:
        return ModelFile(str(path), model.shape())


if __name__ == "__main__":
    with as_child():
        from warmlane_engine.models.pull import pull

        tell_supervisor(json.dumps(dataclasses.asdict(measure(pull(sys.argv[1])))))
