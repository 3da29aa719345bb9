import csv
import html.parser
import io
import json

import pytest

from tests.processes import free_address, warmlane
from tests.router.configs import config
from warmlane.v1 import admin_pb2 as admin
from warmlane_cli.commands.check import overcommitment
from warmlane_cli.usage import comparison, page, terminal
from warmlane_cli.usage.report import Report

MARKUP = '<img src=x onerror="alert(1)">'


def report(*rows, price=None):
    period = {"first_day": "2026-12-01", "last_day": "2026-12-31", "time_zone": "UTC"}
    return Report(admin.GetUsageResponse(rows=rows, **period), ["tenant", "user"], price)


def test_json_has_numbers_and_with_a_price_what_it_cost_and_saved():
    row = {"tenant": "a", "requests": 2**40, "thread_seconds": 7200, "saved_thread_seconds": 1800}
    (plain,), (priced,) = (json.loads(report(row, price=p).as_json()) for p in (None, 0.5))
    assert (plain["user"], plain["requests"], plain["generated_tokens"]) == ("", 2**40, 0)
    assert priced == plain | {"cost": 1, "cache_savings": 0.25}


@pytest.mark.parametrize("user", ["=1+1", "+1", "-1", "@A1", "\t=1", " =1", "a;=1", 'a\n"=1'])
@pytest.mark.parametrize("separator", ",;\t")
def test_no_csv_cell_can_become_a_formula(user, separator):
    text = report({"tenant": "a", "user": user}).as_csv()
    cells = [cell for row in csv.reader(io.StringIO(text), delimiter=separator) for cell in row]
    assert not any(cell.strip().startswith(tuple("=+-@")) for cell in cells)
    assert list(csv.reader(io.StringIO(text)))[1][1].replace("'", "") == user


def test_the_table_puts_the_dearest_first_and_keeps_a_users_text_on_its_line():
    rows = (
        {"tenant": "a", "thread_seconds": 1},
        {"tenant": "b", "user": "\x1b[2J\n", "thread_seconds": 4},
    )
    _, _, _, b, a, total = terminal.as_text(report(*rows)).splitlines()
    assert b.split()[:2] == ["b", r"\x1b[2J\n"] and (b.count("█"), a.count("█")) == (20, 5)
    assert total.split()[-1] == "5.0"


@pytest.mark.parametrize(("seconds", "cost"), [(0, "0.00"), (90, "0.00125"), (9e7, "1,250.00")])
def test_a_small_cost_is_not_shown_as_nothing(seconds, cost):
    total = terminal.as_text(report({"thread_seconds": seconds}, price=0.05)).splitlines()[-1]
    assert total.split()[-2] == cost


def test_the_page_shows_markup_as_text_and_loads_nothing():
    days = [
        admin.UsageRow(day="2026-12-02", tenant=f"{MARKUP}{n}", thread_seconds=n) for n in range(9)
    ]
    tags, texts, parser = [], [], html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), texts.append
    parser.feed(page.as_html(report({"tenant": MARKUP, "user": MARKUP}, price=1), days))
    assert texts.count(MARKUP) == 2 and "(others)" in texts
    assert [name for name, _ in tags].count("rect") == 7
    assert not {"src", "href", "onerror"} & {name for _, given in tags for name, _ in given}
    assert "Usage" in page.as_html(report(), [])


@pytest.mark.parametrize(
    ("count", "low", "more_is_better", "verdict"),
    [
        (30, 2.1, True, "b"),
        (30, 2.1, False, "a"),
        (30, 1.9, True, "no clear difference"),
        (29, 2.1, True, "too little data to tell"),
    ],
)
def test_a_side_wins_only_with_enough_data_and_a_clear_lead(count, low, more_is_better, verdict):
    a = admin.Estimate(count=99, mean=1, low=0, high=2)
    b = admin.Estimate(count=count, mean=3, low=low, high=4)
    assert comparison.verdict({"a": a, "b": b}, more_is_better) == verdict


def test_a_caller_with_no_key_is_told_of_both_kinds(tmp_path):
    done = warmlane("usage", "--address", free_address(), env={"XDG_STATE_HOME": str(tmp_path)})
    assert "WARMLANE_ADMIN_KEY" in done.stderr and "WARMLANE_API_KEY" in done.stderr


def test_guarantees_beyond_the_cores_get_a_warning():
    batch = {"threads": 20, "priority": "batch"}
    assert not overcommitment(config({"web": {}, "jobs": batch}), cores=2)
    warning = overcommitment(config({"web": {"threads": 63}, "jobs": batch}), cores=2)
    assert "add up to 64 threads, and this machine has 2 core(s)" in warning
