"""A thin client for a warmlane router, blocking or asyncio.

from warmlane.client import Client

with Client("127.0.0.1:50051") as client:
    for chunk in client.stream(messages=[{"role": "user", "content": "Why is the sky blue?"}]):
        print(chunk.text, end="", flush=True)
"""

import os
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Sequence
from typing import TYPE_CHECKING, Self, TypeVar, Unpack, cast

import grpc

from warmlane._errors import WarmlaneError, translated_errors
from warmlane._requests import (
    EmbedOptions,
    GenerateOptions,
    Input,
    embed_request,
    generate_request,
    tokenize_request,
)
from warmlane._tls import tls_credentials
from warmlane.v1 import admin_pb2, admin_pb2_grpc, inference_pb2_grpc
from warmlane.v1 import inference_pb2 as api

if TYPE_CHECKING:
    from warmlane.v1.inference_pb2_grpc import InferenceServiceAsyncStub

__all__ = [
    "AsyncClient",
    "Client",
    "EmbedOptions",
    "GenerateOptions",
    "Input",
    "WarmlaneError",
    "tls_credentials",
]

_Response = TypeVar("_Response")

_DEFAULT_ADDRESS = "127.0.0.1:50051"
_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_reconnect_backoff_ms", 2000),
]


class Client:
    """Safe to share between threads. `timeout` is in seconds, and covers a whole RPC.

    `tls` encrypts, and trusts the system's authorities. `ca_file` encrypts, and trusts those in
    a PEM file instead. A router's Unix socket is never encrypted, so there both are ignored.
    """

    def __init__(
        self,
        address: str = _DEFAULT_ADDRESS,
        api_key: str | None = None,
        *,
        tls: bool = False,
        ca_file: str | os.PathLike[str] | None = None,
    ) -> None:
        self._metadata = _key_metadata(api_key)
        if (tls or ca_file) and not address.startswith("unix:"):
            self._channel = grpc.secure_channel(address, tls_credentials(ca_file), _CHANNEL_OPTIONS)
        else:
            self._channel = grpc.insecure_channel(address, _CHANNEL_OPTIONS)
        self._stub = inference_pb2_grpc.InferenceServiceStub(self._channel)

    def generate(
        self, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> api.GenerateResponse:
        return self._send(self._stub.Generate, generate_request(options), timeout)

    def stream(
        self, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> Generator[api.GenerateStreamResponse, None, None]:
        """Yields the answer in parts. Closing the generator stops the server's work."""
        rpc = self._stub.GenerateStream(
            generate_request(options), timeout=timeout, metadata=self._metadata
        )
        try:
            with translated_errors():
                yield from rpc
        finally:
            rpc.cancel()

    def tokenize(self, *, timeout: float | None = None, **text: Unpack[Input]) -> list[int]:
        return list(self._send(self._stub.Tokenize, tokenize_request(text), timeout).token_ids)

    def embed(
        self,
        inputs: str | Sequence[str],
        *,
        timeout: float | None = None,
        **options: Unpack[EmbedOptions],
    ) -> api.EmbedResponse:
        return self._send(self._stub.Embed, embed_request(inputs, options), timeout)

    def list_models(self, *, timeout: float | None = None) -> list[api.Model]:
        return list(self._send(self._stub.ListModels, api.ListModelsRequest(), timeout).models)

    def status(self, *, timeout: float | None = None) -> admin_pb2.GetStatusResponse:
        """What the router is doing. `api_key` must be an admin key."""
        stub = admin_pb2_grpc.AdminServiceStub(self._channel)
        return self._send(stub.GetStatus, admin_pb2.GetStatusRequest(), timeout)

    def forget_tenant(
        self, tenant: str, *, timeout: float | None = None
    ) -> admin_pb2.ForgetTenantResponse:
        """Deletes a tenant's cached and stored prompts. `api_key` must be an admin key."""
        stub = admin_pb2_grpc.AdminServiceStub(self._channel)
        return self._send(stub.ForgetTenant, admin_pb2.ForgetTenantRequest(tenant=tenant), timeout)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send(
        self, rpc: Callable[..., _Response], request: object, timeout: float | None
    ) -> _Response:
        with translated_errors():
            return rpc(request, timeout=timeout, metadata=self._metadata)


class AsyncClient:
    """`Client` for asyncio. Create it inside the event loop that will use it."""

    def __init__(
        self,
        address: str = _DEFAULT_ADDRESS,
        api_key: str | None = None,
        *,
        tls: bool = False,
        ca_file: str | os.PathLike[str] | None = None,
    ) -> None:
        self._metadata = _key_metadata(api_key)
        if (tls or ca_file) and not address.startswith("unix:"):
            self._channel = grpc.aio.secure_channel(
                address, tls_credentials(ca_file), _CHANNEL_OPTIONS
            )
        else:
            self._channel = grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS)
        stub = inference_pb2_grpc.InferenceServiceStub(self._channel)
        self._stub = cast("InferenceServiceAsyncStub", stub)

    async def generate(
        self, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> api.GenerateResponse:
        return await self._send(self._stub.Generate, generate_request(options), timeout)

    async def stream(
        self, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> AsyncGenerator[api.GenerateStreamResponse, None]:
        """Yields the answer in parts. Closing the generator stops the server's work."""
        rpc = self._stub.GenerateStream(
            generate_request(options), timeout=timeout, metadata=self._metadata
        )
        try:
            with translated_errors():
                async for chunk in rpc:
                    yield chunk
        finally:
            rpc.cancel()

    async def tokenize(self, *, timeout: float | None = None, **text: Unpack[Input]) -> list[int]:
        response = await self._send(self._stub.Tokenize, tokenize_request(text), timeout)
        return list(response.token_ids)

    async def embed(
        self,
        inputs: str | Sequence[str],
        *,
        timeout: float | None = None,
        **options: Unpack[EmbedOptions],
    ) -> api.EmbedResponse:
        return await self._send(self._stub.Embed, embed_request(inputs, options), timeout)

    async def list_models(self, *, timeout: float | None = None) -> list[api.Model]:
        response = await self._send(self._stub.ListModels, api.ListModelsRequest(), timeout)
        return list(response.models)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _send(
        self, rpc: Callable[..., Awaitable[_Response]], request: object, timeout: float | None
    ) -> _Response:
        with translated_errors():
            return await rpc(request, timeout=timeout, metadata=self._metadata)


def _key_metadata(api_key: str | None) -> tuple[tuple[str, str], ...]:
    key = (api_key or "").strip()  # A key that was read from a file ends with a newline.
    if not (key.isascii() and key.isprintable()):  # gRPC's own error would quote it.
        raise ValueError("an API key is one line of ASCII characters.")
    return (("authorization", f"Bearer {key}"),) if key else ()
