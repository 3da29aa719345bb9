"""A thin client for a warmlane router, blocking or asyncio.

from warmlane.client import Client

with Client("127.0.0.1:50051") as client:
    for chunk in client.stream(messages=[{"role": "user", "content": "Why is the sky blue?"}]):
        print(chunk.text, end="", flush=True)
"""

import os
import ssl
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar, Unpack

import grpc

from warmlane._errors import WarmlaneError, translated_errors
from warmlane._requests import (
    EmbedOptions,
    GenerateOptions,
    Input,
    RerankOptions,
    UsageScope,
    embed_request,
    generate_request,
    rerank_request,
    tokenize_request,
    usage_request,
)
from warmlane.v1 import admin_pb2, admin_pb2_grpc, inference_pb2_grpc
from warmlane.v1 import inference_pb2 as api

__all__ = [
    "AsyncClient",
    "Client",
    "EmbedOptions",
    "GenerateOptions",
    "Input",
    "RerankOptions",
    "UsageScope",
    "WarmlaneError",
    "tls_credentials",
]

_Response = TypeVar("_Response")

_DEFAULT_ADDRESS = "127.0.0.1:50051"
_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_reconnect_backoff_ms", 2000),
]


class _Connection:
    _transport: ClassVar[Any]  # The module that opens the channel.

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
            credentials = tls_credentials(ca_file)
            self._channel = self._transport.secure_channel(address, credentials, _CHANNEL_OPTIONS)
        else:
            self._channel = self._transport.insecure_channel(address, _CHANNEL_OPTIONS)
        self._stub: Any = inference_pb2_grpc.InferenceServiceStub(self._channel)


class Client(_Connection):
    """Safe to share between threads. `timeout` is in seconds, and covers a whole RPC.

    `tls` encrypts, and trusts the system's authorities. `ca_file` encrypts, and trusts those in
    a PEM file instead. A router's Unix socket is never encrypted, so there both are ignored.
    """

    _transport: ClassVar[Any] = grpc
    _stub: inference_pb2_grpc.InferenceServiceStub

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

    def detokenize(
        self, token_ids: Sequence[int], *, model: str = "", timeout: float | None = None
    ) -> str:
        request = api.DetokenizeRequest(model=model, token_ids=token_ids)
        return (self._send(self._stub.Detokenize, request, timeout)).text

    def embed(
        self,
        inputs: str | Sequence[str],
        *,
        timeout: float | None = None,
        **options: Unpack[EmbedOptions],
    ) -> api.EmbedResponse:
        return self._send(self._stub.Embed, embed_request(inputs, options), timeout)

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        timeout: float | None = None,
        **options: Unpack[RerankOptions],
    ) -> api.RerankResponse:
        return self._send(self._stub.Rerank, rerank_request(query, documents, options), timeout)

    def list_models(self, *, timeout: float | None = None) -> list[api.Model]:
        return list(self._send(self._stub.ListModels, api.ListModelsRequest(), timeout).models)

    def feedback(self, request_id: str, score: float, *, timeout: float | None = None) -> None:
        """Scores one of this tenant's requests. Higher is better."""
        request = api.FeedbackRequest(request_id=request_id, score=score)
        self._send(self._stub.Feedback, request, timeout)

    def usage(
        self,
        group_by: Sequence[str] = ("tenant",),
        *,
        timeout: float | None = None,
        **scope: Unpack[UsageScope],
    ) -> admin_pb2.GetUsageResponse:
        """This month's usage, unless days are given. A tenant's key reads only its own."""
        stub = admin_pb2_grpc.AdminServiceStub(self._channel)
        return self._send(stub.GetUsage, usage_request(group_by, scope), timeout)

    def compare_alias(
        self, alias: str, *, timeout: float | None = None, **scope: Unpack[UsageScope]
    ) -> admin_pb2.CompareAliasResponse:
        stub = admin_pb2_grpc.AdminServiceStub(self._channel)
        request = admin_pb2.CompareAliasRequest(alias=alias, **scope)
        return self._send(stub.CompareAlias, request, timeout)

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


class AsyncClient(_Connection):
    """`Client` for asyncio. Create it inside the event loop that will use it."""

    _transport: ClassVar[Any] = grpc.aio
    _stub: "inference_pb2_grpc.InferenceServiceAsyncStub"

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

    async def detokenize(
        self, token_ids: Sequence[int], *, model: str = "", timeout: float | None = None
    ) -> str:
        request = api.DetokenizeRequest(model=model, token_ids=token_ids)
        return (await self._send(self._stub.Detokenize, request, timeout)).text

    async def embed(
        self,
        inputs: str | Sequence[str],
        *,
        timeout: float | None = None,
        **options: Unpack[EmbedOptions],
    ) -> api.EmbedResponse:
        return await self._send(self._stub.Embed, embed_request(inputs, options), timeout)

    async def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        timeout: float | None = None,
        **options: Unpack[RerankOptions],
    ) -> api.RerankResponse:
        return await self._send(
            self._stub.Rerank, rerank_request(query, documents, options), timeout
        )

    async def list_models(self, *, timeout: float | None = None) -> list[api.Model]:
        response = await self._send(self._stub.ListModels, api.ListModelsRequest(), timeout)
        return list(response.models)

    async def feedback(
        self, request_id: str, score: float, *, timeout: float | None = None
    ) -> None:
        request = api.FeedbackRequest(request_id=request_id, score=score)
        await self._send(self._stub.Feedback, request, timeout)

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


def tls_credentials(ca_file: str | os.PathLike[str] | None = None) -> grpc.ChannelCredentials:
    """Credentials for a channel of your own to a router, trusting what `Client` would trust.

    That is the authorities in the PEM file `ca_file`, or else the system's. Raises ValueError.
    """
    # gRPC's default is a list that it ships, which lacks a company's own authority.
    if not (path := ca_file or ssl.get_default_verify_paths().cafile):
        return grpc.ssl_channel_credentials()
    try:
        roots = Path(path).read_text("utf-8-sig", errors="replace").encode()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}.") from error
    if b"-----END CERTIFICATE-----" not in roots:
        raise ValueError(f"{path} holds no certificate in PEM format.")
    return grpc.ssl_channel_credentials(roots)


def _key_metadata(api_key: str | None) -> tuple[tuple[str, str], ...]:
    key = (api_key or "").strip()  # A key that was read from a file ends with a newline.
    if not (key.isascii() and key.isprintable()):  # gRPC's own error would quote it.
        raise ValueError("an API key is one line of ASCII characters.")
    return (("authorization", f"Bearer {key}"),) if key else ()
