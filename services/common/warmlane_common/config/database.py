"""Where the usage ledger's database is. No message here quotes a URL, which holds a password."""

import os
from pathlib import Path

from warmlane_common.errors import UserError, quote
from warmlane_common.files import read_text

OFF = "off"


def check_database(entry: str) -> str:
    if entry != OFF and not entry.startswith(("env:", "file:", "postgresql://", "postgres://")):
        raise ValueError(f'should be a postgresql:// URL, "env:NAME", "file:PATH" or "{OFF}"')
    return entry


def database_url(entry: str) -> str:
    """Only routers resolve it, so the other services that share a config need no password."""
    kind, _, name = entry.partition(":")
    if kind == "file":
        return read_text(Path(name)).strip()
    if kind != "env":
        return entry
    if not (url := os.environ.get(name.strip(), "").strip()):
        raise UserError(f"usage.database: the variable {quote(name.strip())} holds no URL.")
    return url
