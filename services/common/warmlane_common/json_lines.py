"""One line of a JSON Lines file."""

import json
from typing import Any

from warmlane_common.errors import UserError, quote


def parse_object(line: str) -> dict[str, Any]:
    try:
        fields = json.loads(line, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise UserError(f"not JSON ({cause}). Write one whole object on each line.") from None
    except (RecursionError, ValueError):
        raise UserError("it is nested too deeply, or has too long a number.") from None
    if not isinstance(fields, dict):
        raise UserError('it should be one object, such as {"prompt": "..."}.')
    return fields


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise UserError(f"{quote(name, 40)} appears twice.")
        fields[name] = value
    return fields
