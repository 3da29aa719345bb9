"""An alias's models side by side, and what can be concluded about them."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from warmlane.v1 import admin_pb2 as admin
from warmlane_cli.tables import table

LEAST_REQUESTS = 30  # Below this, skewed measures such as latency make an interval too narrow.


class Measure(NamedTuple):
    title: str
    field: str
    scale: float = 1
    more_is_better: bool = False


_MEASURES = (
    Measure("errors, %", "error_rate", 100),
    Measure("first token, ms", "first_token_seconds", 1000),
    Measure("speed, tokens/s", "tokens_per_second", more_is_better=True),
    Measure("thread-seconds a request", "thread_seconds"),
    Measure("score", "score", more_is_better=True),
)


def as_text(alias: str, response: admin.CompareAliasResponse, price: float | None) -> str:
    period = f"from {response.first_day} to {response.last_day}"
    if not (sides := response.sides):
        return f'The ledger has no request for an alias "{alias}" {period}.\n'
    measures = list(_MEASURES)
    if price is not None:
        measures.insert(-1, Measure("cost of 1,000 requests", "thread_seconds", price / 3.6))
    rows = [["", *(side.model for side in sides), "BEST"]]
    rows.append(["requests", *(f"{side.requests:,}" for side in sides), ""])
    for measure in measures:
        estimates = {side.model: getattr(side, measure.field) for side in sides}
        cells = (_cell(estimate, measure.scale) for estimate in estimates.values())
        rows.append([measure.title, *cells, verdict(estimates, measure.more_is_better)])
    rows.append(["scored requests", *(f"{side.score.count:,}" for side in sides), ""])
    return f'Alias "{alias}" {period}: means, with their 95% intervals\n\n{table(rows)}\n'


def verdict(estimates: Mapping[str, admin.Estimate], more_is_better: bool) -> str:
    """A model is best only if its whole interval is better than each other model's."""
    if len(estimates) < 2 or min(each.count for each in estimates.values()) < LEAST_REQUESTS:
        return "too little data to tell"
    best, *others = sorted(
        estimates, key=lambda model: estimates[model].mean, reverse=more_is_better
    )
    ours = estimates[best]
    is_apart = all(ours.low > estimates[m].high or ours.high < estimates[m].low for m in others)
    return best if is_apart else "no clear difference"


def _cell(estimate: admin.Estimate, scale: float) -> str:
    if not estimate.count:
        return "-"
    mean, low, high = (scale * each for each in (estimate.mean, estimate.low, estimate.high))
    digits = min(9, max(0, 2 - math.floor(math.log10(max(abs(mean), abs(high)) or 100))))
    interval = f" ({low:,.{digits}f} to {high:,.{digits}f})" * estimate.HasField("low")
    return f"{mean:,.{digits}f}{interval}"
