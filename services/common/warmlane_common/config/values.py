"""The kinds of value that settings have, and the base of every table."""

import json
import os
import re
import zoneinfo
from datetime import date
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo

from warmlane_common.config import database, keys
from warmlane_common.config.units import parse_bytes, parse_seconds
from warmlane_common.errors import RequestError
from warmlane_common.rpc.addresses import check_address


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, defer_build=True
    )


def anchor_file(path: str, info: ValidationInfo) -> str:
    if "\0" in path:
        raise ValueError("should be a path")
    return str((info.context or Path()).absolute() / os.path.expanduser(path))


def _anchor_source(source: str, info: ValidationInfo) -> str:
    folder = info.context or Path()
    source = os.path.expanduser(source)
    path = source if source.endswith(".gguf") else source.rpartition(":")[0] or source
    is_path = path.startswith(".") or path.endswith(".gguf") or os.path.exists(folder / path)
    return str(folder.absolute() / source) if is_path else source


def _to_digests(entries: list[str], info: ValidationInfo) -> list[str]:
    return [digest for entry in entries for digest in keys.resolve(entry, info.context or Path())]


def _check_origin(origin: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9+.-]*://[a-z0-9.:\[\]_-]+", origin):
        raise ValueError('should be as a browser sends it, like "https://app.example.com:8443"')
    return origin


def _as_template_kwargs(given: object) -> str:
    """Takes a table, or its JSON from a flag."""
    from warmlane_common.requests import check_template_kwargs  # Protobuf is slow to import.

    text = given if isinstance(given, str) else json.dumps(given, default=str)
    try:
        check_template_kwargs(text)
    except RequestError as error:
        raise ValueError(str(error).removeprefix("chat_template_kwargs ").rstrip(".")) from None
    return text


def _check_database(entry: str, info: ValidationInfo) -> str:
    kind, _, name = database.check_database(entry).partition(":")
    return f"file:{anchor_file(name.strip(), info)}" if kind == "file" else entry


def _check_time_zone(name: str) -> str:
    if name != "UTC" and name not in zoneinfo.available_timezones():
        raise ValueError('should be a time zone such as "UTC" or "Europe/Berlin"')
    return name


def _as_day(given: object) -> str:
    try:
        return date.fromisoformat(str(given)).isoformat()
    except ValueError:
        raise ValueError("should be a day, such as 2027-06-30") from None


Count = Annotated[int, Field(ge=1, le=2**31 - 1)]
Seconds = Annotated[float, BeforeValidator(parse_seconds), Field(gt=0)]
Bytes = Annotated[int, BeforeValidator(parse_bytes), Field(gt=0)]
Address = Annotated[str, AfterValidator(check_address)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._/-]{0,63}$")]
ModelName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._/:-]{0,127}$")]
Origin = Annotated[str, AfterValidator(_check_origin)]
Threads = Annotated[float, Field(ge=0.01, le=100_000)]
File = Annotated[str, Field(min_length=1), AfterValidator(anchor_file)]
Source = Annotated[str, Field(min_length=1), AfterValidator(_anchor_source)]
EngineThreads = Annotated[int, Field(ge=1, le=512)]
Fraction = Annotated[float, Field(ge=0, le=1)]
TemplateKwargs = Annotated[str, BeforeValidator(_as_template_kwargs)]
KeyDigests = Annotated[list[str], AfterValidator(_to_digests)]
DatabaseEntry = Annotated[str, AfterValidator(_check_database)]
TimeZone = Annotated[str, AfterValidator(_check_time_zone)]
Day = Annotated[str, BeforeValidator(_as_day)]
