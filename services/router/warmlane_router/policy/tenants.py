"""Who a caller is, and what it may ask for."""

import functools
import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Self

from warmlane.v1 import inference_pb2 as api
from warmlane_common.config import keys
from warmlane_common.config.api_keys import KeyLabel
from warmlane_common.config.schema import ANONYMOUS, Config, TenantSettings
from warmlane_common.errors import Reason, RequestError, quote
from warmlane_common.requests import SystemPrompt
from warmlane_router.policy.tasks import TASKS, Task, task_of

_NO_KEY = KeyLabel(name="")


@dataclass(frozen=True)
class Tenant:
    name: str
    settings: TenantSettings
    names: frozenset[str]  # The models and aliases that it may use.
    default_name: str
    fallbacks: tuple[str, ...]  # Tried in order when its default is the wrong kind of model.
    system_prompt: str  # The one in force. It lags `settings` while a new one is being warmed.

    @property
    def opening(self) -> SystemPrompt:
        return SystemPrompt(self.system_prompt, self.settings.prepend_system_prompt)


@dataclass(frozen=True)
class Policy:
    config: Config
    tenants: Mapping[str, Tenant]
    routes: Mapping[str, Mapping[str, float]]  # From each model or alias to models, by weight.

    @classmethod
    def of(cls, config: Config) -> Self:
        tenants = {}
        for name, settings in config.served_tenants.items():
            names = config.usable_names(name)
            default = settings.default_model or names[0]
            tenants[name] = Tenant(
                name, settings, frozenset(names), default, tuple(names), settings.system_prompt
            )
        routes = {name: {name: 1.0} for name in config.models}
        for name, alias in config.aliases.items():
            routes[name] = {model: weight for model, weight in alias.targets.items() if weight}
        return cls(config, tenants, routes)

    @property
    def routed_models(self) -> set[str]:
        return {model for route in self.routes.values() for model in route}

    def identify(self, key: str) -> tuple[Tenant, KeyLabel]:
        """Whose key it is, even if it has expired."""
        if not self.config.tenants:
            return self.tenants[ANONYMOUS], _NO_KEY
        if key and (tenant := self._by_key_digest.get(digest := keys.digest(key))):
            return tenant, tenant.settings.api_keys[digest]
        fault = "this API key is not valid" if key else "no API key was sent"
        raise RequestError(Reason.INVALID_KEY, f'{fault}. Send "authorization: Bearer KEY".')

    def check_expiry(self, label: KeyLabel, now: float) -> None:
        if not label.expires:
            return
        if datetime.fromtimestamp(now, self.config.usage.zone).date().isoformat() > label.expires:
            message = f'the API key "{label.name}" expired after {label.expires}. Get a new one.'
            raise RequestError(Reason.INVALID_KEY, message)

    @functools.cached_property
    def _by_key_digest(self) -> dict[str, Tenant]:
        return {digest: t for t in self.tenants.values() for digest in t.settings.api_keys}

    def default_for(self, tenant: Tenant, task: Task, tasks: Mapping[str, Task]) -> str:
        """The tenant's first name of the right kind. `tasks` says what each known model does.

        A model that is still loading counts as the right kind. If it were skipped, callers would
        get another model's vectors for a while, without knowing.
        """
        for name in (tenant.default_name, *tenant.fallbacks):
            if name in tenant.names and all(
                tasks.get(model, task) == task for model in self.routes[name]
            ):
                return name
        return tenant.default_name

    def resolve(self, tenant: Tenant, name: str, routing_key: str) -> str:
        """The model that serves a request for `name`."""
        name = name or tenant.default_name
        if name not in self.routes:
            raise RequestError(
                Reason.MODEL_NOT_FOUND, f"there is no model {quote(name)}. ListModels names them."
            )
        if name not in tenant.names:
            raise RequestError(
                Reason.MODEL_NOT_ALLOWED,
                f'tenant "{tenant.name}" may not use model "{name}". '
                "ListModels names those that it may.",
            )
        return choose_target(name, self.routes[name], routing_key)

    def standbys(self, tenant: Tenant, name: str) -> list[str]:
        """The models that `name` gives no traffic yet, and that shadows should keep warm."""
        alias = self.config.aliases.get(name or tenant.default_name)
        return [model for model, weight in alias.targets.items() if not weight] if alias else []

    def list_models(
        self, tenant: Tenant, served: Mapping[str, api.Model], tasks: Mapping[str, Task]
    ) -> list[api.Model]:
        defaults = {task: self.default_for(tenant, task, tasks) for task in TASKS}
        models = [self.describe(tenant, name, served) for name in sorted(tenant.names)]
        for model in models:
            model.is_default = model.name == defaults[task_of(model)]
        return models

    def describe(self, tenant: Tenant, name: str, served: Mapping[str, api.Model]) -> api.Model:
        """An alias reports the tightest of its models' limits."""
        models = [served[model] for model in self.routes[name] if model in served]
        if len(models) < len(self.routes[name]):
            return api.Model(name=name)
        input_length = min(model.max_input_length for model in models)
        dimensions = {model.embedding_dimensions for model in models}
        return api.Model(
            name=name,
            embedding_dimensions=dimensions.pop() if len(dimensions) == 1 else 0,
            reranks=all(model.reranks for model in models),
            digest=models[0].digest if len({model.digest for model in models}) == 1 else "",
            max_input_length=min(input_length, tenant.settings.max_input_length or input_length),
            max_total_tokens=min(model.max_total_tokens for model in models),
        )


def choose_target(alias: str, weights: Mapping[str, float], routing_key: str) -> str:
    """Weighted rendezvous hashing: raising a model's weight moves keys only to that model."""

    def score(model: str) -> float:
        # The alias is hashed too, so that two experiments do not pick the same users.
        hashed = hashlib.blake2b(f"{alias}\0{model}\0{routing_key}".encode(), digest_size=6)
        uniform = (int.from_bytes(hashed.digest()) + 0.5) / 2**48
        return weights[model] / -math.log(uniform)

    return max(weights, key=score)
