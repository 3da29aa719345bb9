"""Where requests are tokenized, so that neither the event loop nor the step loop is held up."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from google.protobuf.message import Message

Request = TypeVar("Request", bound=Message)
Result = TypeVar("Result")

_SMALL_REQUEST_BYTES = 8192


class TokenizerThread:
    def __init__(self) -> None:
        # One only: whatever it computes is taken from the cores that run the model.
        self._thread = ThreadPoolExecutor(1, "tokenizer")

    async def run(self, tokenize: Callable[[Request], Result], request: Request) -> Result:
        """A small request runs on the event loop, so that it never waits behind a huge one."""
        if request.ByteSize() <= _SMALL_REQUEST_BYTES:
            return tokenize(request)
        return await asyncio.wrap_future(self._thread.submit(tokenize, request))

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
