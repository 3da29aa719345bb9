"""The keywords of strings and numbers."""

import re
from collections.abc import Iterator

from warmlane_engine.constraints.schemas import patterns
from warmlane_engine.constraints.schemas.document import Document, Json, Schema
from warmlane_engine.constraints.schemas.parts import Parts, type_of, values_of

_BY_FOUR = "(?:0[48]|[2468][048]|[13579][26])"
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY = (
    "(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
)
_DATE = f"(?:{_YEAR}-(?:{_DAY})|(?:[0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?(?:[Zz]|[+-]{_CLOCK})"
_UUID = "^H{8}-H{4}-%sH{3}-%sH{3}-H{12}$"
_BASE64 = "^(?:B{4})*(?:B[AQgw]==|B{2}[AEIMQUYcgkosw048]=)?$"
_PATTERNS = {
    # llguidance's own take 29 February of any year, and a 60th second in any minute.
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}[Tt]{_TIME}$",
    "uuid": (_UUID % ("H", "H")).replace("H", "[0-9a-fA-F]"),
    **{f"uuid{n}": (_UUID % (n, "[89abAB]")).replace("H", "[0-9a-fA-F]") for n in range(1, 9)},
    **dict.fromkeys(("base64", "byte"), _BASE64.replace("B", "[A-Za-z0-9+/]")),
}
_BUILT_IN = {"duration", "email", "hostname", "ipv4", "ipv6", "uri"}
_HINTS = {"binary", "password", "path", "float", "double"}  # Any value of the type has them.
_EXACT = 2**53  # llguidance rounds bounds to doubles, and cannot write very large ones.
_SIGNS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}

_Demand = tuple[Json, str, Json | None]
"""A part, its keyword, and what llguidance is given for that. None if it can be given nothing."""


def scalar(kind: str, parts: Parts, document: Document) -> Schema:
    """Has as many of the keywords as llguidance takes together."""
    held: list[Json] = []
    if (values := values_of(parts)) is not None:
        kinds = ("integer", "number") if kind == "number" else (kind,)
        held.append({"enum": [value for value in values if type_of(value) in kinds]})
    demands: list[_Demand] = []
    for part in parts:
        if kind == "string":
            demands += _of_string(part)
        elif kind in ("integer", "number"):
            demands += _of_number(part)

    def probe(*more: Json | None) -> str:
        return patterns.probe({"type": kind, "allOf": [*held, *more]}) if all(more) else "refused"

    if demands and probe(*(given for _, _, given in demands)) == "fits":
        held += [given for _, _, given in demands if given]
    else:
        for part, keyword, given in demands:
            if (verdict := probe(given)) == "empty":
                return False
            if given and verdict == "fits":
                held.append(given)
            else:
                document.give_up(part, keyword)
    return {"type": kind, "allOf": held} if held else {"type": kind}


def _of_string(part: Json) -> Iterator[_Demand]:
    for keyword in ("minLength", "maxLength"):
        if keyword in part:
            yield part, keyword, {keyword: int(part[keyword])}
    for regex in patterns.regexes_of(part["pattern"]) if part.get("pattern") else ():
        yield part, "pattern", {"pattern": regex} if regex else None
    if (name := part.get("format")) in _BUILT_IN:
        yield part, "format", {"format": name} | ({"maxLength": 253} if name == "hostname" else {})
    elif name and name not in _HINTS:
        yield part, "format", {"pattern": _PATTERNS[name]} if name in _PATTERNS else None
    if "contentEncoding" in part:
        is_base64 = part["contentEncoding"] == "base64"
        yield part, "contentEncoding", {"pattern": _PATTERNS["base64"]} if is_base64 else None
    for keyword in ("contentMediaType", "contentSchema"):
        if keyword in part:
            yield part, keyword, None


def _of_number(part: Json) -> Iterator[_Demand]:
    for keyword, sign in _SIGNS.items():
        bound = part.get(keyword, False)
        if bound is True:  # In draft 4, it marks the other keyword's bound as exclusive.
            bound = part.get(keyword.removeprefix("exclusive").lower(), False)
        if bound is not False:
            if bound * sign > 2**63:
                bound = sign * _EXACT
            yield part, keyword, {keyword: bound} if bound * sign >= -_EXACT else None
    if "multipleOf" in part:
        yield part, "multipleOf", {"multipleOf": part["multipleOf"]}
    if sized := re.fullmatch("(u?)int(8|16|32|64)", name := part.get("format", "")):
        end = 2 ** min(int(sized[2]) - (not sized[1]), 63)
        yield part, "format", {"minimum": 0 if sized[1] else -end, "maximum": end - 1}
    elif name and name not in {*_HINTS, *_BUILT_IN, *_PATTERNS}:
        yield part, "format", None
