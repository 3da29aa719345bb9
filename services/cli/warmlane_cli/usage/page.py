"""A usage report as one web page, which has no script and loads nothing."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import date
from importlib import resources
from typing import NamedTuple

import jinja2

from warmlane.v1 import admin_pb2 as admin
from warmlane_bench.plot import ticks
from warmlane_cli.usage.report import BUDGET_HEADS, Report, budget_cells

_COLOURS = "#2f6fde", "#e2620f", "#1a9970", "#b052c0", "#c9a400", "#d6456b", "#8a929c"
_OTHERS = "(others)"
_MOST_ROWS = 500


class Block(NamedTuple):
    """A part of a day's bar. Its place and size are fractions of the plot."""

    day: str
    tenant: str
    amount: float
    left: float
    bottom: float
    height: float


class Plot(NamedTuple):
    title: str
    levels: list[float]
    blocks: list[Block]


def as_html(report: Report, daily: Sequence[admin.UsageRow]) -> str:
    """`daily` has the same usage, by day and tenant."""
    first, last = map(date.fromisoformat, (report.response.first_day, report.response.last_day))
    days = (last - first).days + 1
    colours = dict(zip(_legend(daily), _COLOURS, strict=False))

    def plot(title: str, amount_of: Callable[[admin.UsageRow], float]) -> Plot:
        amounts: dict[str, dict[str, float]] = defaultdict(lambda: dict.fromkeys(colours, 0))
        for row in daily:
            amounts[row.day][row.tenant if row.tenant in colours else _OTHERS] += amount_of(row)
        levels = ticks(max((sum(day.values()) for day in amounts.values()), default=0))
        blocks = []
        for day, by_tenant in amounts.items():
            left, bottom = (date.fromisoformat(day) - first).days / days, 0.0
            for tenant, amount in by_tenant.items():
                blocks.append(Block(day, tenant, amount, left, bottom, amount / levels[-1]))
                bottom += amount / levels[-1]
        return Plot(title, levels, [block for block in blocks if block.amount])

    source = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    rows = report.ranked_rows()
    templates = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    return templates.from_string(source).render(
        report=report,
        rows=rows[:_MOST_ROWS],
        hidden_rows=len(rows[_MOST_ROWS:]),
        most=max((row["thread_seconds"] for row in rows), default=0) or 1,
        days=days,
        colours=colours,
        plots=[
            plot("Thread-hours a day", lambda row: row.thread_seconds / 3600),
            plot("Tokens a day, less the cached ones", _paid_tokens),
        ],
        budget_heads=BUDGET_HEADS,
        budgets=[(budget_cells(b), b.spent / b.limit) for b in report.response.budgets],
    )


def _paid_tokens(row: admin.UsageRow) -> int:
    return row.prompt_tokens - row.cached_prompt_tokens + row.generated_tokens


def _legend(daily: Sequence[admin.UsageRow]) -> list[str]:
    """The tenants that used most, as far as there are colours."""
    seconds: dict[str, float] = defaultdict(float)
    for row in daily:
        seconds[row.tenant] += row.thread_seconds
    names = sorted(seconds, key=lambda name: -seconds[name])
    return names if len(names) <= len(_COLOURS) else [*names[: len(_COLOURS) - 1], _OTHERS]
