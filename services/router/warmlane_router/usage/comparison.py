"""Compares the models behind an alias, from the records of its requests."""

import math
from datetime import UTC, datetime, timedelta

from sqlalchemy import case, func, select

from warmlane.v1.admin_pb2 import AliasSide, Estimate
from warmlane_router.usage.connection import Database
from warmlane_router.usage.records import NO_FAULT
from warmlane_router.usage.reports import Scope
from warmlane_router.usage.schema import requests

_Z = 1.96  # 95% of a normal distribution lies within so many standard deviations.

_column = requests.c
_is_answered = _column.outcome == "OK"
_decoding_seconds = _column.total_seconds - _column.first_token_seconds
_has_speed = _is_answered & (_column.generated_tokens > 1) & (_decoding_seconds > 0)
# A request for which a measure is NULL does not count toward it.
_MEASURES = {
    "first_token_seconds": _column.first_token_seconds,
    "tokens_per_second": case((_has_speed, (_column.generated_tokens - 1) / _decoding_seconds)),
    "thread_seconds": case((_is_answered, _column.thread_seconds)),
    "score": _column.score,
}


def compare(database: Database, scope: Scope, alias: str) -> list[AliasSide]:
    errors = func.count(case((_column.outcome.not_in(NO_FAULT), 1)))
    moments = [f for x in _MEASURES.values() for f in (func.count(x), func.sum(x), func.sum(x * x))]
    # Only the time has an index. A day in any time zone begins within a day of the same one in UTC.
    first, last = (datetime.fromisoformat(day).replace(tzinfo=UTC) for day in scope[:2])
    margin = timedelta(days=2).total_seconds()
    near = _column.time.between(first.timestamp() - margin, last.timestamp() + margin)
    query = select(_column.model, func.count(), errors, *moments).group_by(_column.model)
    query = query.where(near, *scope.within(requests), _column.alias == alias)
    with database.reading() as sql:
        rows = sql.execute(query.order_by(_column.model)).all()
    return [
        AliasSide(
            model=model,
            requests=count,
            error_rate=proportion(failed, count),
            **{name: mean(*sums[3 * n : 3 * n + 3]) for n, name in enumerate(_MEASURES)},
        )
        for model, count, failed, *sums in rows
    ]


def mean(count: int, total: float, squares: float) -> Estimate:
    """With Student's interval. Fewer than two values have none."""
    if not count:
        return Estimate()
    centre = total / count
    if count == 1:
        return Estimate(count=1, mean=centre)
    freedom = count - 1
    # The Cornish-Fisher expansion of Student's t, which is within 1% from five values on.
    t = _Z + 2.372 / freedom + 2.823 / freedom**2 + 2.556 / freedom**3
    reach = t * math.sqrt(max(0, squares - total * centre) / freedom / count)
    return Estimate(count=count, mean=centre, low=centre - reach, high=centre + reach)


def proportion(hits: int, count: int) -> Estimate:
    """With Wilson's interval, which also holds for none or all."""
    centre = (hits + _Z**2 / 2) / (count + _Z**2)
    reach = _Z * math.sqrt(hits * (count - hits) / count + _Z**2 / 4) / (count + _Z**2)
    low, high = max(0, centre - reach), min(1, centre + reach)
    return Estimate(count=count, mean=hits / count, low=low, high=high)
