"""Logs go to stderr: readable on a terminal, JSON lines anywhere else."""

import contextlib
import logging
import sys

import structlog
from structlog.typing import Processor


class _Stderr(structlog.WriteLogger):
    def msg(self, message: str) -> None:
        with contextlib.suppress(OSError):  # A full disk costs log lines, and no requests.
            super().msg(message)

    info = warning = error = exception = critical = msg


def configure_logs(service: str) -> None:
    shared: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(
            fmt="%H:%M:%S" if sys.stderr.isatty() else "iso", utc=not sys.stderr.isatty()
        ),
        lambda _logger, _method, event: {"event": event["event"], "service": service, **event},
    ]
    # Tracebacks are plain, since the rich ones show local variables, and those hold prompts.
    render: list[Processor] = [
        structlog.processors.format_exc_info,
        structlog.dev.ConsoleRenderer(
            pad_event_to=18, sort_keys=False, exception_formatter=structlog.dev.plain_traceback
        )
        if sys.stderr.isatty()
        else structlog.processors.JSONRenderer(),
    ]
    structlog.configure(
        processors=shared + render,
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=lambda *_: _Stderr(sys.stderr),
    )
    libraries = logging.StreamHandler()
    libraries.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=shared,
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, *render],
        )
    )
    logging.basicConfig(handlers=[libraries], level=logging.WARNING, force=True)
