"""Logs go to stderr: readable on a terminal, JSON lines anywhere else."""

import logging
import sys
import traceback
from typing import TextIO, cast

import structlog
from opentelemetry import trace
from structlog.typing import EventDict, ExcInfo, Processor

from warmlane_common.telemetry.log_writer import LogWriter

log = structlog.get_logger()


class _Handler(logging.StreamHandler):  # type: ignore[type-arg]
    def close(self) -> None:
        """`logging.shutdown` calls this, at exit or in `lifecycle.exit_now`."""
        self.stream.finish()
        super().close()


def _add_trace_id(_logger: object, _method: str, event: EventDict) -> EventDict:
    if (context := trace.get_current_span().get_span_context()).is_valid:
        event["trace_id"] = trace.format_trace_id(context.trace_id)
    return event


def _format_exception(exc_info: ExcInfo) -> str:
    """Shows only types and frames, since a message or a local variable may hold a prompt."""
    chain: list[BaseException] = []
    pending: list[BaseException | None] = [exc_info[1]]
    while pending:
        if (error := pending.pop()) is not None and error not in chain:
            chain.append(error)
            pending += [error.__cause__ or error.__context__, *getattr(error, "exceptions", ())]
    return "\n\n".join(
        "Traceback (most recent call last):\n"
        + "".join(traceback.format_tb(error.__traceback__))
        + type(error).__qualname__
        + (f": {error.strerror}" if isinstance(error, OSError) and error.strerror else "")
        for error in reversed(chain)
    )


def configure_logs(service: str) -> None:
    shared: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        _add_trace_id,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(
            fmt="%H:%M:%S" if sys.stderr.isatty() else "iso", utc=not sys.stderr.isatty()
        ),
        lambda _logger, _method, event: {"event": event["event"], "service": service, **event},
    ]
    render: list[Processor] = [
        structlog.processors.ExceptionRenderer(_format_exception),
        structlog.dev.ConsoleRenderer(
            pad_event_to=18, sort_keys=False, exception_formatter=structlog.dev.plain_traceback
        )
        if sys.stderr.isatty()
        else structlog.processors.JSONRenderer(),
    ]
    writer = LogWriter(lambda lines: log.warning("logs dropped", lines=lines))
    structlog.configure(
        processors=shared + render,
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=structlog.WriteLoggerFactory(cast(TextIO, writer)),
    )
    libraries = _Handler(writer)
    libraries.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=shared,
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, *render],
        )
    )
    logging.basicConfig(handlers=[libraries], level=logging.WARNING, force=True)
