"""The entry point. Commands import what they need when they run, so `--help` answers at once."""

import logging
import os
import select
import sys

import typer

from warmlane_cli.commands import (
    batch,
    bench,
    check,
    engine,
    forget,
    gateway,
    generate,
    serve,
    setup,
    status,
    up,
    usage,
)
from warmlane_common.errors import UserError

_STDERR = 2

app = typer.Typer(
    help="Serve language models on CPUs, over gRPC.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (
    up.up,
    generate.generate,
    generate.chat,
    batch.batch,
    status.status,
    usage.usage,
    bench.bench,
    forget.forget,
    setup.pull,
    setup.init,
    check.check,
    setup.key,
    serve.router,
    engine.engine,
    serve.warmer,
    gateway.gateway,
):
    app.command()(command)


def main() -> None:
    # gRPC's core logs in a format of its own, and repeats errors that we report ourselves.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # NumPy's idle BLAS threads would spin on the cores that run the model.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # By default a compute thread spins for milliseconds at a barrier, even if the one that it
    # waits for needs its core.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "100000")
    try:
        app(prog_name="warmlane")
    except UserError as error:
        logging.shutdown()  # The last log lines go first.
        if select.select([], [_STDERR], [], 5)[1]:  # A full pipe must not keep us from exiting.
            print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
