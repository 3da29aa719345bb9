"""Reads and parses an RPC's one message. Nothing here runs before its key has been checked."""

import asyncio
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from warmlane_common.errors import Reason, RequestError
from warmlane_common.requests import MAX_REQUEST_BYTES

Context = grpc.aio.ServicerContext[Any, bytes]
Parsed = TypeVar("Parsed", bound=Message)

# Above our own limit, so that most requests that are too large get our clearer error.
MAX_MESSAGE_BYTES = 4 * MAX_REQUEST_BYTES
_MESSAGE_SECONDS = 30.0


async def read(context: Context) -> bytes:
    try:
        async with asyncio.timeout(_MESSAGE_SECONDS):
            data = await context.read()
    except TimeoutError:
        message = f"the request took over {_MESSAGE_SECONDS:g} s to arrive."
        raise RequestError(Reason.SLOW_REQUEST, message) from None
    if not isinstance(data, bytes):  # If gRPC dropped it for its size, gRPC's status goes first.
        raise RequestError(Reason.MALFORMED_REQUEST, "this RPC has no request message.")
    return data


def parse(kind: type[Parsed], data: bytes) -> Parsed:
    try:
        return kind.FromString(data)
    except DecodeError:
        message = f"the request is not a valid {kind.DESCRIPTOR.full_name}, with its text in UTF-8."
        raise RequestError(Reason.MALFORMED_REQUEST, message) from None
