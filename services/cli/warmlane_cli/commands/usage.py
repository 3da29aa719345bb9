"""`warmlane usage`."""

import calendar
import sys
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from warmlane_cli.commands import connection
from warmlane_cli.commands.connection import CaFile, OptionalAddress, StateDir, Tls
from warmlane_common.errors import UserError, quote
from warmlane_common.files import os_errors

if TYPE_CHECKING:
    from warmlane.client import UsageScope
    from warmlane.v1.admin_pb2 import CompareAliasResponse, GetUsageResponse

_GROUPS = "tenant", "key", "alias", "model", "user", "day"
_TIMEOUT_SECONDS = 120


def usage(
    month: Annotated[str, Option(metavar="YYYY-MM", help="[default: this month]")] = "",
    first: Annotated[str, Option("--from", metavar="YYYY-MM-DD", help="The first day.")] = "",
    last: Annotated[str, Option("--to", metavar="YYYY-MM-DD", help="The last day.")] = "",
    by: Annotated[
        list[str] | None,
        Option(metavar="FIELD,...", help=f"Any of {', '.join(_GROUPS)}. [default: tenant]"),
    ] = None,
    tenant: Annotated[str, Option(metavar="NAME", help="Only this tenant's usage.")] = "",
    price: Annotated[
        float | None,
        Option(metavar="N", help="Of a thread-hour. [default: usage.thread_hour_price]"),
    ] = None,
    compare: Annotated[
        str | None, Option(metavar="ALIAS", help="Compare the models behind an alias.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write a page with plots.")] = None,
    address: OptionalAddress = None,
    state_dir: StateDir = None,
    tls: Tls = False,
    ca_file: CaFile = None,
) -> None:
    """Show who used what, and what is left of each budget.

    The key is as for status. With no admin key, WARMLANE_API_KEY reads its own tenant's usage.
    """
    from warmlane_cli.usage import comparison, page, terminal
    from warmlane_cli.usage.report import Report

    if sum(map(bool, (as_json, as_csv, html))) > 1:
        raise UserError("pass only one of --json, --csv and --html.")
    if compare is not None and (by or as_csv or html):
        raise UserError("--compare goes with none of --by, --csv and --html.")
    if price is not None and not 0 <= price <= 10**9:
        raise UserError(f"--price is {price:g}, but should be from 0 to 1,000,000,000.")
    scope, groups = _scope(month, first, last, tenant), _groups(by or ["tenant"])
    with connection.as_operator(address, state_dir, tls, ca_file, takes_tenant_key=True) as client:
        if compare is not None:
            sides = client.compare_alias(compare, timeout=_TIMEOUT_SECONDS, **scope)
            text = comparison.as_text(compare, sides, _price(price, sides))
            print(connection.as_json(sides) if as_json else text.rstrip())
            return
        response = client.usage(groups, timeout=_TIMEOUT_SECONDS, **scope)
        report = Report(response, groups, _price(price, response))
        if html:
            daily = client.usage(["day", "tenant"], timeout=_TIMEOUT_SECONDS, **scope)
            with os_errors(f"write {html}"):
                html.write_text(page.as_html(report, daily.rows), encoding="utf-8")
            print(f"Wrote {html}.")
            return
    text = report.as_json() if as_json else report.as_csv() if as_csv else terminal.as_text(report)
    sys.stdout.buffer.write(text.encode())


def _price(flag: float | None, response: "GetUsageResponse | CompareAliasResponse") -> float | None:
    is_configured = response.HasField("thread_hour_price")
    return response.thread_hour_price if flag is None and is_configured else flag


def _groups(given: list[str]) -> list[str]:
    names = [name.strip().lower() for each in given for name in each.split(",")]
    for name in names:
        if name not in _GROUPS:
            raise UserError(f"--by has {quote(name)}. Choose from {', '.join(_GROUPS)}.")
    return list(dict.fromkeys(names))


def _scope(month: str, first: str, last: str, tenant: str) -> "UsageScope":
    if month and (first or last):
        raise UserError("--month goes with neither --from nor --to.")
    if month:
        start = _parse("--month", month, "%Y-%m", "2026-12")
        end = start.replace(day=calendar.monthrange(start.year, start.month)[1])
        first, last = start.date().isoformat(), end.date().isoformat()
    first, last = (
        text and _parse(flag, text, "%Y-%m-%d", "2026-12-31").date().isoformat()
        for flag, text in (("--from", first), ("--to", last))
    )
    if first and last and first > last:
        raise UserError(f"--from is {first}, which is after --to, {last}.")
    return {"first_day": first, "last_day": last, "tenant": tenant}


def _parse(flag: str, text: str, form: str, example: str) -> datetime:
    try:
        return datetime.strptime(text, form)
    except ValueError:
        raise UserError(f"{flag} is {quote(text)}, but should be like {example}.") from None
