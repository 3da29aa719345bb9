"""Results as a table, as JSON and as a plot."""

import dataclasses
import json
from collections import Counter
from collections.abc import Iterator, Sequence

from rich import box
from rich.table import Table

from warmlane_bench import plot, sizing
from warmlane_bench.figures import Percentiles, highest_passing
from warmlane_bench.runner import Options, Result

FORMAT_VERSION = 1
_COLUMNS = (
    "TP\ntok/s",
    "IS\ntok/s",
    "First token\np50/90/99 ms",
    "Pause\np50/90/99 ms",
    "Cache\nhits",
    "At\nSLO",
    "Refused\n/failed",
)


@dataclasses.dataclass(frozen=True)
class Headline:
    """The highest load that meets the SLO. `is_limit` says whether a higher one missed it."""

    workload: str
    users: int | None
    rate: float | None
    is_limit: bool


def headlines(results: Sequence[Result]) -> Iterator[Headline]:
    for name, trials in _curves(results).items():
        best = highest_passing((_level(each), each.summary.meets_slo) for each in trials)
        is_limit = not all(each.summary.meets_slo for each in trials)
        users, rate = (None, best) if trials[0].load.rate else (int(best), None)
        yield Headline(name, users, rate, is_limit)


def sizings(results: Sequence[Result], target: sizing.Target | None) -> list[sizing.Sizing]:
    """A workload that missed the SLO even with one user has none."""
    served = ((h.workload, h.users, h.is_limit) for h in headlines(results) if h.users)
    return [sizing.size(target, *each) for each in served] if target else []


def table(results: Sequence[Result]) -> Table:
    rows = Table("Load", box=box.SIMPLE_HEAD, padding=0, show_edge=False)
    for column in _COLUMNS:
        rows.add_column(column, justify="right", overflow="fold")
    for result in _in_order(results):
        summary = result.summary
        rows.add_row(
            str(result.load),
            f"{summary.tp_tokens_per_second:.1f}",
            _optional(summary.is_tokens_per_second, ".1f"),
            _milliseconds(summary.first_token_seconds),
            _milliseconds(summary.pause_seconds),
            _optional(summary.cache_hit_rate, ".0%"),
            _optional(summary.share_at_slo, ".0%"),
            f"{summary.refused}/{summary.failed}",
        )
    return rows


def conclusions(results: Sequence[Result], slo: float) -> Iterator[str]:
    for result in results:
        if figures := [f"{f.name} {f.value:,.1f} {f.unit}" for f in result.figures]:
            yield f"{result.load}: {', '.join(figures)}"
    errors = sum((Counter(result.summary.errors) for result in results), Counter[str]())
    for status, count in errors.most_common():
        yield f"{count:,} request(s) ended in {status}"
    for headline in headlines(results):
        what = "users" if headline.rate is None else "requests/s"
        level = f"{headline.users or headline.rate or 0:g}"
        note = "" if headline.is_limit else " (the most that was tried)"
        yield f"{headline.workload}: most {what} at {slo:g} tokens/s each: {level}{note}"


def as_json(results: Sequence[Result], options: Options, server: str, model: str) -> str:
    report = {
        "format_version": FORMAT_VERSION,
        "server": server,
        "model": model or None,
        "slo_tokens_per_second": options.slo,
        "think_seconds": options.think_seconds,
        "sizings": [dataclasses.asdict(each) for each in sizings(results, options.target)],
        "headlines": [dataclasses.asdict(headline) for headline in headlines(results)],
        "trials": [
            dataclasses.asdict(result.load)
            | dataclasses.asdict(result.summary)
            | {"figures": [dataclasses.asdict(figure) for figure in result.figures]}
            for result in _in_order(results)
        ],
    }
    return json.dumps(report, indent=2) + "\n"


def as_svg(results: Sequence[Result], slo: float) -> str | None:
    """At a Poisson rate, the users are the requests that were open on average."""
    series = {
        name: points
        for name, trials in _curves(results).items()
        if (points := [_point(trial) for trial in trials if trial.summary.finished])
    }
    return plot.draw(series, slo) if series else None


def _point(result: Result) -> plot.Point:
    summary = result.summary
    users = result.load.users or summary.mean_open_requests
    return plot.Point(users, summary.tp_tokens_per_second, summary.is_tokens_per_second or 0)


def _curves(results: Sequence[Result]) -> dict[str, list[Result]]:
    curves: dict[str, list[Result]] = {}
    for result in filter(_level, results):
        curves.setdefault(result.load.workload, []).append(result)
    return curves


def _level(result: Result) -> float:
    return result.load.users or result.load.rate or 0


def _in_order(results: Sequence[Result]) -> list[Result]:
    names = [result.load.workload for result in results]
    return sorted(results, key=lambda result: (names.index(result.load.workload), _level(result)))


def _milliseconds(seconds: Percentiles | None) -> str:
    if not seconds:
        return "-"
    return "/".join(f"{1000 * each:.0f}" for each in (seconds.p50, seconds.p90, seconds.p99))


def _optional(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)
