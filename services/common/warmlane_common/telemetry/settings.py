"""What the OTEL_* variables ask for. The SDK reads the finer ones itself."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from warmlane_common.errors import UserError, quote

GRPC, HTTP = "grpc", "http/protobuf"

_OTLP = "OTEL_EXPORTER_OTLP"
_HTTP_PORT = 4318
_HEADER = re.compile(r'[\w!#$%&\'*+.^`|~-]+ *=[^";\\]*', re.ASCII)
_SAMPLERS = [
    f"{prefix}{name}"
    for prefix in ("", "parentbased_")
    for name in ("always_on", "always_off", "traceidratio")
]


class Settings(NamedTuple):
    traces: str | None = None  # The OTLP protocol, like the next.
    metrics: str | None = None
    prometheus: tuple[str, int] | None = None


def read(environ: Mapping[str, str]) -> Settings:
    env = {name: value.strip() for name, value in environ.items() if value.strip()}
    if _choice(env, "OTEL_SDK_DISABLED", ["true", "false"]) == "true":
        return Settings()
    traces = _exporters(env, "TRACES", ["otlp", "none"])
    metrics = _exporters(env, "METRICS", ["otlp", "prometheus", "none"])
    if "otlp" in traces:
        _check_sampler(env)
    return Settings(
        traces=_protocol(env, "TRACES") if "otlp" in traces else None,
        metrics=_protocol(env, "METRICS") if "otlp" in metrics else None,
        prometheus=_prometheus(env) if "prometheus" in metrics else None,
    )


def _exporters(env: Mapping[str, str], signal: str, known: Sequence[str]) -> list[str | None]:
    name = f"OTEL_{signal}_EXPORTER"
    if name not in env:
        return ["otlp"] if _most_specific(env, signal, "ENDPOINT") in env else []
    return [_choice({name: part.strip()}, name, known) for part in env[name].split(",")]


def _protocol(env: Mapping[str, str], signal: str) -> str:
    # These messages quote no value, since a header or a URL may hold a password.
    name = _most_specific(env, signal, "HEADERS")
    if not all(map(_is_header, filter(None, map(str.strip, env.get(name, "").split(","))))):
        raise UserError(
            f"{name} must be NAME=VALUE pairs, with commas between them. A value is one line of "
            "ASCII, with any quote, semicolon or backslash percent-encoded."
        )
    name = _most_specific(env, signal, "ENDPOINT")
    with contextlib.suppress(ValueError):
        url = urlsplit(env.get(name, "http://localhost"))
        looks_like_http = url.port == _HTTP_PORT or url.path.strip("/")
        chosen = _choice(env, _most_specific(env, signal, "PROTOCOL"), [GRPC, HTTP])
        if url.scheme in ("http", "https") and url.hostname:
            return chosen or (HTTP if looks_like_http else GRPC)
    raise UserError(f"{name} must be an http or https URL, such as http://localhost:4317.")


def _is_header(text: str) -> bool:
    """The SDK logs any other in full, secret and all."""
    return bool(_HEADER.fullmatch(text)) and all(" " <= c <= "~" for c in unquote(text))


def _prometheus(env: Mapping[str, str]) -> tuple[str, int]:
    name = "OTEL_EXPORTER_PROMETHEUS_PORT"
    port = env.get(name, "9464")
    if not (port.isdecimal() and 0 < int(port) < 2**16):
        raise UserError(f"{name} is {quote(port)}, but must be a port from 1 to 65535.")
    return env.get("OTEL_EXPORTER_PROMETHEUS_HOST", "localhost"), int(port)


def _check_sampler(env: Mapping[str, str]) -> None:
    """The SDK would answer a slip here by tracing everything."""
    if (_choice(env, "OTEL_TRACES_SAMPLER", _SAMPLERS) or "").endswith("ratio"):
        ratio = env.get(name := "OTEL_TRACES_SAMPLER_ARG", "")
        with contextlib.suppress(ValueError):
            if 0 <= float(ratio) <= 1:
                return
        raise UserError(f"{name} is {quote(ratio)}, but must be a ratio from 0 to 1.")


def _most_specific(env: Mapping[str, str], signal: str, setting: str) -> str:
    own = f"{_OTLP}_{signal}_{setting}"
    return own if own in env else f"{_OTLP}_{setting}"


def _choice(env: Mapping[str, str], name: str, known: Sequence[str]) -> str | None:
    if name not in env:
        return None
    if env[name].lower() not in known:
        raise UserError(f"{name} is {quote(env[name])}, but must be one of: {', '.join(known)}.")
    return env[name].lower()
