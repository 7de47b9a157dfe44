"""The cases of alerts_test.yaml. promtool is their usual runner, but conda-forge has only the Prometheus server."""

import json
import re
import threading
import time
from contextlib import suppress
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import httpx
import pytest
import yaml

from tests.dashboards.queries import ALERTS, FOLDER
from tests.ports import reserve_port
from tests.services.rig import wait_until
from tests.tools import ROOT, promtool, running

# This loader leaves every value as text, where another would read `0x60` as a number.
CASES = yaml.load((FOLDER / "alerts_test.yaml").read_text(), yaml.BaseLoader)["tests"]
START = int(time.time()) - 3 * 3600


def samples(index):
    """The case's series, a minute apart, under a job of its own. `a+bxn` is a, and then n steps of b."""
    assert CASES[index]["interval"] == "1m"
    for entry in CASES[index]["input_series"]:
        series = entry["series"].replace('job="outrider"', f'job="outrider-{index}"')
        runs = [re.fullmatch(r"(\d+)(?:\+(\d+))?x(\d+)", run) for run in entry["values"].removesuffix("stale").split()]
        values = [int(run[1]) + int(run[2] or 0) * step for run in runs for step in range(int(run[3]) + 1)]
        yield from (f"{series} {value} {(START + 60 * minute) * 1000}\n" for minute, value in enumerate(values))


def minutes(duration):
    return int(duration.removesuffix("m"))


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    """It has loaded the rules, and scraped every case's history at once."""
    folder, address = tmp_path_factory.mktemp("alerts"), f"127.0.0.1:{reserve_port()}"
    (folder / "metrics").write_text("".join(line for index in range(len(CASES)) for line in samples(index)))
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb", f"--web.listen-address={address}"]
    with (
        HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as files,
        httpx.Client(base_url=f"http://{address}/api/v1", timeout=60, trust_env=False) as http,
    ):
        threading.Thread(target=files.serve_forever, args=[0.02], daemon=True).start()
        job = {"job_name": "cases", "honor_labels": True, "scrape_interval": "2s"}
        job["static_configs"] = [{"targets": [f"127.0.0.1:{files.server_port}"]}]
        config = {"rule_files": [str(FOLDER / "alerts.yaml")], "scrape_configs": [job]}
        (folder / "prometheus.yml").write_text(json.dumps(config))

        def has_scraped():
            with suppress(httpx.TransportError, ValueError):
                return http.get("/query", params={"query": 'up{job="cases"} == 1'}).json()["data"]["result"]

        try:
            with running(folder, "prometheus", *flags):
                wait_until(has_scraped)
                yield http
        finally:
            files.shutdown()


@pytest.mark.parametrize("index", range(len(CASES)), ids=[case["alert_rule_test"][0]["alertname"] for case in CASES])
def test_an_alert_fires_when_its_case_says_and_not_before(prometheus, index):
    rules = {rule["name"]: rule for rule in prometheus.get("/rules").json()["data"]["groups"][0]["rules"]}
    for check in CASES[index]["alert_rule_test"]:
        rule, end = rules[check["alertname"]], START + 60 * minutes(check["eval_time"])
        span = {"query": rule["query"], "start": end - rule["duration"], "end": end, "step": 60}
        firing = [
            {
                "exp_labels": series["metric"] | {"job": "outrider"} | rule["labels"],
                "exp_annotations": rule["annotations"],
            }
            for series in prometheus.get("/query_range", params=span).json()["data"]["result"]
            if series["metric"]["job"] == f"outrider-{index}" and len(series["values"]) == rule["duration"] // 60 + 1
        ]
        assert firing == check.get("exp_alerts", [])


def test_each_alert_has_a_case_and_a_runbook_entry():
    fired = {check["alertname"] for case in CASES for check in case["alert_rule_test"] if check.get("exp_alerts")}
    assert fired == {alert["alert"] for alert in ALERTS}
    runbook = (ROOT / "docs" / "runbook.md").read_text()
    assert [name for name in fired if f"### {name}\n" not in runbook] == []


@pytest.mark.full
def test_promtool_agrees():
    promtool("test", "rules", FOLDER / "alerts_test.yaml")
