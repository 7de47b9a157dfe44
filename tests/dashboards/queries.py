"""Every query of the dashboards and the alerts."""

import json
import re

import yaml

from tests.tools import ROOT

FOLDER = ROOT / "dashboards"
ALERTS = yaml.safe_load((FOLDER / "alerts.yaml").read_text())["groups"][0]["rules"]


def all_queries(job):
    """By name. An alert is changed to yield a value while all is well."""
    queries = {
        alert["alert"]: re.sub(r"(==|<|>) ([\d.]+)$", r"\1 bool \2", alert["expr"]).removeprefix("absent")
        for alert in ALERTS
    }
    for file in FOLDER.glob("*.json"):
        board = json.loads(file.read_text())
        queries |= {f"{file.stem}: {entry['name']}": entry["expr"] for entry in board["annotations"]["list"]}
        for panel in board["panels"]:
            queries |= {
                f"{file.stem}: {panel['id']} {panel['title']} {target['refId']}": target["expr"]
                for target in panel.get("targets", ())
            }
    return {
        name: query.replace('=~".*outrider.*"', '="$job"').replace("$job", job).replace("$__rate_interval", "1m")
        for name, query in queries.items()
    }
