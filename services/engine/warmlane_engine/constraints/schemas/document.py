"""A caller's schema: where each part of it is, and which keywords are not enforced."""

import json
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

Json = dict[str, Any]
Schema = Json | bool

TYPES = ("object", "array", "string", "integer", "number", "boolean", "null")
_SCHEMA, _NUMBER = (dict, bool), (int, float)
_KEYWORDS: dict[tuple[type, ...], str] = {
    _SCHEMA: "not if then else contains additionalItems unevaluatedItems propertyNames "
    "additionalProperties unevaluatedProperties",
    (*_SCHEMA, list): "items",
    (dict,): "properties patternProperties dependencies dependentRequired dependentSchemas",
    (list,): "enum allOf anyOf oneOf prefixItems required",
    (str,): "$ref $dynamicRef $recursiveRef pattern format",
    (str, list): "type",
    (bool,): "uniqueItems",
    (int,): "minLength maxLength minItems maxItems minContains maxContains minProperties "
    "maxProperties",
    _NUMBER: "minimum maximum multipleOf",
    (*_NUMBER, bool): "exclusiveMinimum exclusiveMaximum",
}
_KINDS = {keyword: kinds for kinds, keywords in _KEYWORDS.items() for keyword in keywords.split()}
ASSERTIONS = {*_KINDS, "const"}
_BASE = "https://schema.invalid/"  # Stands for the address of a schema that has no $id.


class Document:
    """Knows parts by their identity, and keeps each alive so that no identity is used twice."""

    def __init__(self, root: Json) -> None:
        self.unenforced: dict[str, None] = {}  # Pointers, in the order that they were met.
        self._places: dict[int, tuple[Json, str, str]] = {}  # With its pointer and its base URI.
        self._origins: dict[int, tuple[Json, str]] = {}  # Ours, with the keyword each stands for.
        self._targets = {(_BASE, ""): root}
        self._is_old_draft = "draft-0" in str(root.get("$schema"))
        self._index(root, "", _BASE)

    def is_callers(self, part: Json) -> bool:
        return id(part) in self._places

    def give_up(self, part: Json, keyword: str) -> None:
        self.unenforced[self._pointer(part, keyword)] = None

    def derive(self, made: Any, part: Json, keyword: str) -> None:
        """Notes that we made a schema to stand for a keyword, which its faults are then laid to."""
        if isinstance(made, list):
            for each in made:
                self.derive(each, part, keyword)
        elif isinstance(made, dict) and not (self.is_callers(made) or id(made) in self._origins):
            self._origins[id(made)] = made, self._pointer(part, keyword)
            self.derive(list(made.values()), part, keyword)

    def check(self, part: Any) -> None:
        if not isinstance(part, dict):
            raise ValueError(f"it has {json.dumps(part):.40} where a schema must be")
        # Draft 3 marked the property itself, and many who write schemas by hand still do.
        if isinstance(part.get("required"), bool) and part.pop("required"):
            self.give_up(part, "required")
        for keyword, value in part.items():
            if keyword in _KINDS and not _is_valid(keyword, value):
                pointer = self._pointer(part, keyword)
                raise ValueError(f"#{pointer} cannot be {json.dumps(value):.40}")

    def follow(self, part: Json) -> Any:
        """The target of the part's `$ref`."""
        address, fragment = urldefrag(urljoin(self._places[id(part)][2], part["$ref"]))
        if part["$ref"].startswith("#"):  # urljoin drops a base such as a URN.
            address = self._places[id(part)][2]
        if (address, "") not in self._targets:
            raise ValueError(f"the engine does not fetch other documents, such as {part['$ref']}")
        anchor, *path = unquote(fragment).split("/")
        try:
            target: Any = self._targets[address, anchor]
            for name in path:
                name = name.replace("~1", "/").replace("~0", "~")
                target = target[int(name) if isinstance(target, list) else name]
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"its $ref {part['$ref']} leads nowhere") from None
        return target

    def _pointer(self, part: Json, keyword: str) -> str:
        if self.is_callers(part):
            return f"{self._places[id(part)][1]}/{keyword}"
        return self._origins[id(part)][1]

    def _index(self, value: Any, pointer: str, base: str) -> None:
        if isinstance(value, list):
            for index, each in enumerate(value):
                self._index(each, f"{pointer}/{index}", base)
        elif isinstance(value, dict):
            is_ignored = self._is_old_draft and "$ref" in value
            if isinstance(name := value.get("$id"), str) and not is_ignored:
                address, anchor = urldefrag(urljoin(base, name))
                self._targets.setdefault((base := address or base, anchor), value)
            for name in (value.get("$anchor"), value.get("$dynamicAnchor")):
                if isinstance(name, str):
                    self._targets.setdefault((base, name), value)
            self._places[id(value)] = value, pointer, base
            for key, each in value.items():
                self._index(each, f"{pointer}/{key.replace('~', '~0').replace('/', '~1')}", base)


def _is_valid(keyword: str, value: Any) -> bool:
    if type(value) is float and value.is_integer():
        value = int(value)
    if type(value) not in _KINDS[keyword]:
        return False
    match keyword:
        case "type":
            return all(name in TYPES for name in ([value] if isinstance(value, str) else value))
        case "required":
            return all(isinstance(key, str) for key in value)
        case "multipleOf":
            return bool(value > 0)
    return _KINDS[keyword] != (int,) or value >= 0
