"""An engine under `up`."""

from collections.abc import Callable

from warmlane_cli.supervisor.placement import Placement
from warmlane_cli.supervisor.process import Child
from warmlane_cli.supervisor.restart import Supervised
from warmlane_cli.supervisor.rollout import Engine, EngineSpec, Phase
from warmlane_common.config.schema import EngineSettings
from warmlane_common.lifecycle import Order

# An engine prints this once it has imported OpenMP, which counts the usable cores at that moment.
# With more threads than that it runs slowly, so an engine that was pinned earlier could not grow.
PINNABLE = "pinnable"


class EngineProcess(Supervised):
    def __init__(
        self,
        spec: EngineSpec,
        settings: EngineSettings,
        held_bytes: int,
        on_change: Callable[[], None],
    ) -> None:
        super().__init__(["engine"], on_change, model=spec.name)
        self.spec = spec
        self.held_bytes = held_bytes
        self.home: Placement | None = None  # Where it loaded, and so where its memory is.
        self._settings = settings
        self._placement: Placement | None = None
        self._pinnable: Child | None = None

    @property
    def state(self) -> Engine:
        if self.stopping.is_set():
            return Engine(self.spec, Phase.DRAINING)
        return Engine(self.spec, Phase.SERVING if self.started else Phase.LOADING)

    def move_to(self, placement: Placement) -> None:
        """Call it before `run`, and again whenever the cores are divided anew."""
        if placement == self._placement:
            return
        self._placement, self.home = placement, self.home or placement
        settings = self._settings.model_copy(update={"threads": placement.threads})
        self.arguments = ["engine", *settings.flags()]
        self.order(Order(threads=placement.threads))
        self._pin()

    def _on_line(self, line: str) -> None:
        if line == PINNABLE:
            self._pinnable, self.home = self._child, self._placement
            self._pin()
        super()._on_line(line)

    def _pin(self) -> None:
        if self._pinnable and self._placement:
            self._pinnable.pin(self._placement.cpus)
