"""`warmlane bench`."""

import os
from pathlib import Path
from typing import Annotated, TypeVar

from typer import Argument, Option

from warmlane_cli.commands import connection
from warmlane_cli.commands.connection import Address, CaFile, ModelName, StateDir, Tls
from warmlane_cli.commands.serve import check_flag
from warmlane_common.config.units import parse_seconds
from warmlane_common.errors import UserError, quote
from warmlane_common.rpc.addresses import DEFAULT_ADDRESS
from warmlane_common.rpc.router_address import RouterAddress

Number = TypeVar("Number", int, float)


def bench(
    workloads: Annotated[
        list[str] | None,
        Argument(
            metavar="[WORKLOAD]...",
            help="sweep, chat, single, crowd, crowd-sampled, shared, read, stall, neighbour "
            "or edit. [default: sweep]",
        ),
    ] = None,
    address: Address = DEFAULT_ADDRESS,
    tls: Tls = False,
    ca_file: CaFile = None,
    url: Annotated[
        str | None,
        Option("--url", metavar="URL", help="An OpenAI-compatible server to call instead."),
    ] = None,
    model: ModelName = "",
    users: Annotated[
        str | None,
        Option(metavar="N,N,...", help="Users for sweep and chat. [default: search for the most]"),
    ] = None,
    rate: Annotated[
        str | None,
        Option(metavar="R,R,...", help="Sweep Poisson arrivals, in requests/s, and not users."),
    ] = None,
    requests: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            max=100_000,
            help="Requests in each trial of sweep. [default: 3 per user, or 30 seconds' worth]",
        ),
    ] = None,
    prompts: Annotated[
        Path | None, Option(metavar="FILE", help="Prompts for sweep: JSON Lines, or one a line.")
    ] = None,
    prompt_words: Annotated[
        int | None,
        Option(metavar="N", min=1, max=100_000, help="Of sweep's own prompts. [default: 30]"),
    ] = None,
    max_new_tokens: Annotated[
        int | None,
        Option(metavar="N", min=1, max=1_000_000, help="Of sweep's answers. [default: 48]"),
    ] = None,
    slo: Annotated[
        float, Option(metavar="TOKENS/S", help="What each user should get, waiting included.")
    ] = 5,
    think: Annotated[
        str | None,
        Option(metavar="DURATION", help="A user's mean pause before each request of sweep."),
    ] = None,
    target_users: Annotated[
        int | None,
        Option(metavar="N", min=1, max=10**9, help="Estimate the cores and engines for so many."),
    ] = None,
    cores: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Those of the server. [default: ask it, as status does]"),
    ] = None,
    state_dir: StateDir = None,
    json: Annotated[Path | None, Option(metavar="FILE", help="Write JSON. - is stdout.")] = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE.svg", help="Draw TP and IS against users.")
    ] = None,
) -> None:
    """Measure how many users a running server can take. The key is WARMLANE_API_KEY."""
    from warmlane_bench.connection import Endpoint
    from warmlane_bench.figures import MAX_USERS
    from warmlane_bench.main import run
    from warmlane_bench.prompt_file import read_prompts
    from warmlane_bench.runner import NAMES, Options
    from warmlane_bench.sizing import Target

    names = list(dict.fromkeys(workloads or ["sweep"]))
    for name in names:
        if name not in NAMES:
            raise UserError(f"{quote(name)} is not a workload. Choose from {', '.join(NAMES)}.")
    _require(["sweep", "chat"], names, users=users, plot=plot, target_users=target_users)
    _require(["sweep"], names, rate=rate, requests=requests, prompts=prompts, think=think)
    _require(["sweep"], names, prompt_words=prompt_words, max_new_tokens=max_new_tokens)
    if rate is not None and (users is not None or "chat" in names):
        raise UserError("--rate goes with neither --users nor chat, which are closed loops.")
    if rate is not None and (think or target_users):
        raise UserError("--rate has no users, so it goes with neither --think nor --target-users.")
    if cores and not target_users:
        raise UserError("--cores is only for --target-users.")
    if prompts and prompt_words:
        raise UserError("pass --prompts or --prompt-words, not both.")
    if plot and plot.suffix.lower() != ".svg":
        raise UserError("--plot draws an SVG, so name a file that ends in .svg.")
    if not 0.01 <= slo <= 100_000:
        raise UserError(f"--slo is {slo:g}, but should be from 0.01 to 100,000.")
    if url is None:
        check_flag("--address", address)
    think_seconds, target = _think_seconds(think), None
    if target_users and cores:
        target = Target(target_users, cores)
    elif target_users and url:
        raise UserError("with --url, --target-users needs --cores.")
    elif target_users:
        target = Target(target_users, *_cores_and_engines(address, state_dir, tls, ca_file, model))
    tokens = max_new_tokens or 48
    options = Options(
        workloads=names,
        users=_levels("--users", users, 1, MAX_USERS),
        rates=_levels("--rate", rate, 0.001, 1000.0),
        requests=requests,
        prompts=read_prompts(prompts, tokens) if prompts else (),
        prompt_words=prompt_words or 30,
        tokens=tokens,
        slo=slo,
        think_seconds=think_seconds,
        target=target,
    )
    run(Endpoint(RouterAddress(address, tls, ca_file), url, model, os.environ), options, json, plot)


def _think_seconds(text: str | None) -> float:
    try:
        return 0 if text is None else parse_seconds(text)
    except ValueError as error:
        raise UserError(f"--think is {quote(text or '')}, but {error}.") from None


def _cores_and_engines(
    address: str, folder: Path | None, tls: bool, ca_file: Path | None, model: str
) -> tuple[int, int]:
    try:
        with connection.as_operator(address, folder, tls, ca_file) as client:
            engines = [engine for engine in client.status(timeout=30).engines if engine.threads]
    except UserError as error:
        raise UserError(f"--target-users needs --cores, or the router's status: {error}") from None
    measured = [engine for engine in engines if engine.model == model] or engines
    if len({engine.model for engine in measured}) != 1:
        raise UserError("--target-users needs --cores, or a --model that names a serving model.")
    return sum(engine.threads for engine in measured), len(measured)


def _require(allowed: list[str], workloads: list[str], **flags: object) -> None:
    for name, value in flags.items():
        if value is not None and not set(allowed) & set(workloads):
            raise UserError(f"--{name.replace('_', '-')} is only for {' and '.join(allowed)}.")


def _levels(flag: str, text: str | None, least: Number, most: Number) -> list[Number]:
    if text is None:
        return []
    try:
        levels = {type(least)(part) for part in text.replace(",", " ").split()}
    except ValueError:
        levels = set()
    if not levels or not all(least <= level <= most for level in levels):
        raise UserError(
            f"{flag} is {quote(text)}, but should be numbers from {least:g} to {most:g}, "
            "such as 1,2,4."
        )
    return sorted(levels)
