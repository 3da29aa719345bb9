"""A thin client for a warmlane router, blocking or asyncio.

from warmlane.client import Client

with Client("127.0.0.1:50051") as client:
    for chunk in client.stream(messages=[{"role": "user", "content": "Why is the sky blue?"}]):
        print(chunk.text, end="", flush=True)
"""

import contextlib
import os
import ssl
from collections.abc import AsyncGenerator, Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack, cast

import grpc
from google.rpc import error_details_pb2, status_pb2

from warmlane.v1 import admin_pb2, admin_pb2_grpc, inference_pb2_grpc
from warmlane.v1 import inference_pb2 as api

if TYPE_CHECKING:
    from warmlane.v1.inference_pb2_grpc import InferenceServiceAsyncStub

__all__ = ["AsyncClient", "Client", "GenerateOptions", "Input", "WarmlaneError"]

_DEFAULT_ADDRESS = "127.0.0.1:50051"
_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_reconnect_backoff_ms", 2000),
]


class Input(TypedDict, total=False):
    """Give either `prompt` (text to continue) or `messages` (a chat)."""

    model: str
    routing_key: str
    prompt: str
    messages: Sequence[Mapping[str, str]]


class GenerateOptions(Input, total=False):
    """The fields of GenerateRequest and of its Sampling, which inference.proto explains."""

    max_new_tokens: int | None
    stop: str | Sequence[str]
    ignore_eos: bool
    truncate: bool
    temperature: float | None
    top_k: int
    top_p: float | None
    min_p: float
    typical_p: float | None
    repetition_penalty: float | None
    frequency_penalty: float
    presence_penalty: float
    seed: int | None


class WarmlaneError(Exception):
    """A failed call. `reason` is stable, and empty if the call never reached a router.

    `retry_after_seconds` is set when a budget was full, and says when to try again.
    """

    def __init__(
        self,
        message: str,
        code: grpc.StatusCode,
        reason: str = "",
        request_id: str = "",
        retry_after_seconds: float | None = None,
    ) -> None:
        super().__init__(message, code, reason, request_id, retry_after_seconds)
        self.message = message
        self.code = code
        self.reason = reason
        self.request_id = request_id
        self.retry_after_seconds = retry_after_seconds

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"


class Client:
    """Safe to share between threads. `timeout` is in seconds, and covers a whole call.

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
        self._metadata = _credentials(api_key)
        if trust := _trust(address, tls, ca_file):
            self._channel = grpc.secure_channel(address, trust, _CHANNEL_OPTIONS)
        else:
            self._channel = grpc.insecure_channel(address, _CHANNEL_OPTIONS)
        self._stub = inference_pb2_grpc.InferenceServiceStub(self._channel)

    def generate(
        self, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> api.GenerateResponse:
        with _translated_errors():
            return self._stub.Generate(
                _generate_request(options), timeout=timeout, metadata=self._metadata
            )

    def stream(
        self, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> Generator[api.GenerateStreamResponse, None, None]:
        """Yields the answer in parts. Closing the generator stops the server's work."""
        call = self._stub.GenerateStream(
            _generate_request(options), timeout=timeout, metadata=self._metadata
        )
        try:
            with _translated_errors():
                yield from call
        finally:
            call.cancel()

    def tokenize(self, *, timeout: float | None = None, **text: Unpack[Input]) -> list[int]:
        with _translated_errors():
            return list(
                self._stub.Tokenize(
                    _tokenize_request(text), timeout=timeout, metadata=self._metadata
                ).token_ids
            )

    def list_models(self, *, timeout: float | None = None) -> list[api.Model]:
        with _translated_errors():
            return list(
                self._stub.ListModels(
                    api.ListModelsRequest(), timeout=timeout, metadata=self._metadata
                ).models
            )

    def status(self, *, timeout: float | None = None) -> admin_pb2.GetStatusResponse:
        """What the router is doing. `api_key` must be an admin key."""
        stub = admin_pb2_grpc.AdminServiceStub(self._channel)
        with _translated_errors():
            return stub.GetStatus(
                admin_pb2.GetStatusRequest(), timeout=timeout, metadata=self._metadata
            )

    def forget_tenant(
        self, tenant: str, *, timeout: float | None = None
    ) -> admin_pb2.ForgetTenantResponse:
        """Deletes a tenant's cached and stored prompts. `api_key` must be an admin key."""
        stub = admin_pb2_grpc.AdminServiceStub(self._channel)
        with _translated_errors():
            return stub.ForgetTenant(
                admin_pb2.ForgetTenantRequest(tenant=tenant),
                timeout=timeout,
                metadata=self._metadata,
            )

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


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
        self._metadata = _credentials(api_key)
        if trust := _trust(address, tls, ca_file):
            self._channel = grpc.aio.secure_channel(address, trust, _CHANNEL_OPTIONS)
        else:
            self._channel = grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS)
        stub = inference_pb2_grpc.InferenceServiceStub(self._channel)
        self._stub = cast("InferenceServiceAsyncStub", stub)

    async def generate(
        self, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> api.GenerateResponse:
        with _translated_errors():
            return await self._stub.Generate(
                _generate_request(options), timeout=timeout, metadata=self._metadata
            )

    async def stream(
        self, *, timeout: float | None = None, **options: Unpack[GenerateOptions]
    ) -> AsyncGenerator[api.GenerateStreamResponse, None]:
        """Yields the answer in parts. Closing the generator stops the server's work."""
        call = self._stub.GenerateStream(
            _generate_request(options), timeout=timeout, metadata=self._metadata
        )
        try:
            with _translated_errors():
                async for chunk in call:
                    yield chunk
        finally:
            call.cancel()

    async def tokenize(self, *, timeout: float | None = None, **text: Unpack[Input]) -> list[int]:
        with _translated_errors():
            response = await self._stub.Tokenize(
                _tokenize_request(text), timeout=timeout, metadata=self._metadata
            )
        return list(response.token_ids)

    async def list_models(self, *, timeout: float | None = None) -> list[api.Model]:
        with _translated_errors():
            response = await self._stub.ListModels(
                api.ListModelsRequest(), timeout=timeout, metadata=self._metadata
            )
        return list(response.models)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _credentials(api_key: str | None) -> tuple[tuple[str, str], ...]:
    key = (api_key or "").strip()  # A key read from a file brings its line end along.
    if not (key.isascii() and key.isprintable()):  # gRPC's own error would quote it.
        raise ValueError("an API key is one line of ASCII characters.")
    return (("authorization", f"Bearer {key}"),) if key else ()


def _trust(
    address: str, tls: bool, ca_file: str | os.PathLike[str] | None
) -> grpc.ChannelCredentials | None:
    if address.startswith("unix:") or not (tls or ca_file):
        return None
    # By itself gRPC trusts a list that it ships, which lacks a company's own authority.
    if not (path := ca_file or ssl.get_default_verify_paths().cafile):
        return grpc.ssl_channel_credentials()
    try:
        roots = Path(path).read_bytes().removeprefix(b"\xef\xbb\xbf")
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}.") from error
    if b"-----END CERTIFICATE-----" not in roots:
        raise ValueError(f"{path} holds no certificate in PEM format.")
    return grpc.ssl_channel_credentials(roots)


def _generate_request(options: Mapping[str, Any]) -> api.GenerateRequest:
    fields = dict(options)
    if isinstance(fields.get("stop"), str):  # Protobuf would take it for a list of characters.
        fields["stop"] = [fields["stop"]]
    names = [name for name in fields if name in api.Sampling.DESCRIPTOR.fields_by_name]
    sampling = api.Sampling(**{name: fields.pop(name) for name in names})
    return api.GenerateRequest(sampling=sampling, **fields)


def _tokenize_request(fields: Mapping[str, Any]) -> api.TokenizeRequest:
    return api.TokenizeRequest(**fields)


@contextlib.contextmanager
def _translated_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        info, retry = error_details_pb2.ErrorInfo(), error_details_pb2.RetryInfo()
        for key, value in cast(Any, error.trailing_metadata() or ()):
            if key == "grpc-status-details-bin":
                for detail in status_pb2.Status.FromString(value).details:
                    detail.Unpack(info)
                    detail.Unpack(retry)
        request_id = info.metadata.get("request_id", "")
        delay = retry.retry_delay.ToNanoseconds() / 1e9 if retry.HasField("retry_delay") else None
        raise WarmlaneError(
            error.details() or "", error.code(), info.reason, request_id, delay
        ) from None
