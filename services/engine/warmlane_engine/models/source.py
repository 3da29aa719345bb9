"""What the SOURCE of `warmlane pull` means."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from warmlane_common.errors import UserError, quote

_QUANT = r"(?::(?P<quant>[A-Za-z0-9][\w.-]{0,127}))?"
_NAME = r"\w[\w.-]{0,95}"
_FOLDER = re.compile(rf"(?P<path>.+?){_QUANT}", re.ASCII | re.DOTALL)
_REPOSITORY = re.compile(
    rf"(?P<name>{_NAME}/{_NAME})(?:@(?P<revision>\w[\w./+-]{{0,79}}))?{_QUANT}", re.ASCII
)


@dataclass(frozen=True)
class File:
    path: Path


@dataclass(frozen=True)
class Folder:
    path: Path
    quant: str | None


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str
    quant: str | None


def parse(source: str) -> File | Folder | Repository:
    """A file or folder that exists takes precedence over a repository of the same name."""
    if not source.strip() or not source.isprintable():
        raise _unknown(source)
    # Links are not followed: a shard finds its siblings by name, and a link's target has another.
    path = _absolute(source)
    if os.path.isdir(path):  # Path.is_dir raises for a name that is too long.
        return Folder(path, None)
    if os.path.isfile(path) or source.lower().endswith(".gguf"):
        return File(path)
    if (match := _FOLDER.fullmatch(source)) and match["quant"]:
        path = _absolute(match["path"])
        if os.path.isdir(path):
            return Folder(path, match["quant"].upper())
        if os.path.isfile(path):
            raise UserError(f"{path} is used as it is. Leave out :{match['quant']}.")
    if match := _REPOSITORY.fullmatch(source):
        quant = match["quant"] and match["quant"].upper()
        return Repository(match["name"], match["revision"] or "main", quant)
    raise _unknown(source)


def _absolute(text: str) -> Path:
    return Path(os.path.expanduser(text)).absolute()  # Path.expanduser raises for ~nobody.


def _unknown(source: str) -> UserError:
    return UserError(
        f"no model at {quote(source)}. Give a .gguf file, a folder, or a Hugging Face repository "
        "as ORG/REPO[@REVISION][:QUANT]."
    )
