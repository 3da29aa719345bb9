import re
from pathlib import Path

from tests.deploy.files import DEPLOY, MONITORING, ROOT, read, rules, run
from tests.processes import tool

STORIES = Path(__file__).with_name("alerts.yaml")
ALERTS = {rule["alert"] for rule in rules() if "alert" in rule}


def test_promtool_accepts_the_rules_and_the_config_for_compose():
    run(tool("promtool"), "check", "rules", MONITORING / "rules.yaml")
    run(tool("promtool"), "check", "config", DEPLOY / "compose/prometheus.yaml")


def test_every_alert_fires_when_it_should_and_only_then():
    run(tool("promtool"), "test", "rules", STORIES)
    checks = [c for story in read(STORIES)["tests"] for c in story.get("alert_rule_test", [])]
    assert {check["alertname"] for check in checks if check.get("exp_alerts")} == ALERTS
    assert {check["alertname"] for check in checks if not check.get("exp_alerts")} == ALERTS


def test_every_alert_has_its_section_in_the_manual():
    manual = (ROOT / "docs/operations.md").read_text()
    assert set(re.findall(r"^### (Warmlane\w+)$", manual, re.MULTILINE)) == ALERTS
