"""The engines behind this router."""

import asyncio
import time
from collections.abc import Iterable

from warmlane.v1 import inference_pb2 as api
from warmlane_common.errors import Reason, RequestError
from warmlane_router.engines.link import Link, Listener
from warmlane_router.policy.tasks import Task, task_of

# A new engine may be ready while our link to it is still waiting out gRPC's reconnect backoff.
_HANDOVER_SECONDS = 2.0


class Pool:
    def __init__(self, group: asyncio.TaskGroup) -> None:
        self.changed = asyncio.Event()
        self.models: dict[str, api.Model] = {}  # Those that some engine takes work for now.
        self.tasks: dict[str, Task] = {}  # Of each model that was ever served.
        self.links: dict[Link, asyncio.Task[None]] = {}
        self._group = group
        self._handover_until: dict[str, float] = {}
        self._closed = False

    def set_addresses(self, addresses: Iterable[str], listener: Listener) -> None:
        """An engine that is no longer named gets nothing new, and finishes what it has."""
        if self._closed:
            return
        wanted = dict.fromkeys(addresses)
        current = {link.address: link for link in self.links if not link.retired}
        for address, link in current.items():
            if address not in wanted:
                link.retire()
                if link.idle:
                    self.links[link].cancel()
        for address in wanted:
            if address not in current:
                self._add(Link(address, listener))

    def refresh(self) -> None:
        earlier = self.models
        self.models = {link.model.name: link.model for link in self.links if link.serving}
        self.tasks |= {name: task_of(model) for name, model in self.models.items()}
        for name in earlier.keys() - self.models.keys():
            self._handover_until[name] = time.monotonic() + _HANDOVER_SECONDS
        self.changed.set()

    def serving(self, model: str) -> list[Link]:
        return [link for link in self.links if link.serving and link.model.name == model]

    async def require(self, model: str) -> list[Link]:
        """Like `serving`, but raises if there is none. Just after the last one left, it waits."""
        while not (links := self.serving(model)):
            if time.monotonic() > self._handover_until.get(model, 0):
                raise RequestError(
                    Reason.NO_ENGINE, f'no engine serves model "{model}" right now. Retry.'
                )
            await asyncio.sleep(0.1)
        return links

    def close(self) -> None:
        self._closed = True
        for task in self.links.values():
            task.cancel()

    def _add(self, link: Link) -> None:
        self.links[link] = task = self._group.create_task(link.run())
        task.add_done_callback(lambda _: self.links.pop(link))
