"""`warmlane engine`."""

import os
from typing import Annotated

from typer import Option

from warmlane_cli.commands.serve import HealthListen, InternalTls, run_service, speed_up_imports

Limit = Annotated[int | None, Option(metavar="N", help="As in a config's model table.")]


def engine(
    model: Annotated[str, Option(metavar="SOURCE", help="The model, as for pull.")],
    listen: Annotated[str, Option(metavar="ADDRESS", help="HOST:PORT or unix:PATH.")],
    name: Annotated[str, Option(help="The model's name in the router's config.")] = "default",
    threads: Annotated[
        int | None, Option(metavar="N", help="Compute threads. [default: the usable cores]")
    ] = None,
    memory_budget: Annotated[
        str | None, Option(metavar="SIZE", help="Such as 8GiB. [default: 3/4 of usable memory]")
    ] = None,
    drain_timeout: Annotated[
        str | None,
        Option(metavar="TIME", help="How long SIGTERM waits for answers. [default: 30s]"),
    ] = None,
    warming_timeout: Annotated[
        str | None,
        Option(metavar="TIME", help="How long a warmer may keep it closed. [default: not at all]"),
    ] = None,
    internal_tls: InternalTls = None,
    health_listen: HealthListen = None,
    chat_template: Annotated[
        str | None, Option(metavar="FILE", help="A Jinja template, in place of the model's.")
    ] = None,
    chat_template_kwargs: Annotated[
        str | None, Option(metavar="JSON", help="Default variables for the template.")
    ] = None,
    adapter: Annotated[
        list[str] | None,
        Option(metavar="NAME=PATH", help="A LoRA adapter, to serve as that model. Repeatable."),
    ] = None,
    draft: Annotated[
        str | None, Option(metavar="SOURCE", help="A small model that guesses tokens for it.")
    ] = None,
    kv_type: Annotated[
        str | None, Option(metavar="TYPE", help="f16 or q8_0. [default: f16]")
    ] = None,
    sharded: Annotated[
        bool, Option("--sharded", help="Divide the weights among the NUMA nodes.")
    ] = False,
    max_input_length: Limit = None,
    max_total_tokens: Limit = None,
    max_batch_prefill_tokens: Limit = None,
    max_batch_total_tokens: Limit = None,
    max_waiting_tokens: Limit = None,
) -> None:
    """Run one engine alone, for routers to connect to."""
    flags = {key: value for key, value in locals().items() if value is not None}
    speed_up_imports()
    from warmlane_common import lifecycle
    from warmlane_common.config.load import validate
    from warmlane_common.config.schema import EngineSettings
    from warmlane_engine.main import serve

    flags["adapters"] = {}
    for given in flags.pop("adapter", []):
        own_name, _, path = given.partition("=")
        flags["adapters"][own_name] = path
    first_order = lifecycle.peek_first_order() if lifecycle.SUPERVISED in os.environ else {}
    lifecycle.tell_supervisor(lifecycle.PINNABLE)
    run_service("engine", serve(validate(EngineSettings, flags), first_order))
