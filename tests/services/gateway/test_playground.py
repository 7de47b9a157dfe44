"""The console's playground, in a browser."""

import shutil
from dataclasses import replace

import pytest
from selenium.webdriver import Keys

from outrider_learning.config import Storage
from outrider_learning.registry.registry import Registry
from outrider_services.gateway.auth import ApiKey
from tests.browser import MARKUP, PHONE, visiting
from tests.learning.rig import publish
from tests.services.gateway.chat import templates
from tests.services.rig import serving, wait_until, with_keys
from tests.services.scripted import force_reply, prompt_of

LETTERS = list(b"abcdefghijklmnop")


def fix_chains(rig, monkeypatch):
    """The controller's choices depend on timing, so a chain of 3 takes their place. Returns the options as sent."""
    add, sent = rig.engine.add_request, []

    def add_request(tokens, params, **options):
        sent.append(params)
        asked = {} if params.speculation == "auto" else params.speculation
        speculation = asked if asked == "off" else asked | {"length": 3}
        return add(tokens, replace(params, speculation=speculation, allowed_token_ids=LETTERS), **options)

    monkeypatch.setattr(rig.engine, "add_request", add_request)
    return sent


def hold_after(rig, monkeypatch, num_tokens):
    step, end = rig.engine.step, rig.engine.num_tokens + num_tokens

    def step_until_the_end():
        rig.engine.held = rig.engine.num_tokens >= end
        return step()

    monkeypatch.setattr(rig.engine, "held", False)  # so that it is put back
    monkeypatch.setattr(rig.engine, "step", step_until_the_end)


def ask(page, text="", limit=None, button="send", outcome="Finished."):
    if limit:
        page.fill("#playground-limit", str(limit))
    if text:
        page.fill("#playground-message", text)
    page.click(f"#playground-{button}")
    page.wait_for("#playground-status", outcome)


def marked(page):
    """Of each reply."""
    return page.read(".reply", "[...element.querySelectorAll('mark')].map(mark => mark.textContent).join('')")


def test_it_compares_fairly_and_holds_a_conversation(browser, target, wrong_draft, tmp_path, monkeypatch):
    storage = Storage(tmp_path, "target", "draft")
    publish(Registry(storage), target)
    with serving(target, wrong_draft, storage=storage) as rig, visiting(browser, rig.url, PHONE, "dark") as page:
        wait_until(lambda: rig.replica("target")["draft_version"] == "v1")
        sent = fix_chains(rig, monkeypatch)
        page.fill("#playground-temperature", "0.2")
        ask(page, MARKUP, 13, "compare")
        assert [params.speculation for params in sent] == ["off", {"version": "base"}, "auto"]
        assert len({params.seed for params in sent}) == 1 and len({params.cache_salt for params in sent}) == 3
        assert {(params.store, params.temperature) for params in sent} == {(False, 0.2)}
        status = rig.replica("target")
        assert status["prefix_cache_hits"] == 0 and status["accepted"] == len("".join(marked(page)))
        [text] = set(page.read(".reply .content"))
        assert page.read(".reply h3") == ["Speculation off", "Base draft", "Learned draft v1"]
        assert marked(page)[::2] == ["", text[1:4] + text[5:8] + text[9:12]]
        assert page.read(".reply .counts")[::2] == ["13 tokens in 13 steps.", "13 tokens in 4 steps."]
        assert page.read(".reply .drafts")[::2] == ["No draft tokens.", "9 of 9 draft tokens accepted."]
        assert "3.25 tokens a step" in page.read(".speeds")[2] and "tokens a second" in page.read(".speeds")[0]
        assert page.read(".reply .cut") == ["Cut at the limit of 13 tokens."] * 3
        assert page.read(".verdict")[0].startswith("All three texts are the same.")
        assert set(page.read(".reply mark", "getComputedStyle(element).textDecorationLine")) == {"underline"}
        assert (page.read(".question"), page.overflowing()) == ([MARKUP], [])

        page.fill("#playground-limit", "1")
        page.fill("#playground-message", "Go on" + Keys.ENTER)
        page.wait_for(".counts", lambda counts: counts == "1 token in 1 step.")
        assert f"{MARKUP}<|end|><|start|>assistant\n{text}<|end|><|start|>user\nGo on" in prompt_of(rig)
        assert page.read(".question") == [MARKUP, "Go on"]
        page.click("#playground-clear")
        ask(page, "Anew")
        assert prompt_of(rig).startswith("<|start|>user\nAnew") and page.read(".question") == ["Anew"]


def test_stop_works_with_empty_fields_and_ends_the_comparison(browser, rig, monkeypatch):
    sent = fix_chains(rig, monkeypatch)
    hold_after(rig, monkeypatch, 3)
    with visiting(browser, rig.url) as page:
        page.click("#playground-compare")
        page.wait_for(".reply .content", lambda text: len(text) == 3)
        page.fill("#playground-limit", "")
        page.find("#playground-stop").send_keys(Keys.SPACE)
        page.wait_for("#playground-status", "Stopped.")
        assert page.read(".reply footer") == ["Stopped.", "Not run.", "Not run."]
        wait_until(lambda: rig.num_in_engine() == 0)

        page.fill("#playground-limit", "5")
        page.fill("#playground-message", "Next" + Keys.ENTER)  # whose first token never comes
        wait_until(lambda: len(sent) == 2)
        assert f"assistant\n{page.read('.reply .content')[0]}<|end|>" in prompt_of(rig)
        page.press(Keys.ESCAPE)
        page.wait_for("#playground-message", "Next", expression="element.value")
        assert len(page.read(".turn")) == 1
        wait_until(lambda: rig.num_in_engine() == 0)


@pytest.mark.full
def test_it_says_when_nothing_is_learned_and_when_the_texts_differ(browser, rig, monkeypatch):
    texts = iter(["One", "One", "One", "Two"])
    force_reply(rig, monkeypatch, lambda prompt: next(texts))
    with visiting(browser, rig.url) as page:
        ask(page, button="compare")
        assert page.read(".reply footer")[2].startswith("The base draft serves this request.")
        assert page.read(".verdict")[0].startswith("Both texts are the same.")
        assert page.read(".reply .cut") == ["", ""]
        ask(page, "Again", button="compare")
        assert page.read(".verdict")[1].startswith("The texts differ")


@pytest.mark.full
def test_keys_adapters_and_a_server_with_no_draft(browser, target, adapters):
    access, name = with_keys([ApiKey("user", "user-key")]), "<b>sql</b>" + "-long" * 30
    with (
        serving(target, None, access, names=("tiny", "alias"), lora_modules={name: adapters["sql"]}) as rig,
        visiting(browser, rig.url, PHONE) as page,
    ):
        ask(page, limit=4, outcome="Enter the API key.")
        for key in "other", "user\N{EN DASH}key":
            page.enter_key("#playground-key", key)
            ask(page, outcome="The API key is wrong.")
        page.enter_key("#playground-key", "user-key")
        page.find("#playground-model").send_keys(Keys.DOWN)
        assert page.read("#playground-model option") == ["tiny", f"{name} (adapter)"]
        ask(page, button="compare")
        assert [params.lora for _, params, _ in rig.engine.requests] == [name] * 2
        assert page.read(".reply h3")[1] == "Lookup, with no draft"
        assert page.read(".reply footer")[2].startswith("This server has no draft")
        assert (page.read(".question"), page.overflowing()) == (["Why is the sky blue?"], [])
        ask(page, "More", 600, outcome="context")


@pytest.mark.full
def test_reasoning_is_shown_apart_and_the_models_text_stays_text(browser, target, monkeypatch):
    answer = f"{MARKUP} é😀"
    with serving(target, target, template=templates.HERMES) as rig, visiting(browser, rig.url) as page:
        force_reply(rig, monkeypatch, f"<think>think hi</think>{answer}")
        ask(page)
        assert page.read(".reply .text") == ["think hi", answer]
        assert page.read(".reasoning", "element.checkVisibility()") == [True]
        assert page.read("#playground img, #playground b") == [] and browser.title.endswith("Outrider")
        ask(page, "More")
        assert f"assistant\n{answer}<|end|>" in prompt_of(rig)


@pytest.mark.full
def test_a_model_with_no_chat_template_continues_the_text(browser, target, tmp_path, monkeypatch):
    folder = shutil.copytree(target, tmp_path / "plain")
    (folder / "chat_template.jinja").unlink()
    with serving(folder, target) as rig, visiting(browser, rig.url) as page:
        force_reply(rig, monkeypatch, " upon é😀")
        ask(page, "Once")
        assert page.read("#playground .plain", "element.checkVisibility()") == [True]
        ask(page, "Then")
        assert prompt_of(rig) == "Once upon é😀\nThen"
        assert page.read(".reply .content") == [" upon é😀"] * 2


@pytest.mark.full
@pytest.mark.parametrize("fault", ["engine", "connection"])
def test_a_reply_that_fails_midway_is_named_and_left_out(browser, target, monkeypatch, fault):
    with visiting(browser, "about:blank") as page:
        with serving(target, target) as rig:
            fix_chains(rig, monkeypatch)
            hold_after(rig, monkeypatch, 1)
            browser.get(rig.url)
            page.click("#playground-send")
            page.wait_for(".reply .content", bool)
            if fault == "engine":
                page.wait_for("#playground-status", "The server has sent nothing for 10 seconds.")
                rig.engine.broken = True
                page.wait_for(".reply .error", "The model stopped during this request")
        if fault == "connection":
            page.wait_for(".reply .error", "The connection broke before the reply ended.")
        assert page.read(".verdict") == ["This turn is left out of the conversation."]
        ask(page, outcome="The server has stopped")
