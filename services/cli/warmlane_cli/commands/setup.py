"""`warmlane pull`, `init` and `key`, which prepare a model, a config and an API key."""

import json
import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from warmlane_common.config import keys
from warmlane_common.errors import UserError

Source = Annotated[
    str, Argument(help="A .gguf path, a folder, or ORG/REPO[@REVISION][:QUANT] on Hugging Face.")
]
DEFAULT_CONFIG = Path("warmlane.toml")

_STARTER_CONFIG = """\
# Check this file with `warmlane check`, and serve it with `warmlane up --config FILE`.
listen = "127.0.0.1:50051"
# memory_budget = "16GiB"           # for all engines; 3/4 of usable memory unless set

[models.default]
source = {source}
# Unless set, these three come from the model and the memory budget:
# max_input_length = 4096           # one prompt
# max_total_tokens = 8192           # one prompt plus its answer
# max_batch_total_tokens = 32768    # KV cells in one engine

# With no tenants, anyone on this machine may call. `warmlane key` makes a key and its digest.
# [tenants.support]
# api_keys = ["sha256:..."]
# threads = 1.5                     # guaranteed; it may borrow what is idle
"""


def pull(source: Source) -> None:
    """Fetch or convert a model, and print the path of its GGUF file."""
    from warmlane_common.lifecycle import exit_with_supervisor
    from warmlane_engine.models.pull import pull

    exit_with_supervisor()
    print(pull(source))


def init(
    source: Source,
    output: Annotated[Path, Option(metavar="FILE", help="Where to write it.")] = DEFAULT_CONFIG,
) -> None:
    """Write a short, commented config for a model."""
    from warmlane_engine.models.pull import cached

    cached(source)  # Refuses a source that can never work.
    if os.path.exists(source) or os.path.exists(source.rpartition(":")[0]):
        source = os.path.abspath(source)
    try:
        with output.open("x", encoding="utf-8") as file:
            file.write(_STARTER_CONFIG.format(source=json.dumps(source, ensure_ascii=False)))
    except OSError as error:
        raise UserError(
            f"cannot write {output}: {error.strerror}. Choose with --output."
        ) from error
    print(f"Wrote {output}. Serve it with: warmlane up --config {output}")


def key() -> None:
    """Print a fresh API key for a caller, then its digest for api_keys."""
    fresh = keys.new_key()
    print(fresh, keys.digest(fresh), sep="\n")
