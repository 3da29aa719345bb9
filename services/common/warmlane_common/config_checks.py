"""The rules of a config that span its tables."""

import difflib
from collections.abc import Collection

from warmlane_common.addresses import is_local
from warmlane_common.config import Config
from warmlane_common.errors import UserError, quote


def check_whole(config: Config) -> None:
    if not config.models:
        raise UserError(
            "no model is named. Pass --model, or --config with a file that has a "
            "[models.NAME] table."
        )
    if not (config.tenants or config.allow_anonymous or is_local(config.listen)):
        raise UserError(
            f"anyone who can reach {config.listen} could use it, since there are no tenants. "
            "Add a [tenants.NAME] table, or set allow_anonymous."
        )
    if not config.workers:
        raise UserError("router_memory is below request_memory_limit, which leaves no worker.")
    for name, model in config.models.items():
        if model.dedicated_to is not None:
            _require(f"models.{name}.dedicated_to", model.dedicated_to, "a tenant", config.tenants)
    for name, alias in config.aliases.items():
        if name in config.models:
            raise UserError(f"aliases.{name} has the name of a model. Rename one of them.")
        for target in alias.targets:
            _require(f"aliases.{name}.targets", target, "a model", config.models)
        if len({config.models[target].dedicated_to for target in alias.targets}) > 1:
            raise UserError(
                f'aliases.{name} mixes a model that is dedicated to "{min(config.owners(name))}" '
                "with one that is not, which would lock other tenants out of it."
            )
    for name in config.tenants:
        _check_tenant(config, name)
    _check_keys(config)


def _check_tenant(config: Config, name: str) -> None:
    tenant = config.tenants[name]
    for model in tenant.models or []:
        _require(f"tenants.{name}.models", model, "a model", [*config.models, *config.aliases])
        if others := config.owners(model) - {name}:
            raise UserError(f'tenants.{name}.models: "{model}" is dedicated to "{min(others)}".')
    if not (usable := config.usable_names(name)):
        raise UserError(f"tenants.{name} has no model to use: all are dedicated to others.")
    if tenant.default_model is not None:
        _require(f"tenants.{name}.default_model", tenant.default_model, "one of its models", usable)


def _check_keys(config: Config) -> None:
    holders = dict.fromkeys(config.admin_keys, "admin_keys")
    for name, tenant in config.tenants.items():
        place = f"tenants.{name}.api_keys"
        for digest in tenant.api_keys:
            if (holder := holders.setdefault(digest, place)) != place:
                raise UserError(f"{holder} and {place} share a key. Make one with `warmlane key`.")


def _require(key: str, name: str, kind: str, known: Collection[str]) -> None:
    if name not in known:
        nearest = difflib.get_close_matches(name, known, n=1)
        listing = f"There are: {', '.join(known)}." if known else "There are none."
        hint = f"Did you mean {nearest[0]}?" if nearest else listing
        raise UserError(f"{key}: {quote(name)} is not {kind}. {hint}")
