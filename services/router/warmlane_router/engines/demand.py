"""Tells `up` which of the models that load on demand are in use."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from warmlane.v1 import inference_pb2 as api
from warmlane_common import lifecycle

_REPORT_SECONDS = 1.0


class OnDemandModels:
    """It is empty without `up`, since nothing else starts engines."""

    def __init__(self) -> None:
        self.models: dict[str, api.Model] = {}
        self.bases: dict[str, str] = {}  # The model whose engines serve each.
        self.open = Counter[str]()  # Requests, by base.
        self._reported: set[str] = set()  # In this second.

    def follow(self, described: Mapping[str, Mapping[str, Any]]) -> None:
        self.bases = {name: fields["base"] for name, fields in described.items()}
        self.models = {
            name: api.Model(name=name, **{k: v for k, v in fields.items() if k != "base"})
            for name, fields in described.items()
        }

    @contextlib.contextmanager
    def using(self, model: str) -> Iterator[None]:
        if not (base := self.bases.get(model)):
            yield
            return
        self.open[base] += 1
        self._report(base)
        try:
            yield
        finally:
            self.open -= Counter([base])

    async def keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(_REPORT_SECONDS)
            self._reported.clear()
            for base in self.open:
                self._report(base)

    def _report(self, base: str) -> None:
        if base not in self._reported:
            self._reported.add(base)
            lifecycle.tell_supervisor(lifecycle.USED + base)
