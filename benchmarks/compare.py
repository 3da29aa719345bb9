"""Runs workloads on warmlane and on llama-server in alternating rounds, and compares medians."""

import asyncio
import functools
import io
import math
import sys
import time
from pathlib import Path
from typing import Annotated

import typer
from gguf import GGUFReader

from benchmarks import servers
from benchmarks.rounds import DEFAULT_SLO, SWEEP_USERS, Contender, run_round
from warmlane_bench import plot
from warmlane_bench.figures import Figure
from warmlane_common.errors import UserError
from warmlane_engine.models.pull import pull

_WIDE = "-np 16 -c 32768"
_CROWD = ["", _WIDE, f"{_WIDE} -kvu", f"{_WIDE} -fa off"]
_PEER_SETUPS = {
    "single": ["", "-fa off"],
    "busy-core": ["", "-t 1"],
    "crowd": _CROWD,
    "crowd-sampled": _CROWD,
    "shared": ["", "-np 2", f"{_WIDE} -kvu"],
    "read": ["", "--no-repack"],
    "stall": ["", "-b 64"],
    "neighbour": ["", _WIDE, "-np 40 -b 64"],
    "restart": [""],
    "edit": ["", "--spec-type ngram-simple", "--spec-type ngram-mod"],
    "chat": ["", _WIDE],
    "sweep": _CROWD,
}
_HOPELESS = 1.4


def main(
    llama_server: Annotated[Path, typer.Argument(exists=True, dir_okay=False, resolve_path=True)],
    model: Annotated[str, typer.Argument(help="As for `warmlane pull`.")],
    workloads: Annotated[
        list[str] | None, typer.Argument(help=f"Some of: {' '.join(_PEER_SETUPS)}")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1)] = 5,
    setup: Annotated[
        list[str] | None,
        typer.Option(help="llama-server flags, in place of the usual set-ups. Repeatable."),
    ] = None,
    users: Annotated[int, typer.Option(min=1, help="The users that chat tries first.")] = 12,
    svg: Annotated[Path, typer.Option(help="Where sweep writes its plot.")] = Path(
        "docs/sweep.svg"
    ),
) -> None:
    if unknown := set(workloads or ()) - set(_PEER_SETUPS):
        raise UserError(f"{min(unknown)} is not one of the workloads: {' '.join(_PEER_SETUPS)}.")
    path = pull(model)
    for name in workloads or _PEER_SETUPS:
        print(f"\n{name}")
        ours = Contender("warmlane", functools.partial(servers.warmlane, path))
        peers = [
            Contender(
                f"llama-server {flags}".strip(),
                functools.partial(servers.llama_server, llama_server, path, flags),
            )
            for flags in setup or _setups(name, path)
        ]
        finalists = asyncio.run(_alternate(name, ours, peers, rounds, users))
        _report(ours, peers, _best(finalists, ours.rounds[0][0]))
        if name == "sweep":
            lines = {"warmlane": [ours], "llama-server, best set-up at each point": peers}
            svg.write_text(plot.draw({n: _best_points(c) for n, c in lines.items()}, DEFAULT_SLO))
            print(f"  drew {svg}")


def _setups(workload: str, model: Path) -> list[str]:
    """On K-quants, --no-repack selects other kernels, which can win in any workload."""
    usual = _PEER_SETUPS[workload]
    has_k_quants = any(t.tensor_type.name.endswith("_K") for t in GGUFReader(model).tensors)
    if not has_k_quants or "--no-repack" in usual:
        return usual
    return [*usual, *(f"{flags} --no-repack" for flags in usual)]


async def _alternate(
    workload: str, ours: Contender, peers: list[Contender], rounds: int, users: int
) -> list[Contender]:
    """Returns the set-ups that ran in every round."""
    for number in range(1, rounds + 1):
        # The order reverses each round, so that a drift in the machine's speed favours no server.
        for contender in [ours, *peers][:: 1 if number % 2 else -1]:
            start = time.monotonic()
            contender.rounds.append(figures := await run_round(workload, contender, users))
            shown = [f"{f.name} {f.value:.1f} {f.unit}" for f in figures if f.unit != "MB"]
            seconds = time.monotonic() - start
            print(f"  round {number}, {contender.name} ({seconds:.0f} s): {'; '.join(shown)}")
        if number == 1 and rounds > 1:
            peers = drop_hopeless(peers)
    return peers


def drop_hopeless(peers: list[Contender]) -> list[Contender]:
    figure = peers[0].rounds[0][0]
    best, kept = _best(peers, figure), []
    for peer in peers:
        if (ratio := advantage(best, peer, figure)) > _HOPELESS:
            print(f"  dropped {peer.name}: {ratio:.2f}x worse than {best.name}")
        else:
            kept.append(peer)
    return kept


def advantage(one: Contender, other: Contender, figure: Figure) -> float:
    """How many times as good the first one's median is."""
    a, b = one.median(figure.name), other.median(figure.name)
    if figure.unit in ("ms", "s"):
        a, b = b, a
    return a / b if b else math.inf if a else 1


def _best(peers: list[Contender], figure: Figure) -> Contender:
    sign = -1 if figure.unit in ("ms", "s") else 1
    return max(peers, key=lambda peer: sign * peer.median(figure.name))


def _report(ours: Contender, peers: list[Contender], best: Contender) -> None:
    for contender in ours, *peers:
        print(f"  {contender.name}: median (range) of {len(contender.rounds)} round(s)")
        units = {f.name: f.unit for figures in contender.rounds for f in figures}
        for name, unit in units.items():
            values = contender.values(name)
            spread = f"({min(values):.1f} to {max(values):.1f})"
            print(f"    {name:28}{contender.median(name):8.1f} {unit} {spread}")
    print(f"  warmlane against the best set-up, {best.name}:")
    for figure in ours.rounds[0]:
        if figure.unit not in ("MB", "%"):
            print(f"    {figure.name:28}{advantage(ours, best, figure):8.2f}x as good")


def _best_points(contenders: list[Contender]) -> list[plot.Point]:
    return [
        plot.Point(
            users,
            max(contender.median(f"TP at {users}") for contender in contenders),
            max(contender.median(f"IS at {users}") for contender in contenders),
        )
        for users in SWEEP_USERS
    ]


if __name__ == "__main__":
    assert isinstance(sys.stdout, io.TextIOWrapper)
    sys.stdout.reconfigure(line_buffering=True)
    try:
        typer.run(main)
    except UserError as error:
        sys.exit(f"error: {error}")
