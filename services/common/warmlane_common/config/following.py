"""How a service follows a config that another process has accepted.

`up` sends its children the whole config, in which each key is only a digest. Without `up`, routers
send their warmer a fingerprint of theirs.
"""

import hashlib
import json
import os
import signal
import typing
from typing import Any

from warmlane_common import lifecycle
from warmlane_common.config.schema import Config
from warmlane_common.errors import UserError


def inherited_configs() -> list[Config]:
    """The configs that `up` starts this process with, newest last. Without `up` there are none."""
    if lifecycle.SUPERVISED not in os.environ:
        return []
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Only `up` reloads.
    order = lifecycle.peek_first_order()
    return [_restore(Config, each) for each in (*order.get("earlier_configs", []), order["config"])]


def decision_in(order: lifecycle.Order) -> Config | UserError | None:
    """The config that `up` has accepted, or why it refused an edit, if the order has either."""
    if order.get("refusal"):
        return UserError(order["refusal"])
    return _restore(Config, order["config"]) if "config" in order else None


def _restore(kind: Any, value: Any) -> Any:
    """Undoes `model_dump`. Validation would not: it resolves units, paths and keys again."""
    if not isinstance(value, dict):
        return value
    if typing.get_origin(kind) is dict:
        return {name: _restore(typing.get_args(kind)[1], item) for name, item in value.items()}
    section = (typing.get_args(kind) or [kind])[0]  # It may be optional.
    fields = {k: _restore(section.model_fields[k].annotation, v) for k, v in value.items()}
    return section.model_construct(**fields)


def fingerprint(config: Config) -> str:
    """Covers what a warmer uses, except the path of requests_file, which may differ by machine."""
    used: Any = {
        "models": {"__all__": {"dedicated_to"}},
        "aliases": {"__all__": {"targets"}},
        "tenants": {"__all__": {"models", "default_model", "system_prompt", "cache"}},
        "warming": {"timeout", "disk_budget", "retention"},
    }
    fields = config.model_dump(include=used)
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
