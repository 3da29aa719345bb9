"""Traces and metrics, as the standard OTEL_* variables ask for them."""

import contextlib
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterator

import structlog

from warmlane_common import lifecycle
from warmlane_common.errors import UserError
from warmlane_common.telemetry.settings import read as read_settings

log = structlog.get_logger()

_COMPRESSION = "OTEL_EXPORTER_OTLP_COMPRESSION"
_FLUSH_SECONDS = 1.8
_SUPERVISED_FLUSH_SECONDS = _FLUSH_SECONDS / 3  # `up` stops three kinds of service in turn.
_QUIET_SECONDS = 600.0
_URL_SECRETS = re.compile(r"(?<=\?)\S+|(?<=//)[^/\s]+(?=@)")  # A query, or a user and password.


@contextlib.contextmanager
def telemetry(service: str) -> Iterator[None]:
    """Exports for as long as the scope lasts. `up` only checks the variables for its children."""
    _quieten_library()
    supervised = lifecycle.SUPERVISED in os.environ
    shutdowns = _start(service, supervised)
    try:
        yield
    finally:
        _flush(shutdowns, _SUPERVISED_FLUSH_SECONDS if supervised else _FLUSH_SECONDS)


def _start(service: str, supervised: bool) -> list[Callable[[], None]]:
    settings = read_settings(os.environ)
    if service != "router":  # Engines report over their links, so there is one place to scrape.
        settings = settings._replace(metrics=None, prometheus=None)
    if service == "up" or not any(settings):
        return []
    try:
        from warmlane_common.telemetry import exporters  # The SDK takes a while to import.

        if os.environ.get(_COMPRESSION, "").strip() == "none":  # Standard, but the SDK refuses it.
            del os.environ[_COMPRESSION]
        return exporters.start(settings, service, supervised)
    except (UserError, ImportError):
        raise
    except Exception as error:  # The SDK has no one type for these, and raises some on import.
        raise UserError(f"an OTEL_* variable has a bad value: {error}") from None


def _flush(shutdowns: list[Callable[[], None]], seconds: float) -> None:
    """The SDK's own timeouts do not interrupt an export, so we leave a stuck one behind."""
    deadline = time.monotonic() + seconds
    threads = [threading.Thread(target=shutdown, daemon=True) for shutdown in shutdowns]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(deadline - time.monotonic())


class _Seldom(logging.Handler):
    """A dead collector makes the SDK complain of every batch and every retry."""

    def __init__(self) -> None:
        super().__init__()
        self._quiet_until: dict[str, float] = {}

    def emit(self, record: logging.LogRecord) -> None:
        if (now := time.monotonic()) >= self._quiet_until.get(record.name, 0):
            self._quiet_until[record.name] = now + _QUIET_SECONDS
            log.warning("telemetry failing", problem=_URL_SECRETS.sub("...", record.getMessage()))


def _quieten_library() -> None:
    library = logging.getLogger("opentelemetry")
    library.handlers, library.propagate = [_Seldom()], False
    # It quotes a caller's malformed tracestate, which the W3C says to ignore.
    logging.getLogger("opentelemetry.trace").setLevel(logging.ERROR)
