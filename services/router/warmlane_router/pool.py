"""The engines behind this router."""

import asyncio
from collections.abc import Iterable

from warmlane.v1 import inference_pb2 as api
from warmlane_common.errors import Reason, RequestError
from warmlane_router.link import Link


class Pool:
    def __init__(self, addresses: Iterable[str]) -> None:
        self.changed = asyncio.Event()
        self._links = [Link(address, self.changed.set) for address in addresses]

    async def run(self) -> None:
        await asyncio.gather(*(link.run() for link in self._links))

    def models(self) -> dict[str, api.Model]:
        """The models that some engine can take work for now."""
        return {link.model.name: link.model for link in self._links if link.model}

    def choose(self, model: str) -> Link:
        for link in self._links:
            if link.model and link.model.name == model:
                return link
        raise RequestError(Reason.NO_ENGINE, f'no engine serves model "{model}" right now. Retry.')
