"""A failed RPC, as the client reports it."""

import contextlib
from collections.abc import Iterator
from typing import Any, Self, cast

import grpc
from google.rpc import error_details_pb2, status_pb2


class WarmlaneError(Exception):
    """A failed RPC. `reason` is stable, and empty if the RPC never reached a router.

    `retry_after_seconds` is set when a budget was full, and says when to try again. `limit` is
    then the number of requests that it can ever admit at once, or 0 if it does not count requests.
    """

    def __init__(
        self,
        message: str,
        code: grpc.StatusCode,
        reason: str = "",
        request_id: str = "",
        retry_after_seconds: float | None = None,
        limit: int = 0,
    ) -> None:
        super().__init__(message, code, reason, request_id, retry_after_seconds, limit)
        self.message = message
        self.code = code
        self.reason = reason
        self.request_id = request_id
        self.retry_after_seconds = retry_after_seconds
        self.limit = limit

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"

    @classmethod
    def from_rpc_error(cls, error: grpc.RpcError) -> Self:
        """Reads the details of an RPC that failed. It is for code that uses the stubs directly."""
        info, retry = error_details_pb2.ErrorInfo(), error_details_pb2.RetryInfo()
        for key, value in cast(Any, error.trailing_metadata() or ()):
            if key == "grpc-status-details-bin":
                for detail in status_pb2.Status.FromString(value).details:
                    detail.Unpack(info)
                    detail.Unpack(retry)
        request_id = info.metadata.get("request_id", "")
        delay = retry.retry_delay.ToNanoseconds() / 1e9 if retry.HasField("retry_delay") else None
        limit = int(info.metadata.get("limit", 0))
        return cls(error.details() or "", error.code(), info.reason, request_id, delay, limit)


@contextlib.contextmanager
def translated_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise WarmlaneError.from_rpc_error(error) from None
