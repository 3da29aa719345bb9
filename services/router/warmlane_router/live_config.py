"""Puts each accepted config into force, once its models are loaded and warm."""

import asyncio
import time
from collections.abc import Sequence

import structlog

from warmlane.internal.v1.warmer_pb2 import Move
from warmlane_common.config.following import fingerprint
from warmlane_common.config.schema import Config
from warmlane_common.errors import UserError
from warmlane_router.admission.local_limits import Admission
from warmlane_router.engines.dispatch import Dispatcher
from warmlane_router.engines.pool import Pool
from warmlane_router.policy.checks import mismatches
from warmlane_router.policy.tenants import Policy
from warmlane_router.policy.transition import Transition
from warmlane_router.warming.client import WarmerClient
from warmlane_router.warming.sample_queue import SampleQueue

log = structlog.get_logger()

_LISTED_MOVES = 8


class LiveConfig:
    def __init__(
        self,
        configs: Sequence[Config],
        pool: Pool,
        dispatcher: Dispatcher,
        sample_queue: SampleQueue,
        warmer: WarmerClient | None,
    ) -> None:
        self._transition = Transition(*configs)
        self._pool = pool
        self._dispatcher = dispatcher
        self._sample_queue = sample_queue
        self._warmer = warmer
        self._refusal = ""
        self._mismatches: list[str] = []
        self._moves: list[Move] = []  # What `_preparing` is warming.
        self._preparing: asyncio.Task[None] | None = None
        self._warm_by = 0.0
        self.supervisor_problem = ""
        self.failed_models: set[str] = set()
        self.admission = Admission(self.policy, time.monotonic)
        self._set_warming(self.policy.config)

    @property
    def policy(self) -> Policy:
        return self._transition.policy

    def problems(self) -> list[str]:
        problems = [self._refusal, self.supervisor_problem, *self._mismatches]
        problems += (p for link in self._pool.links if link.serving for p in link.adapter_problems)
        if awaited := ", ".join(sorted(self._transition.awaited)):
            problems.append(f"the old models and aliases stay until an engine serves {awaited}.")
        if moves := [f"{move.model} for {move.tenant}" for move in self._moves]:
            listed = ", ".join(moves[:_LISTED_MOVES]) + " and more" * (len(moves) > _LISTED_MOVES)
            problems.append(f"the old system prompts and routes stay while warming {listed}.")
        return [problem for problem in dict.fromkeys(problems) if problem]

    def reload(self, decision: Config | UserError) -> None:
        """Applies a config that has been accepted, or reports why an edit was refused."""
        if isinstance(decision, UserError):
            self._refusal = str(decision)
            log.error("config refused", problem=self._refusal)
        elif decision != self.policy.config or self._refusal:
            self._apply(decision)

    def advance(self) -> None:
        self._transition.advance(self._pool.models.keys())
        # An engine that keeps dying changes the moves, but must not extend their deadline.
        self._follow_moves(renew_deadline=not self._moves)
        known, config = self._mismatches, self.policy.config
        held = self.policy.routed_models - config.models.keys()
        served = {name: model for name, model in self._pool.models.items() if name not in held}
        self._mismatches = list(mismatches(config, served))
        for problem in self._mismatches:
            if problem not in known:
                log.warning("engines differ from config", problem=problem)

    def stop_preparing(self) -> None:
        if self._preparing:
            self._preparing.cancel()
        self._preparing, self._moves = None, []

    def _apply(self, config: Config) -> None:
        self._transition.begin(config, self._pool.models.keys())
        self._follow_moves(renew_deadline=True)
        self.admission.configure(self.policy)
        self._dispatcher.update_shares()
        self._set_warming(config)
        self._refusal = ""
        self._pool.changed.set()  # Health depends on which models are configured.
        log.info("config reloaded", tenants=len(config.tenants), workers=config.workers)

    def _set_warming(self, config: Config) -> None:
        self._dispatcher.warming_seconds = config.warming.timeout
        self._sample_queue.fraction = config.warming.shadow_fraction if self._warmer else 0
        if self._warmer:
            self._warmer.config_fingerprint = fingerprint(config)

    def _follow_moves(self, renew_deadline: bool) -> None:
        # A model that is unloaded is warmed as it loads.
        moves = [move for move in self._transition.moves if move.model not in self._pool.unloaded]
        if not (self._warmer and moves):
            self.stop_preparing()
            self._transition.finish_moves()
        elif moves != self._moves:
            self.stop_preparing()
            if renew_deadline:
                self._warm_by = time.monotonic() + self.policy.config.warming.timeout
            self._moves = moves
            self._preparing = asyncio.create_task(self._prepare(self._warmer))

    async def _prepare(self, warmer: WarmerClient) -> None:
        started = time.monotonic()
        status = await warmer.prepare(self._moves, self._warm_by - started)
        self._transition.finish_moves()
        self._preparing, self._moves = None, []
        report = log.info if status == "OK" else log.warning
        report("config switched", warming=status, seconds=round(time.monotonic() - started, 3))
