"""The adapters that an engine serves beside its model, each as a model of its own name."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import structlog

from warmlane.internal.v1.engine_pb2 import Adapters
from warmlane.v1 import inference_pb2 as api
from warmlane_common.errors import Reason, RequestError, UserError
from warmlane_engine.backend.kernels import library
from warmlane_engine.backend.kernels.adapters import NativeAdapter
from warmlane_engine.backend.model import Model
from warmlane_engine.data.plan import Adapter

log = structlog.get_logger()


class _Loaded(NamedTuple):
    files: tuple[tuple[Path, int, int], ...]  # Each with its size and the time of its last change.
    adapter: Adapter


class ServedAdapters:
    def __init__(self, base: Model, served: api.Model, on_change: Callable[[], None]) -> None:
        self.listing = Adapters()  # Replaced whole on each change.
        self._base = base
        self._served = served
        self._on_change = on_change
        self._loaded: dict[str, _Loaded] = {}
        self._updating = asyncio.Lock()

    def find(self, name: str) -> Adapter | None:
        """An empty name stands for the base."""
        if name and name not in self._loaded:
            raise RequestError(
                Reason.NO_ENGINE, f'no engine serves model "{name}" right now. Retry.'
            )
        return self._loaded[name].adapter if name else None

    async def update(self, paths: Mapping[str, str]) -> None:
        """All change at once. An adapter whose new files are refused keeps its old ones."""
        async with self._updating:
            loaded, listing = {}, Adapters()
            for name, path in paths.items():
                try:
                    loaded[name] = await asyncio.to_thread(self._load, name, Path(path))
                except UserError as error:
                    listing.problems.append(problem := f"models.{name}: {error}")
                    if problem not in self.listing.problems:
                        log.error("adapter refused", model=name, cause=str(error))
                    with contextlib.suppress(KeyError):
                        loaded[name] = self._loaded[name]
            for name, (_, adapter) in loaded.items():
                listing.models.append(self._served)
                listing.models[-1].MergeFrom(api.Model(name=name, digest=adapter.digest))
            self._loaded = loaded
            if listing != self.listing:
                self.listing = listing
                self._on_change()

    def _load(self, name: str, path: Path) -> _Loaded:
        from warmlane_engine.models import adapter_files  # Few engines need its slow imports.

        if library.active().name == library.STOCK:
            raise UserError(
                "adapters need warmlane's own kernels, and this engine runs stock ones."
            )
        found = (file for file in adapter_files.files_of(path) if file.exists())
        files = tuple((file, file.stat().st_size, file.stat().st_mtime_ns) for file in found)
        if (earlier := self._loaded.get(name)) and earlier.files == files:
            return earlier
        digest = adapter_files.digest_of(path, self._served.digest)
        adapter = NativeAdapter(digest, adapter_files.read(path, self._base))
        log.info("adapter loaded", model=name, size_bytes=adapter.size_bytes)
        return _Loaded(files, adapter)
