"""Turns a TOML file or flags into settings, or into one line that says what is wrong."""

import difflib
import re
import tomllib
import typing
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from warmlane_common.config import Config, ModelSettings
from warmlane_common.config_checks import check_whole
from warmlane_common.errors import UserError, quote
from warmlane_common.text_files import read_text

Settings = TypeVar("Settings", bound=BaseModel)


@dataclass(frozen=True)
class ConfigSource:
    """A config file and the flags that add to it. Relative paths in a file start at its folder."""

    path: Path | None = None
    model: str | None = None
    listen: str | None = None
    allow_anonymous: bool = False

    def load(self) -> Config:
        table = _read_table(self.path) if self.path else {}
        if self.listen is not None:
            table["listen"] = validate(Config, {"listen": self.listen}).listen
        if self.allow_anonymous:
            table["allow_anonymous"] = True
        if self.model is not None and isinstance(models := table.setdefault("models", {}), dict):
            source = validate(ModelSettings, {"source": self.model}).source
            entry = models.get("default")
            models["default"] = (entry if isinstance(entry, dict) else {}) | {"source": source}
        try:
            config = validate(Config, table, folder=self.path.parent if self.path else Path())
            check_whole(config)
        except UserError as error:
            raise UserError(f"{self.path}: {error}" if self.path else str(error)) from error
        return config

    def load_for_gateway(self) -> Config:
        """Leaves out the rest, so that a gateway can share a router's file without its keys."""
        table = _read_table(self.path) if self.path else {}
        for name in Config.model_fields.keys() - {"tls", "allow_anonymous", "drain_timeout"}:
            table.pop(name, None)
        if self.allow_anonymous:
            table["allow_anonymous"] = True
        try:
            return validate(Config, table, folder=self.path.parent if self.path else Path())
        except UserError as error:
            raise UserError(f"{self.path}: {error}") from error

    def flags(self) -> list[str]:
        given = {"config": self.path, "model": self.model, "listen": self.listen}
        flags = [f"--{name}={value}" for name, value in given.items() if value is not None]
        return flags + ["--allow-anonymous"] * self.allow_anonymous


def _read_table(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML: {error}.{_look_alike(text, error)}") from error
    except RecursionError as error:
        raise UserError(f"{path} is nested too deeply to be a config.") from error


def _look_alike(text: str, error: ValueError) -> str:
    """Names the character at fault if it is one that editors and web pages slip in."""
    if not (place := re.search(r"line (\d+), column (\d+)", str(error))):
        return ""
    character = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
    if character.isascii():
        return ""
    return f" There is a {unicodedata.name(character, 'special character')} there."


def validate(
    schema: type[Settings], values: Mapping[str, object], folder: Path = Path()
) -> Settings:
    try:
        return schema.model_validate(values, context=folder)
    except ValidationError as error:
        # A misspelt key also shows up as a missing one, and is the better explanation.
        problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise UserError(_explain(schema, problems[0])) from None


def _explain(schema: type[BaseModel], problem: ErrorDetails) -> str:
    path = [str(part) for part in problem["loc"] if part != "[key]"]
    key = quote(".".join(path), limit=200)[1:-1]
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if problem["type"] == "extra_forbidden":
        known = list(_section_at(schema, path[:-1]).model_fields)
        if len(path) == 3 and isinstance(problem["input"], dict) and path[2][:1].isdigit():
            name = quote(".".join(path[1:]))
            return f"{key}: a name with a dot needs quotes, as in [{path[0]}.{name}]."
        nearest = difflib.get_close_matches(path[-1].lower(), known, n=1)
        hint = f"Did you mean {nearest[0]}?" if nearest else f"There are: {', '.join(known)}."
        return f"{key} is not a setting. {hint}"
    if problem["type"] == "string_too_short":
        return f"{key} is empty."
    if problem["type"] == "missing":
        return f"{key} is required."
    if problem["type"] in ("model_type", "dict_type"):
        return f"{key} should be a table."
    if problem["type"] == "string_pattern_mismatch":
        return f"{key}: a name is 1 to 64 letters, digits and . _ / -"
    if {"api_keys", "admin_keys"} & set(path):  # The value is a secret.
        if problem["type"] in ("list_type", "string_type"):
            return f"{key.rstrip('.0123456789')} should be a list of strings."
        return f"{key}: {message}."
    if isinstance(value := problem["input"], dict | list):
        return f"{key}: {message}." if key else f"{message}."
    return f"{key} is {quote(value) if isinstance(value, str) else value}, but {message}."


def _section_at(schema: type[BaseModel], path: list[str]) -> type[BaseModel]:
    """Every table in a config is the root, `[kind]` or `[kind.name]`."""
    if not path:
        return schema
    kind: Any = schema.model_fields[path[0]].annotation
    section: type[BaseModel] = (typing.get_args(kind) or [kind])[1 if path[1:] else 0]
    return section
