"""Uploading prompts from the console, in a browser."""

import pytest
from selenium.webdriver import Keys

from outrider_learning.config import Storage
from outrider_learning.log.record import decode
from outrider_learning.log.sqlite import SqliteLog
from outrider_learning.registry.registry import Registry
from outrider_services.gateway.auth import ApiKey
from tests.browser import MARKUP, PHONE, visiting
from tests.services.rig import serving, wait_until, with_keys

NAME = "a&b <img src=x onerror=alert(1)>.csv"


@pytest.fixture(scope="module")
def server(target, tmp_path_factory):
    keys = [ApiKey("first", "key-1", True), ApiKey("second", "key-2", True), ApiKey("silent", "key-3")]
    storage = Storage(tmp_path_factory.mktemp("state"), "target", "draft")
    with serving(target, target, with_keys(keys), storage=storage) as rig:
        rig.storage, rig.log = storage, SqliteLog(storage)
        yield rig


@pytest.fixture
def page(browser, server):
    server.engine.requests.clear()
    Registry(server.storage).update(lambda state: state.jobs.clear())
    with visiting(browser, server.url, PHONE, "dark") as page:
        page.enter_key("#admin-key", server.admin_key)
        yield page


def submit(page, path, content):
    path.write_text(content)
    page.find("#warm-file").send_keys(str(path))
    page.find("#warm-tenant").send_keys("second")
    page.fill("#warm-max_tokens", "2" + Keys.ENTER)


def take_records(server):
    records = [decode(payload) for payload in server.log.read()]
    server.log.commit()
    return records


def jobs_of(server):
    return server.http.get("/admin/jobs").json()["jobs"]


def test_an_upload_is_logged_as_the_chosen_tenants_and_gets_a_job(page, server, tmp_path):
    page.fill("#warm-domain", "sql")
    assert page.read("#warm-tenant option", "element.value") == ["", "first", "second"]
    submit(page, tmp_path / NAME, f"id;prompt;n\r\n1;Café;2\r\n2;{'x' * 600};1\r\n3;Tea;1\r\n")
    page.wait_for("#warm-outcome", "Queued")
    [job], records = jobs_of(server), take_records(server)
    assert [(record.tenant, record.trace.domain) for record in records] == [("second", "sql")] * 2
    assert any("Café".encode() in bytes(token for token in one.trace.tokens.tolist() if token < 256) for one in records)
    assert (job["state"], page.read("#warm-outcome")) == ("queued", [f"Queued {job['id']} (model/sql)."])
    assert page.read("#warm-counts") == ["Ran 2 of 3 prompts. 1 failed."]
    warning, failure = page.read("#warm-notes li")
    assert warning.startswith(f"{NAME}, line 2: ") and failure.startswith("Line 3: the context holds 512")
    assert page.read("#warm img") == page.overflowing() == []


def test_a_bad_file_is_named_with_its_line_and_nothing_runs(page, server, tmp_path):
    submit(page, tmp_path / NAME, f"prompt\tmax_tokens\nfine\t1\nbad\t{MARKUP}\n")
    page.wait_for("#warm-error", f'{NAME}, line 3: "max_tokens" is \'<img src=x')
    assert page.read("#warm img") == page.overflowing() == server.engine.requests == jobs_of(server) == []
    (tmp_path / NAME).unlink()
    page.click("#warm-start")
    page.wait_for("#warm-error", "Choose it again")


@pytest.mark.full
def test_an_upload_is_cancelled_and_continued_by_keyboard_and_a_reload_cancels_it(page, server, tmp_path):
    with server.holding():
        submit(page, tmp_path / "rows.txt", "\n".join(f"Prompt {number}" for number in range(20)))
        page.wait_for("#warm-counts", "Ran 0 of 20")
        wait_until(lambda: server.num_in_engine() == 16)
        page.find("#warm-cancel").send_keys(Keys.ENTER)
        page.wait_for("#warm-outcome", "Cancelled. 20 prompts left")
        wait_until(lambda: server.num_in_engine() == 0)
    assert jobs_of(server) == take_records(server) == []
    page.press(Keys.ENTER)
    page.wait_for("#warm-outcome", "Queued")
    assert len(take_records(server)) == 20
    with server.holding():
        page.click("#warm-start")
        wait_until(lambda: server.num_in_engine() == 16)
        page.reload()
        wait_until(lambda: server.num_in_engine() == 0)
