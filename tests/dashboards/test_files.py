"""The files of dashboards/. tests/cluster/test_nodes.py runs their queries."""

import runpy

from outrider_services.gateway.metrics.definitions import DEFINITIONS
from tests.dashboards.queries import FOLDER
from tests.tools import ROOT


def test_the_dashboards_are_what_the_builder_writes():
    builder = runpy.run_path(FOLDER / "build.py")
    built = {name: builder["board"](name, rows) for name, rows in builder["BOARDS"].items()}
    assert built == {file.stem: file.read_text() for file in FOLDER.glob("*.json")}, "run make dashboards"


def test_each_metric_is_documented():
    text = (ROOT / "docs" / "monitoring.md").read_text()
    definitions = [definition for role in DEFINITIONS.values() for definition in role]
    names = {definition.name + "_total" * (definition.kind == "counter") for definition in definitions}
    assert [name for name in names if f"`{name}`" not in text] == []
