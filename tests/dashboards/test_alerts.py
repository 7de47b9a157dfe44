"""The alert rules, by the cases of alerts_test.yaml."""

import yaml

from tests.dashboards.queries import ALERTS, FOLDER
from tests.tools import ROOT, promtool


def test_each_alert_has_a_case_that_fires_one_that_does_not_and_a_runbook_entry():
    cases = yaml.safe_load((FOLDER / "alerts_test.yaml").read_text())["tests"]
    checks = {(check["alertname"], "exp_alerts" in check) for case in cases for check in case["alert_rule_test"]}
    names = [alert["alert"] for alert in ALERTS]
    assert checks == {(name, fires) for name in names for fires in (False, True)}
    runbook = (ROOT / "docs" / "runbook.md").read_text()
    assert [name for name in names if f"### {name}\n" not in runbook] == []


def test_the_alerts_fire_when_their_cases_say_and_not_before():
    promtool("test", "rules", FOLDER / "alerts_test.yaml")
