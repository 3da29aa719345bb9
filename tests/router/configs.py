"""Configs and clocks for the router's tests."""

from warmlane_common.config.load import check_whole, validate
from warmlane_common.config.schema import Config
from warmlane_router.policy.tenants import Policy


def config(tenants=(), models=("chat",), lanes=None, aliases=None, **root):
    """Each tenant's key is its name, and "-key"."""
    entries = {name: {"source": "org/repo"} for name in models}
    for name, owner in (lanes or {}).items():
        entries[name] = {"source": "org/repo", "dedicated_to": owner}
    table = {
        "models": entries,
        "aliases": {name: {"targets": targets} for name, targets in (aliases or {}).items()},
        "tenants": {name: {"api_keys": [f"{name}-key"]} | t for name, t in dict(tenants).items()},
    }
    check_whole(checked := validate(Config, table | root))
    return checked


def policy(*arguments, **options):
    return Policy.of(config(*arguments, **options))


class Clock:
    now = 0.0

    def __call__(self):
        return self.now
