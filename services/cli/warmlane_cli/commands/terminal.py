"""Questions from a terminal, and answers onto it."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator

import grpc
from rich.console import Console

from warmlane.client import Client, WarmlaneError
from warmlane.v1 import inference_pb2 as api
from warmlane_common.errors import UserError
from warmlane_common.rpc.router_address import RouterAddress


class NoRouter(UserError):
    pass


class WrongKey(UserError):
    pass


@contextlib.contextmanager
def connect(router: RouterAddress, admin_key: str | None = None) -> Iterator[Client]:
    address = router.address
    key = os.environ.get("WARMLANE_API_KEY") if admin_key is None else admin_key
    try:
        with router.open(Client, key) as client:
            yield client
    except UnicodeError as error:
        raise UserError("the text is not valid UTF-8.") from error
    except WarmlaneError as error:
        if error.code is grpc.StatusCode.UNAVAILABLE and not error.reason:
            if fault := router.tls_fault(error.message):
                raise UserError(fault) from error
            raise NoRouter(
                f"no router answers at {address}. Start one with `warmlane up`, or pass --address."
            ) from error
        if error.code is grpc.StatusCode.UNAUTHENTICATED and not admin_key:
            raise WrongKey(f"set WARMLANE_API_KEY to a key that {address} knows.") from error
        raise UserError(str(error)) from error


def opening(system: str | None) -> list[dict[str, str]]:
    return [{"role": "system", "content": system}] if system else []


def read_stdin() -> str:
    return sys.stdin.read().removeprefix("\ufeff")


def read_turns() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 - importing it gives input() its line editing.
    with contextlib.suppress(EOFError):
        while True:
            if text := input("> " if sys.stdin.isatty() else "").strip():
                yield text


def print_answer(chunks: Iterable[api.GenerateStreamResponse]) -> str:
    """Streams the answer to stdout and its speed to stderr, and returns its text."""
    parts = []
    try:
        for chunk in chunks:
            parts.append(chunk.text)
            print(chunk.text, end="", flush=True)
    finally:
        if parts:
            print(flush=True)
    Console(stderr=True, highlight=False).print(_summary(chunk.finish), style="dim", soft_wrap=True)
    return "".join(parts)


def _summary(finish: api.Finish) -> str:
    tokens = finish.usage.generated_tokens
    first = finish.timings.first_token.ToTimedelta().total_seconds()
    total = finish.timings.total.ToTimedelta().total_seconds()
    reason = api.FinishReason.Name(finish.reason).removeprefix("FINISH_REASON_")
    return (
        f"{tokens} tokens at {tokens / total:.1f} tokens/s, the first after {first:.2f} s "
        f"({reason.lower().replace('_', ' ')})"
    )
