"""`warmlane engine`."""

from typing import Annotated

from typer import Option

from warmlane_cli.commands.serve import HealthListen, InternalTls, run_service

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
    max_input_length: Limit = None,
    max_total_tokens: Limit = None,
    max_batch_prefill_tokens: Limit = None,
    max_batch_total_tokens: Limit = None,
    max_waiting_tokens: Limit = None,
) -> None:
    """Run one engine alone, for routers to connect to."""
    flags = {key: value for key, value in locals().items() if value is not None}
    from warmlane_cli.supervisor.engine_process import PINNABLE
    from warmlane_common.config.load import validate
    from warmlane_common.config.schema import EngineSettings
    from warmlane_common.lifecycle import tell_supervisor
    from warmlane_engine.main import serve

    tell_supervisor(PINNABLE)
    run_service("engine", serve(validate(EngineSettings, flags)))
