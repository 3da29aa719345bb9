"""Adds what the product offers today to the released lists. Run it at a release."""

import json
import tempfile
from pathlib import Path

from tests.conftest import MODEL
from tests.released import surface
from warmlane_engine.models.pull import pull


def add(kind, offered):
    lists = surface.released(kind)
    for name, members in offered.items():
        lists[name] = list(dict.fromkeys([*lists.get(name, ()), *members]))
    path = surface.FOLDER / f"{kind}.toml"
    lines = [line for line in path.read_text().splitlines() if line.startswith("#")]
    for name, members in lists.items():
        line = f"{json.dumps(name)} = {json.dumps(members)}"
        if len(line) > 100:
            rows = "".join(f"  {json.dumps(member)},\n" for member in members)
            line = f"{json.dumps(name)} = [\n{rows}]"
        lines.append(line)
    path.write_text("\n".join(lines) + "\n")


for reader in surface.commands, surface.config, surface.client, surface.logs:
    add(reader.__name__, reader())
with (
    tempfile.TemporaryDirectory() as folder,
    surface.serving(Path(folder), pull(MODEL)) as (gateway, metrics),
):
    add("routes", surface.routes(gateway))
    add("metrics", surface.metrics(metrics))
