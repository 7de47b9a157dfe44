"""The status page, in Chromium."""

import re
import time
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
from playwright.sync_api import expect, sync_playwright

from outrider_learning.config import Storage
from outrider_learning.registry.drafts import Comparison, Version
from outrider_learning.registry.registry import Registry
from outrider_services.access import ApiKey
from tests.services.api.rig import serving, with_keys
from tests.tools import find

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find("chromium"))


@contextmanager
def visiting(browser, rig):
    """Fails on a script error, or a request to another host."""
    with browser.new_page() as page:
        errors, urls = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(rig.url)
        yield page
        assert errors == []
        assert all(url.startswith(rig.url) for url in urls)


def test_the_playground_colours_the_accepted_guesses_and_the_charts_mark_a_swap(browser, target, noisy_draft, tmp_path):
    storage = Storage(tmp_path, "target", "draft")
    with serving(target, noisy_draft, storage=storage) as rig, visiting(browser, rig) as page:
        expect(page.locator("#active")).to_have_text("base")
        add_request = rig.engine.add_request
        rig.engine.add_request = lambda tokens, params, **options: add_request(
            tokens, replace(params, speculation=3, ignore_eos=True), **options
        )
        page.fill("#max-tokens", "60")
        page.click("#send")
        expect(page.locator("#summary")).to_contain_text("60 tokens in")
        status = rig.replica("target")
        assert page.locator("#reply span").count() == 60
        assert page.locator("#reply .accepted").count() == status["accepted"] > 0
        assert rig.engine.requests[-1][1].store is False
        expect(page.locator("#acceptance-chart .series")).to_have_attribute("d", re.compile("M"))

        scores = Comparison(acceptance=0.8, parent_acceptance=0.7, standard_error=0.01, prompts=9, tokens=99)
        version = Version(
            version="v1", parent="base", created=time.time(), checksum="", tenants=[], data_until=0, held_out=scores
        )
        Registry(storage).update(lambda state: state.drafts.promote(version))
        expect(page.locator("#speed-chart text.swap")).to_have_text("v1")
        expect(page.locator("#versions tr").nth(1)).to_contain_text("80.0% vs 70.0%")
        expect(page.locator("#problems")).to_contain_text("v1")  # it has no checkpoint


def test_it_asks_for_keys_and_text_stays_text(browser, target, tmp_path):
    storage = Storage(tmp_path, "target", "draft")
    access = with_keys([ApiKey("user", "user-key")], "admin-key")
    Registry(storage).update(lambda state: state.request_job("manual").end("failed", MARKUP))
    with serving(target, target, access, storage=storage) as rig, visiting(browser, rig) as page:
        expect(page.locator("#problems")).to_have_text("Enter the admin key.")
        page.fill("#admin-key", "admin-key")
        expect(page.locator("#jobs")).to_contain_text(MARKUP)
        page.click("#send")
        expect(page.locator("#summary")).to_have_text("Enter the API key.")
        page.fill("#api-key", "user-key")

        def draw(self, logits, tokens, guessed):
            """The model is made to say the markup, one token a byte."""
            return MARKUP.encode()[len(tokens) + len(guessed) - self.num_prompt_tokens]

        page.fill("#max-tokens", str(len(MARKUP)))
        with mock.patch("outrider.sampling.Sampler.draw", draw):
            page.click("#send")
            expect(page.locator("#reply")).to_have_text(MARKUP)
        assert (page.locator("img, main section:not(.figures) b").count(), page.title()) == (0, "Outrider")
