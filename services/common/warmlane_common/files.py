"""Reads files as people really save them."""

import codecs
import difflib
import json
from collections.abc import MutableMapping, MutableSequence, Sequence
from pathlib import Path
from typing import Any

from google.protobuf import json_format
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from warmlane_common.errors import UserError, quote


def read_text(path: Path, limit_bytes: int = 2**20) -> str:
    """Returns the text of a UTF-8 or UTF-16 file, without its BOM and with Unix line ends."""
    try:
        with path.open("rb") as file:
            data = file.read(limit_bytes + 1)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from error
    if len(data) > limit_bytes:
        raise UserError(f"{path} is larger than the limit of {limit_bytes / 2**20:g} MiB.")
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}: line {line} is not UTF-8. Save the file as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


_SCHEMAS = ("json_schema", "parameters")  # JSON text in the API, but easier to write as objects.
_KINDS = {
    FieldDescriptor.CPPTYPE_BOOL: "true or false",
    FieldDescriptor.CPPTYPE_DOUBLE: "a number",
    FieldDescriptor.CPPTYPE_INT32: "a whole number of 32 bits",
    FieldDescriptor.CPPTYPE_UINT64: "a whole number of 64 bits, 0 or more",
    FieldDescriptor.CPPTYPE_STRING: "a string of valid Unicode",
    FieldDescriptor.CPPTYPE_MESSAGE: "an object",
}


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


def fill(
    message: Message, fields: dict[str, Any], other_names: Sequence[str] = (), path: str = ""
) -> None:
    """Reads protobuf's JSON form. `other_names` are the file's own fields, to suggest."""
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
        if name in _SCHEMAS and isinstance(value, dict):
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


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise UserError(f"{quote(name, 40)} appears twice.")
        fields[name] = value
    return fields
