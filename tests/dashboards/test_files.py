"""The files of dashboards/. tests/cluster/test_nodes.py runs their queries."""

import re
import runpy

from outrider_services.gateway.metrics.definitions import DEFINITIONS
from tests.dashboards.queries import FOLDER, all_queries
from tests.tools import ROOT


def test_the_dashboards_are_what_the_builder_writes():
    builder = runpy.run_path(FOLDER / "build.py")
    built = {name: builder["board"](name, rows) for name, rows in builder["BOARDS"].items()}
    assert built == {file.stem: file.read_text() for file in FOLDER.glob("*.json")}, "run make dashboards"


def test_no_link_or_annotation_is_put_away_in_a_menu():
    assert [file.name for file in FOLDER.glob("*.json") if "inControlsMenu" in file.read_text()] == []


def test_no_query_counts_the_registrys_figures_once_for_each_gateway():
    names = "|".join(definition.name for definition in DEFINITIONS["learning"])
    series = rf"outrider_({names})(_total)?\{{"
    # Taken by max or min, or only tested for.
    counted_once = rf"((max|min)( by \([^)]*\) )?\((min_over_time\()?|and on \(registry\) |or 0 \* \(){series}"
    queries = all_queries("outrider").items()
    assert [name for name, query in queries if re.search(series, re.sub(counted_once, "", query))] == []


def test_each_metric_is_documented():
    text = (ROOT / "docs" / "monitoring.md").read_text()
    definitions = [definition for role in DEFINITIONS.values() for definition in role]
    names = {definition.name + "_total" * (definition.kind == "counter") for definition in definitions}
    assert [name for name in names if f"`{name}`" not in text] == []
