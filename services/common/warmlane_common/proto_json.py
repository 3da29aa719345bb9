"""Fills a protobuf message from JSON. Unlike protobuf's own errors, ours quote no value."""

import difflib
import json
from collections.abc import MutableMapping, MutableSequence, Sequence
from typing import Any

from google.protobuf import json_format
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from warmlane_common.errors import UserError, quote

# JSON text in the API, but easier to write as objects.
_JSON_FIELDS = ("json_schema", "parameters", "chat_template_kwargs")
_KINDS = {
    FieldDescriptor.CPPTYPE_BOOL: "true or false",
    FieldDescriptor.CPPTYPE_DOUBLE: "a number",
    FieldDescriptor.CPPTYPE_INT32: "a whole number of 32 bits",
    FieldDescriptor.CPPTYPE_UINT64: "a whole number of 64 bits, 0 or more",
    FieldDescriptor.CPPTYPE_STRING: "a string of valid Unicode",
    FieldDescriptor.CPPTYPE_MESSAGE: "an object",
}


def fill(
    message: Message, fields: dict[str, Any], other_names: Sequence[str] = (), path: str = ""
) -> None:
    """Reads protobuf's JSON form. A misspelt name may also be one of `other_names`."""
    descriptor, seen = message.DESCRIPTOR, set()
    for name, value in fields.items():
        field = next((f for f in descriptor.fields if name in (f.name, f.json_name)), None)
        if field is None:
            hint = _hint(message, name, other_names)
            raise UserError(f"{quote(name, 40)} is not a field of {path or 'a request'}.{hint}")
        where = f"{path}.{field.name}".lstrip(".")
        if field.name in seen:
            raise UserError(f"{where} appears twice.")
        seen.add(field.name)
        if value is not None:
            _set(message, field.name, value, where)


def _set(message: Message, name: str, value: Any, where: str) -> None:
    field, target = message.DESCRIPTOR.fields_by_name[name], getattr(message, name)
    repeated = isinstance(target, MutableSequence)
    expected = f"{'a list, each item ' if repeated else ''}{_KINDS[field.cpp_type]}"
    if isinstance(target, MutableMapping):
        expected = "an object from token ids to numbers"
    elif field.message_type:
        items = value if repeated else [value]
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise UserError(f"{where} should be {expected}.")
        for index, item in enumerate(items):
            part, path = (target.add(), f"{where}[{index}]") if repeated else (target, where)
            fill(part, item, path=path)
        return
    try:
        if name in _JSON_FIELDS and isinstance(value, dict):
            value = json.dumps(value, ensure_ascii=False)
        json_format.ParseDict({name: value}, message)
    # Lone surrogates and huge numbers get past protobuf's own checks.
    except (json_format.ParseError, ValueError, TypeError, OverflowError, SystemError):
        raise UserError(f"{where} should be {expected}.") from None


def _hint(message: Message, name: str, other_names: Sequence[str]) -> str:
    paths = {known: known for known in [*other_names, *message.DESCRIPTOR.fields_by_name]}
    for outer in message.DESCRIPTOR.fields:
        if isinstance(part := getattr(message, outer.name), Message):
            paths |= {inner: f"{outer.name}.{inner}" for inner in part.DESCRIPTOR.fields_by_name}
    nearest = difflib.get_close_matches(name[:40].lower(), paths, 1)
    return f" Did you mean {paths[nearest[0]]}?" if nearest else ""
