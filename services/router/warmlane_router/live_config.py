"""The config in force, as its file changes."""

import time

import structlog

from warmlane_common.config import Config
from warmlane_common.errors import UserError
from warmlane_router.admission import Admission
from warmlane_router.dispatch import Dispatcher
from warmlane_router.policy import Policy
from warmlane_router.pool import Pool
from warmlane_router.switch import Switch

log = structlog.get_logger()


class LiveConfig:
    def __init__(self, config: Config, pool: Pool, dispatcher: Dispatcher) -> None:
        self._switch = Switch(config)
        self._pool = pool
        self._dispatcher = dispatcher
        self._refusal = ""
        self.supervisor_problem = ""
        self.admission = Admission(self.policy, time.monotonic)
        dispatcher.warming_seconds = config.warming.timeout

    @property
    def policy(self) -> Policy:
        return self._switch.policy

    def problems(self) -> list[str]:
        problems = [self._refusal, self.supervisor_problem]
        if awaited := ", ".join(sorted(self._switch.awaited)):
            problems.append(f"the old models and aliases stay until an engine serves {awaited}.")
        return [problem for problem in dict.fromkeys(problems) if problem]

    def reload(self, loaded: Config | UserError) -> None:
        try:
            if isinstance(loaded, UserError):
                raise loaded
            if loaded != self.policy.config or self._refusal:
                self._apply(loaded)
        except UserError as error:
            self._refusal = str(error)
            log.error("config refused", problem=self._refusal)

    def advance(self) -> None:
        self._switch.advance(self._pool.models.keys())

    def _apply(self, config: Config) -> None:
        self._switch.begin(config, self._pool.models.keys())
        self.admission.configure(self.policy)
        self._dispatcher.update_shares()
        self._dispatcher.warming_seconds = config.warming.timeout
        self._refusal = ""
        self._pool.changed.set()  # Health depends on which models are configured.
        log.info("config reloaded", tenants=len(config.tenants), workers=config.workers)
