"""The status page, in Firefox."""

import os
import time
from contextlib import contextmanager, suppress
from dataclasses import replace
from unittest import mock

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from outrider_learning.config import Storage
from outrider_learning.registry.drafts import Comparison, Version
from outrider_learning.registry.registry import Registry
from outrider_services.gateway.auth import ApiKey
from tests.services.gains import measure
from tests.services.rig import serving, wait_until, with_keys
from tests.tools import find, installed
from tests.watchdog import watch

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    """It can look up no name, so it reaches only this machine."""
    folder, home = installed("firefox"), tmp_path_factory.mktemp("home")
    options = webdriver.FirefoxOptions()
    options.binary_location = str(next(folder.glob("bin/Firefox*/**/firefox")))
    options.enable_bidi = True
    options.add_argument("--headless")
    for name, value in {"network.dns.disabled": True, "network.trr.mode": 5, "network.proxy.type": 0}.items():
        options.set_preference(name, value)
    environment = os.environ | {"LD_LIBRARY_PATH": str(folder / "lib"), "HOME": str(home)}
    service = webdriver.FirefoxService(find("geckodriver"), env=environment, popen_kw={"start_new_session": True})
    with webdriver.Firefox(options, service) as browser:
        watch(service.process.pid)
        yield browser


class Page:
    def __init__(self, browser):
        self.browser = browser

    def read(self, selector, expression="element.textContent"):
        """Of every match, in one call, since the page replaces its elements as it refreshes."""
        script = f"return [...document.querySelectorAll(arguments[0])].map(element => {expression})"
        return self.browser.execute_script(script, selector)

    def wait_for(self, selector, is_wanted, **options):
        with suppress(AssertionError):
            return wait_until(lambda: any(map(is_wanted, self.read(selector, **options))))
        pytest.fail(f"{selector} holds {self.read(selector, **options)}")

    def fill(self, selector, text):
        field = self.browser.find_element(By.CSS_SELECTOR, selector)
        wait_until(field.is_displayed)
        field.clear()
        field.send_keys(text)

    def click(self, selector):
        button = self.browser.find_element(By.CSS_SELECTOR, selector)
        wait_until(button.is_enabled)
        button.click()


@contextmanager
def visiting(browser, rig):
    """Fails on a script error, or a request to another host."""
    errors = []
    handler = browser.script.add_javascript_error_handler(lambda error: errors.append(error.text))
    try:
        browser.get(rig.url)
        browser.execute_script("performance.setResourceTimingBufferSize(100000)")
        yield Page(browser)
        urls = browser.execute_script("return performance.getEntriesByType('resource').map(entry => entry.name)")
        assert errors == []
        assert urls and all(url.startswith(rig.url) for url in urls)
    finally:
        browser.script.remove_javascript_error_handler(handler)
        browser.get("about:blank")


def test_the_playground_colours_the_accepted_draft_tokens_and_the_charts_mark_a_swap(
    browser, target, noisy_draft, tmp_path
):
    storage = Storage(tmp_path, "target", "draft")
    with serving(target, noisy_draft, storage=storage) as rig, visiting(browser, rig) as page:
        page.wait_for("#active", lambda text: text == "base")
        add_request = rig.engine.add_request
        rig.engine.add_request = lambda tokens, params, **options: add_request(
            tokens, replace(params, speculation=3, ignore_eos=True), **options
        )
        page.fill("#max-tokens", "60")
        page.click("#send")
        page.wait_for("#summary", lambda text: "60 tokens in" in text)
        status = rig.replica("target")
        assert len(page.read("#reply span")) == 60
        assert len(page.read("#reply .accepted")) == status["accepted"] > 0
        assert rig.engine.requests[-1][1].store is False
        page.wait_for("#acceptance-chart .series", lambda path: "M" in path, expression="element.getAttribute('d')")

        scores = Comparison(acceptance=0.8, parent_acceptance=0.7, standard_error=0.01, prompts=9, tokens=99)
        scores.speed, scores.speed_interval = 1.1, (1.05, 1.2)
        version = Version(
            version="v1", parent="base", created=time.time(), checksum="", tenants=[], data_until=0, held_out=scores
        )
        page.wait_for("#gain-note", lambda text: "nothing has been measured" in text)
        Registry(storage).update(lambda state: (state.drafts.promote(version), measure(state)))
        page.wait_for("#speed-chart text.swap", lambda text: text == "v1")
        page.wait_for("#versions tr", lambda text: "v1" in text and "80.0% vs 70.0%1.10" in text)
        page.wait_for(".figures div", lambda text: text.startswith("1.40") and "1.50), in a replay of 40" in text)
        page.wait_for("#problems", lambda text: "v1" in text)  # it has no checkpoint


def test_it_asks_for_keys_and_text_stays_text(browser, target, tmp_path):
    storage = Storage(tmp_path, "target", "draft")
    access = with_keys([ApiKey("user", "user-key")], "admin-key")
    Registry(storage).update(lambda state: state.request_job("manual").end("failed", MARKUP))
    with serving(target, target, access, storage=storage) as rig, visiting(browser, rig) as page:
        page.wait_for("#problems", lambda text: text == "Enter the admin key.")
        page.fill("#admin-key", "admin-key")
        page.wait_for("#jobs", lambda text: MARKUP in text)
        page.click("#send")
        page.wait_for("#summary", lambda text: text == "Enter the API key.")
        page.fill("#api-key", "user-key")

        def draw(self, logits, tokens, drafted):
            """The model is made to say the markup, one token a byte."""
            return MARKUP.encode()[len(tokens) + len(drafted) - self.num_prompt_tokens]

        page.fill("#max-tokens", str(len(MARKUP)))
        with mock.patch("outrider.sampling.sampler.Sampler.draw", draw):
            page.click("#send")
            page.wait_for("#reply", lambda text: text == MARKUP)
        assert (page.read("img, main section:not(.figures) b"), browser.title) == ([], "Outrider")
