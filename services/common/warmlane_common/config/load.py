"""Turns a TOML file or flags into settings, or into one line that says what is wrong."""

import difflib
import re
import tomllib
import typing
import unicodedata
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from warmlane_common.config.database import OFF
from warmlane_common.config.schema import Config, ModelSettings
from warmlane_common.errors import UserError, quote
from warmlane_common.files import read_text
from warmlane_common.rpc.addresses import is_local

Settings = TypeVar("Settings", bound=BaseModel)

_GATEWAY_SETTINGS = {"tls", "allow_anonymous", "cors_origins", "drain_timeout"}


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
        """Reads only a gateway's settings, so it can share a router's file without its keys."""
        table = _read_table(self.path) if self.path else {}
        for name in Config.model_fields.keys() - _GATEWAY_SETTINGS:
            table.pop(name, None)
        if self.allow_anonymous:
            table["allow_anonymous"] = True
        try:
            return validate(Config, table, folder=self.path.parent if self.path else Path())
        except UserError as error:
            raise UserError(f"{self.path}: {error}") from error


def _read_table(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML: {error}.{_look_alike(text, error)}") from error
    except RecursionError as error:
        raise UserError(f"{path} is nested too deeply to be a config.") from error


def _look_alike(text: str, error: ValueError) -> str:
    """Names the character at fault if it is not ASCII, such as a pasted curly quote."""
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
        return f"{key} is not a setting. {_hint(path[-1].lower(), known)}"
    if problem["type"] == "string_too_short":
        return f"{key} is empty."
    if problem["type"] == "missing":
        return f"{key} is required."
    if problem["type"] in ("model_type", "dict_type"):
        return f"{key} should be a table."
    if problem["type"] == "string_pattern_mismatch":
        if path[0] == "tenants":
            return f"{key}: a name is 1 to 64 letters, digits and . _ / -"
        return f"{key}: a name is 1 to 128 letters, digits and . _ / : -"
    if {"api_keys", "admin_keys"} & set(path) or path == ["usage", "database"]:  # A secret.
        if problem["type"] in ("list_type", "string_type") and path[0] == "admin_keys":
            return f"{key.rstrip('.0123456789')} should be a list of strings."
        return f"{key}{' ' if message.startswith('should') else ': '}{message}."
    if isinstance(value := problem["input"], dict | list):
        return f"{key}: {message}." if key else f"{message}."
    return f"{key} is {quote(value) if isinstance(value, str) else value}, but {message}."


def _section_at(kind: Any, path: list[str]) -> type[BaseModel]:
    for name in path:
        if typing.get_origin(kind) is dict:
            kind = typing.get_args(kind)[1]
        elif typing.get_origin(kind := kind.model_fields[name].annotation) is not dict:
            kind = (typing.get_args(kind) or [kind])[0]  # It may be optional.
    section: type[BaseModel] = kind
    return section


def check_whole(config: Config) -> None:
    if not config.models:
        raise UserError(
            "no model is named. Pass --model, or --config with a file that has a "
            "[models.NAME] table."
        )
    if not (config.tenants or config.allow_anonymous or is_local(config.listen)):
        raise UserError(
            f"anyone who can reach {config.listen} could use it, since there are no tenants. "
            "Add a [tenants.NAME] table, or set allow_anonymous."
        )
    if not config.workers:
        raise UserError("router_memory is below request_memory_limit, which leaves no worker.")
    for name, model in config.models.items():
        if model.dedicated_to is not None:
            _require(f"models.{name}.dedicated_to", model.dedicated_to, "a tenant", config.tenants)
        if model.base:
            _check_base(config, name)
    for name, alias in config.aliases.items():
        if name in config.models:
            raise UserError(f"aliases.{name} has the name of a model. Rename one of them.")
        for target in alias.targets:
            _require(f"aliases.{name}.targets", target, "a model", config.models)
        if len({config.models[target].dedicated_to for target in alias.targets}) > 1:
            raise UserError(
                f'aliases.{name} mixes a model that is dedicated to "{min(config.owners(name))}" '
                "with one that is not, which would lock other tenants out of it."
            )
    for name in config.tenants:
        _check_tenant(config, name)
    _check_keys(config)


def _check_base(config: Config, name: str) -> None:
    model, key = config.models[name], f"models.{name}.base"
    bases = [other for other, settings in config.models.items() if settings.source]
    _require(key, model.base, "a model with a source", bases)
    if (owner := config.models[model.base].dedicated_to) not in (None, model.dedicated_to):
        raise UserError(f'{key} is dedicated to "{owner}", so the adapter must be too.')


def _check_tenant(config: Config, name: str) -> None:
    tenant = config.tenants[name]
    for model in tenant.models or []:
        _require(f"tenants.{name}.models", model, "a model", [*config.models, *config.aliases])
        if others := config.owners(model) - {name}:
            raise UserError(f'tenants.{name}.models: "{model}" is dedicated to "{min(others)}".')
    if tenant.budgets and config.usage.database == OFF:
        budget = min(tenant.budgets)
        raise UserError(f'tenants.{name}.{budget} needs the ledger, but usage.database is "off".')
    if not (usable := config.usable_names(name)):
        raise UserError(f"tenants.{name} has no model to use: all are dedicated to others.")
    if tenant.default_model is not None:
        _require(f"tenants.{name}.default_model", tenant.default_model, "one of its models", usable)


def _check_keys(config: Config) -> None:
    holders = dict.fromkeys(config.admin_keys, "admin_keys")
    for name, tenant in config.tenants.items():
        place = f"tenants.{name}.api_keys"
        for digest in tenant.api_keys:
            if (holder := holders.setdefault(digest, place)) != place:
                raise UserError(f"{holder} and {place} share a key. Make one with `warmlane key`.")


def _require(key: str, name: str, kind: str, known: Collection[str]) -> None:
    if name not in known:
        raise UserError(f"{key}: {quote(name)} is not {kind}. {_hint(name, known)}")


def _hint(name: str, known: Collection[str]) -> str:
    if nearest := difflib.get_close_matches(name, known, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"There are: {', '.join(known)}." if known else "There are none."
