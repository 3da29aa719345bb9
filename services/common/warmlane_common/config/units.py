"""Durations and sizes as people write them."""

import re

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400}
_BYTES = {"b": 1} | {
    prefix + unit: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for unit, base in (("b", 1000), ("ib", 1024), ("i", 1024))
}


def parse_seconds(text: object) -> float:
    return _parse(text, _SECONDS, 'a duration such as "200ms", "30s" or "10m"')


def parse_bytes(text: object) -> int:
    return int(_parse(text, _BYTES, 'a size such as "512MiB" or "16GB"'))


def format_bytes(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def _parse(text: object, units: dict[str, float], expected: str) -> float:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([a-z]+)", str(text).strip().lower())
    if not match or match[2] not in units:
        raise ValueError(f"should be {expected}")
    return float(match[1]) * units[match[2]]
