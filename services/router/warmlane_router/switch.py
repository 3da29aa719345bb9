"""Moves from one config to the next without sending anyone to a model that is still loading."""

from collections.abc import Set
from dataclasses import replace

from warmlane_common.config import Config, check_replacement
from warmlane_router.policy import Policy, Tenant


class Switch:
    def __init__(self, config: Config) -> None:
        self.policy = self._wanted = Policy.of(config)
        self.awaited: set[str] = set()  # New models that are not ready.

    def begin(self, config: Config, ready: Set[str]) -> None:
        """Applies keys, limits and permissions now, and routes once the new models are ready."""
        old = self.policy.config
        check_replacement(old, config)
        self.awaited = {m for m in config.models if m in self.awaited or m not in old.models}
        self._wanted = Policy.of(config)
        self.policy = _bridge(self.policy, self._wanted, self.awaited)
        self.advance(ready)

    def advance(self, ready: Set[str]) -> None:
        self.awaited -= ready
        if not self.awaited:
            self.policy = self._wanted


def _bridge(old: Policy, new: Policy, awaited: Set[str]) -> Policy:
    routes = {**new.routes, **old.routes}
    owners = {name: model.dedicated_to for name, model in new.config.models.items()}

    def bridge(tenant: Tenant) -> Tenant:
        before = old.tenants.get(tenant.name, tenant)
        names = frozenset(
            name
            for name in tenant.names | (before.names - new.routes.keys())
            if all(owners.get(model) in (None, tenant.name) for model in routes[name])
        )
        must_wait = awaited & routes[tenant.default_name].keys() and before.default_name in names
        default = before.default_name if must_wait else tenant.default_name
        return replace(tenant, names=names, default_name=default)

    return Policy(new.config, {name: bridge(t) for name, t in new.tenants.items()}, routes)
