"""What each tenant has spent of its daily and monthly budgets."""

import math
from collections.abc import Iterable, Iterator
from datetime import datetime, time, timedelta
from typing import NamedTuple

from warmlane_common.config.schema import TenantSettings
from warmlane_common.errors import Reason, RequestError


class Budget(NamedTuple):
    name: str  # Its key in the config, such as "tokens_per_day".
    limit: float
    spent: float
    resets: datetime

    @property
    def is_spent(self) -> bool:
        return self.spent >= self.limit


class Spending:
    """Tokens and thread-seconds by tenant and period. A period is YYYY-MM or YYYY-MM-DD."""

    def __init__(self, rows: Iterable[tuple[str, str, float, float]] = ()) -> None:
        self._amounts: dict[tuple[str, str], tuple[float, float]] = {}
        for row in rows:
            self._add(*row)

    def rows(self) -> Iterator[tuple[str, str, float, float]]:
        return ((*place, *amounts) for place, amounts in self._amounts.items())

    def add(self, tenant: str, day: str, tokens: float, thread_seconds: float) -> None:
        for period in day, day[:7]:
            self._add(tenant, period, tokens, thread_seconds)

    def __add__(self, other: "Spending") -> "Spending":
        return Spending([*self.rows(), *other.rows()])

    def budgets(self, tenant: str, settings: TenantSettings, now: datetime) -> Iterator[Budget]:
        """`now` is in the time zone whose midnight begins a day."""
        for name, limit in settings.budgets.items():
            if name.endswith("_day"):
                period, next_day = f"{now:%Y-%m-%d}", now.date() + timedelta(days=1)
            else:
                period = f"{now:%Y-%m}"
                next_day = (now.date().replace(day=1) + timedelta(days=31)).replace(day=1)
            tokens, seconds = self._amounts.get((tenant, period), (0, 0))
            spent = tokens if name.startswith("tokens") else seconds / 3600
            yield Budget(name, limit, spent, datetime.combine(next_day, time(), now.tzinfo))

    def _add(self, tenant: str, period: str, tokens: float, thread_seconds: float) -> None:
        earlier_tokens, earlier_seconds = self._amounts.get((tenant, period), (0, 0))
        self._amounts[tenant, period] = earlier_tokens + tokens, earlier_seconds + thread_seconds


def longest_spent(budgets: Iterable[Budget]) -> Budget | None:
    """Of the budgets that are spent, the one that resets last."""
    return max((b for b in budgets if b.is_spent), key=lambda b: b.resets, default=None)


def refusal(tenant: str, budget: Budget, now: datetime) -> RequestError:
    unit, _, period = budget.name.partition("_per_")
    amount = f"{budget.limit:,} {unit.replace('_', '-')}"
    return RequestError(
        Reason.BUDGET_SPENT,
        f'tenant "{tenant}" has spent its {amount} for this {period} ({budget.name}). '
        f"The budget resets at {budget.resets.isoformat()}.",
        math.ceil(budget.resets.timestamp() - now.timestamp()),
    )
