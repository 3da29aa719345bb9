"""The PromQL in deploy/, each with the labels that its legend or its summary shows."""

import json
import re

from tests.deploy.files import MONITORING, rules

_OPERATORS = {"and", "or", "unless"}


def of_dashboard():
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    variables = {"$__rate_interval": "1m", "$namespace": "warmlane"}
    found = {}
    for target in (target for panel in panels for target in panel.get("targets", [])):
        query = re.sub(r"\$\w+", lambda variable: variables[variable[0]], target["expr"])
        found[query] = re.findall(r"{{(\w+)}}", target["legendFormat"])
    return found


def of_rules():
    return {r["expr"]: re.findall(r"\$labels\.(\w+)", str(r.get("annotations"))) for r in rules()}


def unknown_names(query, shown, prometheus):
    """Its metrics that Prometheus lacks, with their exact matchers, and the labels they lack."""
    grouping = r"\bby \(([^)]*)\)"
    grouped = set(re.findall(r"\w+", " ".join(re.findall(grouping, query))))
    unknown = set(shown) - grouped if grouped else set()
    bare = re.sub(rf"\w+ {grouping}|\w+\(|\[\w+\]", " ", query)  # No functions or ranges.
    for metric, matchers in re.findall(r"\b([a-z][\w:]*)(?:{([^}]*)})?", bare):
        if metric in _OPERATORS:
            continue
        selector = metric + "{" + ",".join(re.findall(r'\w+="[^"]*"', matchers)) + "}"
        if series := prometheus.query(selector):
            used = {*grouped, *shown, *re.findall(r"(\w+)[=!]", matchers)}
            unknown |= used.difference(*(labels for labels, _ in series))
        else:
            unknown.add(selector)
    return unknown
