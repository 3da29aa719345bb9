"""TP and IS against users, as an SVG. Its mid-tone colours read on light and dark pages alike."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple
from xml.sax.saxutils import escape


class Point(NamedTuple):
    users: float
    throughput: float
    speed: float


Series = Mapping[str, Sequence[Point]]

_INK = "#7b838c"
_STYLES = ("#e2620f", "none"), ("#2f81f7", "6 4")  # Dashes tell them apart without colour.
_PANEL_WIDTH, _HEIGHT = 400, 320
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 380, 40, 246


def draw(series: Series, slo: float) -> str:
    """Takes one or two series, none of them empty."""
    throughputs = {name: [(p.users, p.throughput) for p in line] for name, line in series.items()}
    speeds = {name: [(p.users, p.speed) for p in line] for name, line in series.items()}
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {2 * _PANEL_WIDTH} {_HEIGHT}" '
        f'width="{2 * _PANEL_WIDTH}" role="img" font-family="system-ui, sans-serif" '
        f'font-size="13" fill="{_INK}">',
        "<title>Throughput and speed per user, against concurrent users</title>",
        *_panel("Throughput (TP), tokens/s", throughputs),
        f'<g transform="translate({_PANEL_WIDTH})">',
        *_panel("Speed per user (IS), tokens/s", speeds, slo),
        "</g>",
    ]
    for index, (name, (colour, dashes)) in enumerate(zip(series, _STYLES, strict=False)):
        x, y = _LEFT + 200 * index, _HEIGHT - 14
        parts += [_line([(x, y), (x + 28, y)], colour, dashes), _text(x + 36, y + 4, name, "start")]
    return "\n".join([*parts, "</svg>\n"])


def ticks(highest: float) -> list[float]:
    """At most six round numbers, from 0 to `highest` or just past it."""
    highest = highest or 1
    power = 10.0 ** math.floor(math.log10(highest / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if 5 * power * factor >= highest)
    return [step * index for index in range(math.ceil(highest / step) + 1)]


def _panel(
    title: str, lines: Mapping[str, list[tuple[float, float]]], slo: float = 0
) -> Iterator[str]:
    points = [point for line in lines.values() for point in line]
    first = math.floor(math.log2(min(users for users, _ in points)))
    last = max(math.ceil(math.log2(max(users for users, _ in points))), first + 1)
    levels = ticks(max(slo, *(value for _, value in points)))

    def x(users: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * (math.log2(users) - first) / (last - first)

    def y(value: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * value / levels[-1]

    yield f'<text x="{_LEFT}" y="22" font-size="15" font-weight="600">{title}</text>'
    for level in levels:
        yield _line([(_LEFT, y(level)), (_RIGHT, y(level))], _INK, width=0.3)
        yield _text(_LEFT - 8, y(level) + 4, f"{level:g}", "end")
    for power in range(first, last + 1, 1 + (last - first) // 9):
        yield _text(x(2**power), _BOTTOM + 18, f"{2**power:.4g}")
    yield _text((_LEFT + _RIGHT) / 2, _BOTTOM + 36, "concurrent users")
    if slo:
        yield _line([(_LEFT, y(slo)), (_RIGHT, y(slo))], _INK, "2 3", width=1)
        yield _text(_LEFT + 8, y(slo) - 5, f"SLO: {slo:g}", "start")
    for line, (colour, dashes) in zip(lines.values(), _STYLES, strict=False):
        placed = [(x(users), y(value)) for users, value in sorted(line)]
        yield _line(placed, colour, dashes)
        yield from (
            f'<circle cx="{a:.1f}" cy="{b:.1f}" r="3.5" fill="{colour}"/>' for a, b in placed
        )


def _line(
    points: list[tuple[float, float]], colour: str, dashes: str = "none", width: float = 2.5
) -> str:
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return (
        f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="{width}" '
        f'stroke-dasharray="{dashes}"/>'
    )


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'
