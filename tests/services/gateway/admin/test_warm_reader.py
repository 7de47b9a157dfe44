"""The process that reads an upload, and the rows that it gives, with no model."""

import asyncio
import json
import subprocess
import sys
import tracemalloc

import psutil
import pytest

from outrider_learning.config import Storage
from outrider_learning.deployment.record import DeploymentRecord
from outrider_learning.errors import Conflict
from outrider_services.gateway.admin.schemas import MAX_WARM_ROWS, WarmQuery
from outrider_services.gateway.admin.state import LearningState
from outrider_services.gateway.admission import Admission
from outrider_services.gateway.auth import Access
from outrider_services.gateway.errors import ApiError
from outrider_services.gateway.generation.intake import Intake
from outrider_services.gateway.metrics.requests import RequestMetrics
from outrider_services.gateway.warming import upload
from outrider_services.gateway.warming.purge_watch import PurgeWatch
from outrider_services.gateway.warming.runner import Plan, RowRunner
from outrider_services.gateway.warming.upload import MAX_UPLOAD_BYTES, UploadedRow, read_upload

QUERY = WarmQuery(tenant="in", name="rows.txt")
ENDLESS = "import signal; signal.pause()"


def count_readers():
    children = [child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE]
    return sum(ENDLESS in child.cmdline() for child in children)


@pytest.mark.parametrize("cause", ["client", "purge", "time"])
def test_the_reader_ends_with_its_upload(cause, tmp_path, monkeypatch):
    monkeypatch.setattr(upload, "_READER", (sys.executable, "-IS", "-c", ENDLESS))
    monkeypatch.setattr(upload, "_TIMEOUT_S", 0.1 if cause == "time" else 3600)
    state = LearningState(Storage(tmp_path, "target", "draft"))

    async def run():
        reading = asyncio.create_task(PurgeWatch(state, "in", 1.0).run(read_upload(bytearray(1 << 20), QUERY)))
        while cause != "time" and not count_readers():
            await asyncio.sleep(0.01)
        if cause == "client":
            reading.cancel()
        if cause == "purge":
            state.deployment.add(DeploymentRecord(purges={"in": 2.0}))
        await reading

    with pytest.raises({"client": asyncio.CancelledError, "purge": Conflict, "time": ApiError}[cause]):
        asyncio.run(run())  # it also waits for the thread that waits for the reader
    assert count_readers() == 0


def test_a_reader_that_is_killed_is_named_as_the_cause(monkeypatch):
    monkeypatch.setattr(upload, "_READER", ("sh", "-c", "kill -9 $$"))
    with pytest.raises(ApiError, match=r"the process that read rows\.txt was killed by signal 9"):
        asyncio.run(read_upload(bytearray(1 << 20), QUERY))


@pytest.mark.full
def test_a_fault_in_the_reader_is_logged_without_its_message():
    result = subprocess.run(upload._READER, input='{"a secret": 1}\n', capture_output=True, text=True)
    assert (result.returncode, result.stderr.splitlines()[-1]) == (1, "TypeError") and "secret" not in result.stderr


@pytest.mark.full
def test_the_largest_file_is_held_about_once_in_any_script():
    prompt = "я" * 830
    content = bytearray(f"{prompt}\n".encode() * MAX_WARM_ROWS)
    assert 0.98 * MAX_UPLOAD_BYTES < len(content) <= MAX_UPLOAD_BYTES

    async def read():
        return (await read_upload(content, QUERY)).rows, tracemalloc.get_traced_memory()[1]

    tracemalloc.start()
    try:
        rows, peak = asyncio.run(read())
    finally:
        tracemalloc.stop()
    assert [row.line for row in rows] == list(range(1, MAX_WARM_ROWS + 1))
    assert json.loads(rows[-1].body)["messages"][0]["content"] == prompt
    assert not content and peak < 1.3 * MAX_UPLOAD_BYTES


@pytest.mark.full
def test_a_row_keeps_every_character():
    prompts = ["a\u2028\x85\r\nb", "\\\ud800", "\U0001f600"]
    content = "\n".join(json.dumps({"prompt": prompt}) for prompt in prompts).encode()
    rows = asyncio.run(read_upload(bytearray(content), QUERY)).rows
    assert [json.loads(row.body)["prompt"] for row in rows] == prompts


def plan_of(num_rows):
    rows = [UploadedRow(line, False, b'{"prompt": "a", "temperature": "hot"}') for line in range(num_rows)]
    return Plan(QUERY, rows, 1.8e9, None)


def test_rows_are_dated_in_order_and_never_after_the_upload_began():
    plan = plan_of(MAX_WARM_ROWS)
    dates = list(map(plan.date_row, range(MAX_WARM_ROWS)))
    assert dates == sorted(set(dates)) and dates[-1] == plan.arrived


def test_a_file_of_bad_rows_does_not_hold_the_event_loop():
    intake = Intake(["model"], {}, Access(), RequestMetrics("test"), strict_fields=False)
    runner, counts = RowRunner(plan_of(100), intake, None, Admission(16)), set()

    async def run():
        running = asyncio.create_task(runner.run())
        while not running.done():
            await asyncio.sleep(0)
            counts.add(runner.report()["failed"])

    asyncio.run(run())
    assert max(counts) == 100 and len(counts) > 5
