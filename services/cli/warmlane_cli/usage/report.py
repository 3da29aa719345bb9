"""A usage report as plain rows, and as JSON and CSV."""

import csv
import functools
import io
import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from warmlane.v1 import admin_pb2 as admin

Row = dict[str, Any]

_COUNTS = {
    "requests": "Requests",
    "errors": "Errors",
    "prompt_tokens": "Prompt",
    "cached_prompt_tokens": "Cached",
    "generated_tokens": "Generated",
    "reasoning_tokens": "Reasoning",
    "thread_seconds": "Thread-seconds",
}
_MONEY = {"cost": "Cost", "cache_savings": "Cache saved"}
# A spreadsheet may also begin a cell after one of these, if it expects another separator.
_FORMULA = re.compile(r"""(^|[;\t\r\n])(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])""")


@dataclass(frozen=True)
class Report:
    response: admin.GetUsageResponse
    groups: Sequence[str]
    price: float | None  # Of a thread-hour.

    @property
    def measures(self) -> dict[str, str]:
        """Each one's heading."""
        return _COUNTS if self.price is None else _COUNTS | _MONEY

    @property
    def period(self) -> str:
        response = self.response
        return f"{response.first_day} to {response.last_day} ({response.time_zone})"

    def rows(self) -> list[Row]:
        return [self._row(row) for row in self.response.rows]

    def ranked_rows(self) -> list[Row]:
        """The dearest first, unless the report is by day."""
        by_cost = sorted(self.rows(), key=lambda row: -row["thread_seconds"])
        return self.rows() if "day" in self.groups else by_cost

    def total(self) -> Row:
        rows = self.rows()
        return {name: sum(row[name] for row in rows) for name in self.measures}

    def figures(self, row: Row) -> list[str]:
        digits = {"thread_seconds": 1} | dict.fromkeys(_MONEY, self._money_digits)
        return [f"{row[name]:,.{digits.get(name, 0)}f}" for name in self.measures]

    def as_json(self) -> str:
        return json.dumps(self.rows(), indent=2) + "\n"

    def as_csv(self) -> str:
        writer = csv.writer(text := io.StringIO())
        writer.writerow([*self.groups, *self.measures])
        for row in self.rows():
            names = (_FORMULA.sub(r"\1'", row[name]) for name in self.groups)
            writer.writerow([*names, *(row[name] for name in self.measures)])
        return text.getvalue()

    @functools.cached_property
    def _money_digits(self) -> int:
        """Two, or as many as show three figures of the total cost."""
        return max(2, 2 - math.floor(math.log10(self.total().get("cost") or 1)))

    def _row(self, given: admin.UsageRow) -> Row:
        row = {name: getattr(given, name) for name in (*self.groups, *_COUNTS)}
        row["thread_seconds"] = round(given.thread_seconds, 6)
        if self.price is not None:
            row["cost"] = round(given.thread_seconds / 3600 * self.price, 9)
            row["cache_savings"] = round(given.saved_thread_seconds / 3600 * self.price, 9)
        return row


def budget_cells(budget: admin.Budget) -> list[str]:
    """Under BUDGET_HEADS."""
    amounts = budget.limit, budget.spent, max(0, budget.limit - budget.spent)
    digits = 0 if budget.name.startswith("tokens") else 3
    used, resets = f"{budget.spent / budget.limit:.0%}", budget.reset_time.ToJsonString()
    return [budget.tenant, budget.name, *(f"{n:,.{digits}f}" for n in amounts), used, resets]


BUDGET_HEADS = "Tenant", "Budget", "Limit", "Spent", "Left", "Used", "Resets"
