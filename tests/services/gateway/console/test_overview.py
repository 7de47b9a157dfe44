"""What the console says about a server: its health, its speed and what it has learned."""

# ruff: noqa: RUF001

import asyncio
import threading
from contextlib import ExitStack

import pytest

from outrider_learning.registry.backends import open_registry_backend
from outrider_services.gateway.auth import ApiKey
from tests.browser import MARKUP, PHONE, visiting
from tests.learning.rig import publish, version_of
from tests.services.gains import lease_of, measure
from tests.services.gateway.console.rig import end_job, refresh
from tests.services.rig import serving, wait_until, with_keys


def test_the_first_screen_answers_and_its_curves_survive_a_restart(browser, target, storage, registry):
    def charts():
        return page.read("#charts svg", "element.ariaLabel")

    with serving(target, target, storage=storage) as rig, visiting(browser, rig.url) as page:
        page.wait_for("#findings", "No trainer is running")
        page.wait_for("#gain", "Nothing has been measured yet.")
        assert page.read("#verdict, #speed .answer") == ["Serving, with problems", "Not known yet "]
        rig.complete(max_tokens=10, speculation="off")
        refresh(page)
        page.wait_for("#speed", "1.00× as fast as plain decodingEstimated from the 10 tokens decoded just now.")
        rig.complete(max_tokens=30, speculation={"length": 3})

        page.reload()
        page.wait_for("#speed", "Estimated from the 40 tokens decoded since the server started.")
        stats = rig.replica("target")["controller"]
        ratio = stats["plain_seconds"] / sum(stats["seconds"].values())
        page.wait_for("#speed .answer", f"{ratio:.2f}× as fast")

        for name, speed, over_base, requests in [("v1", 1.2, 1.2, 100), ("v2", 1.15, 1.4, 500)]:
            publish(registry, target)
            registry.update(lambda state, job=("promoted", speed, name): end_job(state, *job))
            registry.update(lambda state, gain=(over_base, requests): measure(state, *gain))
        registry.update(lambda state: end_job(state, "rejected", 0.99))
        refresh(page)
        page.wait_for("#job-gains", "rejected")
        drawn = charts()
        assert drawn[0] == "1.20× (1.15–1.30) after 100 requests; 1.40× (1.35–1.50) after 500 requests"
        assert [bar[:5] for bar in drawn[1].split("; ")] == ["1.20×", "1.15×", "0.99×"]

    with serving(target, target, storage=storage) as rig, visiting(browser, rig.url) as page:
        page.wait_for("#speed", "2.80× as fast as plain decodingPredicted for one request at a time")
        page.wait_for("#gain", "1.40× as fast as a new serverPlain decoding1.00×A new server2.00×After learning2.80×")
        assert charts() == drawn
        registry.update(lambda state: setattr(state, "paused", True))  # which is not the cause
        rig.http.post("/admin/drafts/rollback").raise_for_status()
        refresh(page)
        page.wait_for("#gain .answer", "1.40× as fast as a new server, with other drafts")
        assert page.read("#gain .warning") == ["This is out of date: other drafts serve now."]


def test_a_wrong_key_a_silent_server_and_a_stopped_one_are_named(browser, target, storage):
    access, thawed = with_keys([ApiKey("user", "user-key")], "admin-key"), threading.Event()

    async def freeze():
        thawed.wait()  # on the server's event loop

    with ExitStack() as server:
        rig = server.enter_context(serving(target, None, access, storage=storage))
        server.callback(thawed.set)
        with visiting(browser, rig.url) as page:
            for key in ("user-key", "admin\N{EN DASH}key", "ключ"):
                page.wait_for("#verdict", "Needs the admin key")
                page.enter_key("#admin-key", key)
                page.wait_for("#verdict", "Wrong admin key")
                page.click("#switch-key")
            page.enter_key("#admin-key", "admin-key")
            page.wait_for("#verdict", "Healthy")
            page.reload()
            page.wait_for("#verdict", "Healthy")
            assert browser.execute_script("return [localStorage.length, document.cookie]") == [0, ""]
            assert (browser.current_url, page.read(".stale")) == (f"{rig.url}/", [])

            longest_wait = "return import('./page/poll.js').then(poll => poll.PERIOD_S + poll.SILENCE_S)"
            assert browser.execute_script(longest_wait) < 10
            refresh(page)
            page.wait_for("#traffic dd", "0.0")
            rig.run(freeze())
            refresh(page)
            page.wait_for("#verdict", "Not answering")
            assert page.read("[data-source]:not(.stale)") == []
            page.wait_for("#speed h2", "Stale since")
            assert "Last status at" in page.read("#health h2")[0] and page.read("#traffic dd")[1] == "–"
            thawed.set()
            refresh(page)
            page.wait_for("#health:not(.stale) #verdict", "Healthy")
            server.close()
            page.wait_for("#health.stale #verdict", "Stopped")
            assert browser.title == "Stopped · Outrider"


@pytest.mark.full
def test_a_dead_target_and_a_damaged_registry_are_named(browser, target, storage):
    with serving(target, target, storage=storage, learn=False) as rig, visiting(browser, rig.url) as page:
        page.wait_for("#verdict", "Healthy")
        page.wait_for("#jobs", "This server runs with --no-learn")
        assert page.read("[data-key=start], [data-key=measure]", "element.ariaDisabled") == ["true", "true"]
        backend = open_registry_backend(storage)  # overwriting its file empties it first, and a poll may make a new one
        wait_until(lambda: backend.compare_and_set(backend.get(), b"not a registry"))
        page.wait_for("#findings", "The registry cannot be read")
        page.wait_for("#drafts h2", "Stale")
        assert page.read("#speed.stale") == []
        rig.engine.broken = True
        rig.http.post("/v1/completions", json={"prompt": "Once upon"})
        page.wait_for("#verdict", "Not serving")
        page.click("#switch-key")
        page.enter_key("#admin-key", "a wrong key")  # so that there is no status, as while a server starts
        page.wait_for("#findings", "The admin key is wrong.")
        page.wait_for("#verdict", "Not serving")


@pytest.mark.full
def test_a_frozen_replica_is_not_taken_for_a_silent_server(browser, target, storage):
    class Frozen:
        async def status(self):
            await asyncio.Event().wait()

    with serving(target, storage=storage) as rig, visiting(browser, rig.url) as page:
        page.wait_for("#verdict", "Healthy")
        rig.replicas.running["gateway"].append(Frozen())
        page.wait_for("#health.stale #findings", "A replica may be frozen")
        assert page.read("#verdict") == ["Serving, with problems"]
        page.wait_for("#health:not(.stale) #findings", "A replica may be frozen")


def test_a_phone_loses_no_column_and_text_stays_text(browser, target, storage, registry):
    def fill(state):
        state.request_job("manual").end("failed", MARKUP + "x" * 200)
        state.drafts.promote(version_of("v1", lineage="model/" + "w" * 40))  # it has no checkpoint
        end_job(state, "promoted", 1.1, "v1")
        state.request_job("manual")
        state.take_lease(lease_of())
        state.lease.trainer |= {"error": MARKUP, "buffer": {"records": 7}}
        measure(state)

    registry.update(fill)
    served = serving(target, target, storage=storage, names=[MARKUP])
    with served as rig, visiting(browser, rig.url, PHONE, "dark") as page:
        for selector in ("#model", "#findings", "#jobs"):
            page.wait_for(selector, MARKUP)
        assert page.read("img, b") == []
        assert page.overflowing() == []
        cells = "element.checkVisibility() && element.scrollWidth <= element.clientWidth"
        assert set(page.read("td:not(:empty)", cells)) == {True}
        page.wait_for("#replicas", "7 records in its buffer")
        assert page.read("a[href=docs]") == ["API reference"]

        if browser.name != "firefox":
            colours = "[getComputedStyle(element).color, getComputedStyle(element).backgroundColor]"
            [[light_text, dark_page]] = page.read("body", colours)
            page.emulate(PHONE, "light")
            [[dark_text, light_page]] = page.read("body", colours)
            red = [int(colour[4:].split(",")[0]) for colour in (dark_page, dark_text, light_text, light_page)]
            assert max(red[:2]) < 64 and min(red[2:]) > 192


def test_its_policy_allows_no_other_host_and_no_inline_script(rig):
    policy = rig.http.get("/").headers["Content-Security-Policy"].split("; ")
    assert {"default-src 'self'", "form-action 'none'", "frame-ancestors 'none'"} <= set(policy)
    assert "require-trusted-types-for 'script'" in policy and "unsafe" not in str(policy)
