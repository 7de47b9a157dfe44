"""The page at /docs, in a browser."""

import subprocess

import pytest
from selenium.webdriver import Keys

from outrider_services.gateway.auth import ApiKey
from tests.browser import DESKTOP, PHONE, visiting
from tests.services.rig import serving, with_keys
from tests.tools import shell_environment


@pytest.mark.parametrize(
    ("path", "size", "scheme"),
    [("/docs", PHONE, "dark"), pytest.param("/docs/", DESKTOP, "light", marks=pytest.mark.full)],
)
def test_it_works_by_keyboard_and_nothing_is_clipped(browser, rig, path, size, scheme):
    with visiting(browser, rig.url + path, size, scheme) as page:
        assert page.read("#console", "element.href") == [f"{rig.url}/"]
        page.find(".route[open] .body > summary").send_keys(Keys.ENTER)
        page.press(Keys.TAB, Keys.ENTER)  # the type of `messages`
        page.wait_for("#Message[open]:focus-within", "Who wrote the message.")
        assert "Authorization: Bearer KEY" in page.read("main > section p code")
        page.read("details", "element.open = true")
        assert page.read("html", "element.scrollWidth - element.clientWidth") == [0]
        assert not any(page.read("dt, dd, pre, summary", "element.scrollWidth > element.clientWidth"))


@pytest.mark.full
def test_each_example_works_as_it_is_shown(browser, target):
    access = with_keys([ApiKey("default", "api-key", learn=True), ApiKey("example", "other-key")], "admin-key")
    environment = shell_environment() | {"OUTRIDER_API_KEY": "api-key", "OUTRIDER_ADMIN_KEY": "admin-key"}
    with serving(target, target, access) as rig, visiting(browser, f"{rig.url}/docs") as page:
        statuses = {}
        for command in page.read(".route pre"):
            assert command.split()[1].strip("'").startswith(f"{rig.url}/")
            arguments = ["/bin/sh", "-c", command + " --noproxy '*' -so /dev/null -w '%{http_code}'"]
            result = subprocess.run(arguments, env=environment, capture_output=True, text=True, check=True)
            statuses.setdefault(result.stdout, set()).add(command.split()[1].removeprefix(rig.url))
    assert statuses.pop("200") >= {"/v1/chat/completions", "/v1/responses", "/v1/messages", "/admin/jobs"}
    # This server has no learned version to roll back, and no such store.
    assert statuses == {"409": {"/admin/drafts/rollback"}, "404": {"/admin/forget"}}
