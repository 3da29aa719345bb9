"""The engines behind this router."""

import asyncio
import time
from collections.abc import Iterable

from warmlane.v1 import inference_pb2 as api
from warmlane_common.errors import Reason, RequestError
from warmlane_router.engines.demand import OnDemandModels
from warmlane_router.engines.link import Link, Listener
from warmlane_router.policy.tasks import Task, task_of

# A new engine may be ready while our link to it is still waiting out gRPC's reconnect backoff.
_HANDOVER_SECONDS = 2.0


class Pool:
    def __init__(self, group: asyncio.TaskGroup) -> None:
        self.changed = asyncio.Event()
        self.models: dict[str, api.Model] = {}  # Those that take requests, the unloaded ones too.
        self.unloaded: set[str] = set()  # A request for one waits until it has loaded.
        self.demand = OnDemandModels()
        self.tasks: dict[str, Task] = {}  # Of each model that was ever served.
        self.links: dict[Link, asyncio.Task[None]] = {}
        self._group = group
        self._handover_until: dict[str, float] = {}
        self._closed = False
        self._refreshed = asyncio.Event()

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
        served = {name: m for link in self.links if link.serving for name, m in link.models.items()}
        self.unloaded = {name for name, base in self.demand.bases.items() if base not in served}
        self.models = served | {name: self.demand.models[name] for name in self.unloaded}
        self.tasks |= {name: task_of(model) for name, model in self.models.items()}
        for name in earlier.keys() - self.models.keys():
            self._handover_until[name] = time.monotonic() + _HANDOVER_SECONDS
        self.changed.set()
        self._wake_waiters()

    def serving(self, model: str) -> list[Link]:
        return [link for link in self.links if link.serving and model in link.models]

    async def until_loaded(self, model: str) -> None:
        """Returns once it is no longer unloaded, which may also be because it has failed."""
        while model in self.unloaded and not self._closed:
            await self._refreshed.wait()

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
        self._wake_waiters()
        for task in self.links.values():
            task.cancel()

    def _wake_waiters(self) -> None:
        self._refreshed.set()
        self._refreshed = asyncio.Event()

    def _add(self, link: Link) -> None:
        self.links[link] = task = self._group.create_task(link.run())
        task.add_done_callback(lambda _: self.links.pop(link))
