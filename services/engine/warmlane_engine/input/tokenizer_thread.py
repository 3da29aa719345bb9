"""Where requests are tokenized, so that neither the event loop nor the step loop is held up."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import structlog
from google.protobuf.message import Message

from warmlane_common.errors import Reason, RequestError

Request = TypeVar("Request", bound=Message)
Result = TypeVar("Result")
log = structlog.get_logger()

_SMALL_REQUEST_BYTES = 8192


class TokenizerThread:
    def __init__(self) -> None:
        # One only: whatever it computes is taken from the cores that run the model.
        self._thread = ThreadPoolExecutor(1, "tokenizer")

    async def run(self, tokenize: Callable[[Request], Result], request: Request) -> Result:
        """A small request is done on the spot, so that it never waits behind a huge one."""
        with our_fault("tokenize"):
            if request.ByteSize() <= _SMALL_REQUEST_BYTES:
                return tokenize(request)
            return await asyncio.wrap_future(self._thread.submit(tokenize, request))

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)


@contextlib.contextmanager
def our_fault(job: str) -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except Exception as error:
        log.exception("intake failed", job=job)
        raise RequestError(Reason.INTERNAL_ERROR, f"the engine failed to {job}.") from error
