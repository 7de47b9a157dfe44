"""The files of dashboards/. tests/cluster/test_nodes.py runs their queries."""

import runpy

import yaml

from outrider_services.metrics.definitions import DEFINITIONS
from tests.dashboards.queries import ALERTS, FOLDER
from tests.tools import ROOT, output_of


def test_the_dashboards_are_what_the_builder_writes():
    builder = runpy.run_path(FOLDER / "build.py")
    built = {name: builder["board"](name, rows) for name, rows in builder["BOARDS"].items()}
    assert built == {file.stem: file.read_text() for file in FOLDER.glob("*.json")}, "run make dashboards"


def test_each_alert_passes_its_promtool_test_and_has_a_runbook_entry():
    assert "SUCCESS" in output_of("promtool", "test", "rules", FOLDER / "alerts_test.yaml")
    cases = yaml.safe_load((FOLDER / "alerts_test.yaml").read_text())["tests"]
    fired = {check["alertname"] for case in cases for check in case["alert_rule_test"] if check.get("exp_alerts")}
    assert fired == {alert["alert"] for alert in ALERTS}
    runbook = (ROOT / "docs" / "runbook.md").read_text()
    assert [name for name in fired if f"### {name}\n" not in runbook] == []


def test_each_metric_is_documented():
    text = (ROOT / "docs" / "monitoring.md").read_text()
    definitions = [definition for role in DEFINITIONS.values() for definition in role]
    names = {definition.name + "_total" * (definition.kind == "counter") for definition in definitions}
    assert [name for name in names if f"`{name}`" not in text] == []
