"""Moves from one config to the next without sending anyone to what is still loading, or cold."""

from collections import defaultdict
from collections.abc import Iterator, Set
from dataclasses import replace

from warmlane.internal.v1.warmer_pb2 import Move
from warmlane_common.config.schema import Config
from warmlane_router.policy.tenants import Policy, Tenant


class Transition:
    """Keys, limits and permissions apply at once. Routes and system prompts may have to wait."""

    def __init__(self, first: Config, *edits: Config) -> None:
        """With `edits`, it takes up a transition that an earlier router left unfinished."""
        self.policy = self._next = self._wanted = Policy.of(first)
        self.awaited: set[str] = set()  # New models that are not ready.
        self.moves: list[Move] = []  # What must be warmed before `finish_moves`.
        for config in edits:
            self.begin(config, ready=set())

    def begin(self, config: Config, ready: Set[str]) -> None:
        """Supersedes any transition that is under way."""
        old = self.policy.config
        self.awaited = {m for m in config.models if m in self.awaited or m not in old.models}
        self._wanted = Policy.of(config)
        self.advance(ready)

    def advance(self, ready: Set[str]) -> None:
        self.awaited -= ready
        old, new = self.policy, self._wanted
        self._next = new = _until_loaded(old, new, self.awaited) if self.awaited else new
        held = _until_warm(old, new, ready)
        self.moves = [move for name in new.tenants for move in _moves(name, held, new, ready)]
        self.policy = held if self.moves else new

    def finish_moves(self) -> None:
        self.policy, self.moves = self._next, []


def _until_loaded(old: Policy, new: Policy, awaited: Set[str]) -> Policy:
    """The new policy, but with the old routes and defaults that would lead to `awaited` models."""
    at_once = {name: route for name, route in new.routes.items() if not awaited & route.keys()}
    routes = {**new.routes, **old.routes, **at_once}
    owners = {name: model.dedicated_to for name, model in new.config.models.items()}

    def bridge(tenant: Tenant) -> Tenant:
        before = old.tenants.get(tenant.name, tenant)
        is_waiting = any(awaited & new.routes[name].keys() for name in tenant.names)
        removed = before.names - new.routes.keys()
        names = frozenset(
            name
            for name in (tenant.names | removed if is_waiting else tenant.names)
            if all(owners.get(model) in (None, tenant.name) for model in routes[name])
        )
        must_wait = awaited & routes[tenant.default_name].keys() and before.default_name in names
        default = before.default_name if must_wait else tenant.default_name
        fallbacks = tuple(dict.fromkeys(before.fallbacks + tenant.fallbacks))
        return replace(tenant, names=names, default_name=default, fallbacks=fallbacks)

    return Policy(new.config, {name: bridge(t) for name, t in new.tenants.items()}, routes)


def _until_warm(old: Policy, new: Policy, ready: Set[str]) -> Policy:
    """The new policy, but with the old routes and system prompts while the new ones are warmed.

    An old route is not kept if its model is down, or has been removed and is about to drain.
    """
    config, routes = new.config, dict(new.routes)
    for alias in config.aliases.keys() & old.routes.keys():
        if all(
            model in ready
            and model in config.models
            and config.owners(model) <= config.owners(alias)
            for model in old.routes[alias]
        ):
            routes[alias] = old.routes[alias]

    def hold(tenant: Tenant) -> Tenant:
        before = old.tenants.get(tenant.name, tenant)
        default = before.default_name
        if default not in tenant.names or not routes[default].keys() <= ready:
            default = tenant.default_name
        return replace(tenant, default_name=default, system_prompt=before.system_prompt)

    return Policy(config, {name: hold(t) for name, t in new.tenants.items()}, routes)


def _moves(name: str, old: Policy, new: Policy, ready: Set[str]) -> Iterator[Move]:
    """The models to warm for a tenant: those that are new to it, or all for a new system prompt."""
    before, after = old.tenants[name], new.tenants[name]
    if after.settings.cache == "off":
        return
    has_new_prompt = after.system_prompt not in ("", before.system_prompt)
    earlier: defaultdict[str, set[str]] = defaultdict(set)
    for was, will_be in [(before.default_name, after.default_name), *((n, n) for n in after.names)]:
        for model in new.routes[will_be]:
            if model not in old.routes[was]:
                earlier[model].update(old.routes[was])
            elif has_new_prompt and model in ready:  # The others get it when they start.
                earlier.setdefault(model, set())
    for model, sources in sorted(earlier.items()):
        prompt = after.system_prompt
        yield Move(tenant=name, model=model, system_prompt=prompt, earlier_models=sorted(sources))
