"""What several schemas that all apply to one value say together."""

from typing import Any

from warmlane_engine.constraints.schemas.document import TYPES, Json

Parts = tuple[Json, ...]
"""Of each, only the keywords count that neither refer to other schemas nor combine them."""

_TYPE_NAMES = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}


def type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value)) or ("number" if value % 1 else "integer")


def types_of(parts: Parts) -> set[str]:
    """Where "number" is among them, "integer" may be too, and adds nothing."""
    types = set(TYPES)
    for given in every(parts, "type"):
        names = {given} if isinstance(given, str) else set(given)
        types &= names | ({"integer"} if "number" in names else set())
    values = values_of(parts)
    return types if values is None else types & set(map(type_of, values))


def values_of(parts: Parts) -> list[Any] | None:
    """What `const` and `enum` leave. None if there is neither."""
    lists = every(parts, "enum") + [[value] for value in every(parts, "const")]
    if not lists:
        return None
    first, *others = ({identity_of(value): value for value in values} for values in lists)
    return [value for key, value in first.items() if all(key in other for other in others)]


def identity_of(value: Any) -> Any:
    """Equal for values that are equal in JSON, where true is not 1."""
    if isinstance(value, dict):
        return frozenset((key, identity_of(each)) for key, each in value.items())
    return type_of(value), tuple(map(identity_of, value)) if isinstance(value, list) else value


def every(parts: Parts, keyword: str) -> list[Any]:
    return [part[keyword] for part in parts if keyword in part]


def names_in(parts: Parts, keyword: str) -> list[str]:
    return list(dict.fromkeys(name for names in every(parts, keyword) for name in names))


def listed_for(parts: Parts, key: str) -> list[Any]:
    return [listed[key] for listed in every(parts, "properties") if key in listed]


def counts_of(parts: Parts, what: str) -> tuple[int, int | None]:
    """The least and the most "Length", "Items" or "Properties"."""
    least, most = (map(int, every(parts, end + what)) for end in ("min", "max"))
    return max(least, default=0), min(most, default=None)


def items_of(part: Json) -> tuple[list[Any], Any]:
    """The schemas of the first items and of the others, which earlier drafts named differently."""
    if isinstance(items := part.get("items", True), list):
        return items, part.get("additionalItems", True)
    return part.get("prefixItems", []), items
