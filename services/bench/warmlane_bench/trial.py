"""One stretch of load on a server, and the replies that it got."""

import dataclasses
import secrets
from collections.abc import Callable

from warmlane_bench.targets import Reply, Request, Target


class Trial(Target):
    """Opens every prompt with `mark`, so that nothing cached under another mark can match it."""

    def __init__(
        self, target: Target, mark: str = "", on_end: Callable[[], None] = lambda: None
    ) -> None:
        self.replies: list[Reply] = []
        self._target = target
        self._mark = mark
        self._on_end = on_end

    async def stream(self, request: Request, reply: Reply) -> None:
        self.replies.append(reply)
        try:
            await self._target.stream(marked(request, self._mark), reply)
        finally:
            self._on_end()


def fresh_mark() -> str:
    """Digits, since every such mark then takes about the same number of tokens."""
    return f"{secrets.randbelow(10**6):06}. "


def marked(request: Request, mark: str, turn: int = 0) -> Request:
    if isinstance(request.prompt, str):
        return dataclasses.replace(request, prompt=mark + request.prompt)
    messages = list(request.prompt)
    messages[turn] = {**messages[turn], "content": mark + messages[turn]["content"]}
    return dataclasses.replace(request, prompt=messages)
