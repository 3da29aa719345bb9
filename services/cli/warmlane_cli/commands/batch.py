"""`warmlane batch`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from warmlane_cli.commands.connection import Address, CaFile, Tls
from warmlane_common.rpc.addresses import DEFAULT_ADDRESS
from warmlane_common.rpc.router_address import RouterAddress

_SOME_LINES_FAILED = 3  # 1 is a job that stopped, and 2 a wrong command line.


def batch(
    input_path: Annotated[Path, Argument(metavar="IN.jsonl", help="A request on each line.")],
    output_path: Annotated[Path, Argument(metavar="OUT.jsonl", help="Gets a record for each.")],
    address: Address = DEFAULT_ADDRESS,
    tls: Tls = False,
    ca_file: CaFile = None,
    concurrency: Annotated[
        int, Option(metavar="N", min=1, max=4096, help="The most requests to keep open.")
    ] = 64,
) -> None:
    """Answer a file of requests at batch priority. Run it again to resume.

    Lines in OpenAI's batch format get records in OpenAI's format.
    The key is WARMLANE_API_KEY. Exits with 3 if any line got an error record.
    """
    from warmlane_batch.job import run

    router = RouterAddress(address, tls, ca_file)
    if run(input_path, output_path, router, os.environ.get("WARMLANE_API_KEY"), concurrency):
        raise Exit(_SOME_LINES_FAILED)
