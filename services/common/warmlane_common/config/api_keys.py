"""A tenant's `api_keys`, whose entries are keys, or tables that give a key a name."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError, ValidationInfo

from warmlane_common.config import keys
from warmlane_common.config.values import Day, Name, Section
from warmlane_common.errors import quote

_SHOWN_DIGITS = 8
_RULES = {
    "name": "needs a name of 1 to 64 letters, digits and . _ / -",
    "key": "needs a key, as a string",
    "expires": "has an expires that is not a day, such as 2027-06-30",
}


class KeyLabel(Section):
    name: str
    expires: str = ""  # The last day on which it works.


class _NamedKey(Section):
    name: Name
    key: str
    expires: Day = ""


def label_keys(entries: Any, info: ValidationInfo) -> dict[str, KeyLabel]:
    """By digest. A key that has no name is called by the start of its digest."""
    if not (isinstance(entries, list) and all(isinstance(e, str | dict) for e in entries)):
        raise ValueError("should be a list of strings, or of tables with a name and a key")
    folder, labels = info.context or Path(), dict[str, KeyLabel]()
    for number, entry in enumerate(entries, start=1):
        if isinstance(entry, str):
            for digest in keys.resolve(entry, folder):
                labels.setdefault(digest, KeyLabel(name=digest[: len("sha256:") + _SHOWN_DIGITS]))
            continue
        named = _read(entry, number)
        if any(label.name == named.name for label in labels.values()):
            raise ValueError(f'two keys are called "{named.name}"')
        for digest in keys.resolve(named.key, folder):
            if (earlier := labels.get(digest)) and not earlier.name.startswith("sha256:"):
                raise ValueError(f'"{earlier.name}" and "{named.name}" are the same key')
            labels[digest] = KeyLabel(name=named.name, expires=named.expires)
    return labels


def _read(entry: dict[str, Any], number: int) -> _NamedKey:
    try:
        return _NamedKey.model_validate(entry)
    except ValidationError as error:
        field = str(error.errors()[-1]["loc"][0])
        unknown = f"has {quote(field, 12)}, but may have only name, key and expires"
        raise ValueError(f"entry {number} {_RULES.get(field, unknown)}") from None
