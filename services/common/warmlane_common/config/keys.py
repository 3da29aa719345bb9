"""API keys. Only their digests are kept, and no message here quotes a key."""

import hashlib
import os
import re
import secrets
from pathlib import Path

from warmlane_common.errors import UserError, quote
from warmlane_common.files import read_text

ADMIN_VARIABLE = "WARMLANE_ADMIN_KEY"


def new_key() -> str:
    return f"wl-{secrets.token_urlsafe(32)}"


def digest(key: str) -> str:
    """Compare only digests: the time that this takes tells nothing about a key."""
    return f"sha256:{hashlib.sha256(key.encode(errors='replace')).hexdigest()}"


def resolve(entry: str, folder: Path) -> list[str]:
    """The digests that one entry of `api_keys` stands for. Raises ValueError."""
    kind, _, name = entry.strip().partition(":")
    if kind.lower() == "env":
        place, text = f"the variable {quote(name.strip())}", os.environ.get(name.strip(), "")
    elif kind.lower() == "file":
        path = folder / os.path.expanduser(name.strip())
        try:
            place, text = f"the file {quote(str(path), limit=200)}", read_text(path)
        except UserError as error:
            raise ValueError(str(error).removesuffix(".")) from None
    else:
        return [_literal(entry.strip(), "a key")]
    lines = enumerate((line.strip() for line in text.split("\n")), start=1)
    digests = [
        _literal(line, f"line {number} of {place}")
        for number, line in lines
        if line and not line.startswith("#")
    ]
    if not digests:
        raise ValueError(f"{place} holds no key")
    return digests


def _literal(text: str, place: str) -> str:
    if text.lower().startswith("sha256:"):
        if not re.fullmatch(r"sha256:[0-9a-f]{64}", text.lower()):
            raise ValueError(f'{place} starts with "sha256:", so 64 hex digits must follow')
        return text.lower()
    # Anything else cannot travel in an `authorization` header.
    if not re.fullmatch(r"[!-~]{1,512}", text):
        raise ValueError(f"{place} must be 1 to 512 ASCII characters, with no spaces")
    return digest(text)
