"""A usage report as a table with bars."""

from collections.abc import Sequence

from warmlane.v1 import admin_pb2 as admin
from warmlane_cli.tables import table
from warmlane_cli.usage.report import BUDGET_HEADS, Report, budget_cells
from warmlane_common.errors import quote

_BAR_CHARACTERS = 20


def as_text(report: Report) -> str:
    if not (rows := report.ranked_rows()):
        parts = [f"No requests from {report.period}."]
    else:
        most = max(row["thread_seconds"] for row in rows) or 1
        lines = [[head.upper() for head in (*report.groups, *report.measures.values(), "")]]
        for row in rows:
            names = (quote(row[name], 256)[1:-1] or "-" for name in report.groups)
            bar = "█" * round(_BAR_CHARACTERS * row["thread_seconds"] / most)
            lines.append([*names, *report.figures(row), bar])
        lines.append(["(all)", *[""] * len(report.groups[1:]), *report.figures(report.total()), ""])
        numbers = range(len(report.groups), len(lines[0]) - 1)
        parts = [f"Usage from {report.period}", table(lines, numbers)]
    return "\n\n".join([*parts, *budget_table(report.response.budgets)]) + "\n"


def budget_table(budgets: Sequence[admin.Budget]) -> list[str]:
    """Empty if there are no budgets."""
    rows = [[head.upper() for head in BUDGET_HEADS], *map(budget_cells, budgets)]
    return [table(rows, numbers=range(2, 6))] if budgets else []
