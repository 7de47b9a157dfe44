"""Each of the console's actions, and the server's state after it."""

# ruff: noqa: RUF001

import pytest
from selenium.webdriver import Keys
from selenium.webdriver.support.select import Select

from tests.browser import visiting
from tests.learning.rig import publish, random_prompts, supervising, training_of
from tests.services.gains import lease_of, measure
from tests.services.gateway.console.rig import confirm, labelled, operating, refresh
from tests.services.rig import serving, wait_until


def version_served(rig, **speculation):
    return rig.complete(max_tokens=2, store=False, speculation=speculation).speculation["draft_version"]


def test_a_job_is_started_followed_and_cancelled_and_the_switches_switch(browser, target, storage, registry):
    with serving(target, target, storage=storage) as rig, operating(browser, rig) as page:
        page.click("[data-key=pause]")
        page.wait_for("#findings", "Learning is paused.")
        assert registry.read().paused
        page.click("[data-key=measure]")
        page.wait_for("#gain .outcome.error", "Learning is paused, so nothing is measured")
        page.click("[data-key=start]")
        page.wait_for("#jobs tbody", "It waits until learning is resumed.")
        [job] = registry.read().jobs
        assert (job.state, job.trigger, job.lineage) == ("queued", "manual", "model")
        page.click("[data-key=pause]")
        page.wait_for("[data-key=pause]", "Pause learning")
        assert not registry.read().paused

        def run(state):
            state.jobs[0].state, state.jobs[0].phase, state.jobs[0].progress = "running", "training", 0.42

        registry.update(run)
        page.wait_for("#jobs tbody", "Training, 42%")  # by the page's own poll
        page.click(labelled(f"Cancel {job.id}"))
        page.click("#confirm")
        page.wait_for("#jobs .badge", "cancelled")
        assert registry.read().job(job.id).state == "cancelled"

        page.click("[data-key=measure]")
        page.wait_for("[data-key=measure]", "Waiting for the trainer")
        assert registry.read().gain_is_wanted
        registry.update(measure)
        refresh(page)
        page.wait_for("#gain .answer", "1.40× as fast as a new server")

        page.click("[data-key=speculation]")
        page.click("#confirm")
        page.wait_for("#speed .answer", "Off")
        page.wait_for("#gain .warning", "Speculation is off")
        wait_until(lambda: not rig.replica("target")["speculation"])
        page.click("[data-key=speculation]")
        page.wait_for("[data-key=speculation]", "Turn speculation off")
        wait_until(lambda: rig.replica("target")["speculation"])


def test_drafts_are_pinned_and_rolled_back_once_and_only_when_confirmed(browser, target, storage, registry):
    for _ in range(7):
        publish(registry, target)
    with serving(target, target, storage=storage) as rig, operating(browser, rig) as page:
        page.wait_for("#drafts", "v7")
        assert page.read("#drafts strong") == ["v7", "v6", "v5", "base"]
        page.click("#drafts [data-key=fold]")
        assert page.read(labelled("Pin v2 for the draft model")) == []  # it was pruned
        page.click(labelled("Pin v3 for the draft model"))
        page.click("#dismiss")
        assert registry.read().drafts.pins == {}
        confirm(page, "Pin v3 for the draft model")
        page.wait_for("#drafts .outcome", "now serves v3, pinned")
        wait_until(lambda: version_served(rig) == "v3")
        page.click("#drafts [data-key=fold]")
        page.wait_for("#drafts tr", lambda text: text.startswith("v3") and "active, pinned" in text)
        assert page.read("#drafts strong") == ["v7", "v6", "v5", "v3", "base"]
        page.click(labelled("Unpin v3 for the draft model"))
        registry.update(lambda state: state.drafts.pin("v4"))  # another operator is quicker
        page.click("#confirm")
        page.wait_for("#drafts .outcome.error", "v4 is pinned, not 'v3'")
        assert registry.read().drafts.pins == {"model": "v4"}
        confirm(page, "Unpin v4 for the draft model")
        page.wait_for("#drafts .outcome", "now serves v7.")
        assert registry.read().drafts.pins == {}
        assert page.read("#drafts .outcome time", "element.checkVisibility()") == [True]

        page.click(labelled("Roll back v7 for the draft model"))
        ask_again = "document.querySelector('dialog').close(); arguments[0].click()"  # as Escape and Enter in one frame
        browser.execute_script(ask_again, page.find(labelled("Roll back v7 for the draft model")))
        page.click("#confirm")
        wait_until(lambda: version_served(rig) == "v6")
        page.click(labelled("Roll back v6 for the draft model"))
        rig.http.post("/admin/drafts/rollback").raise_for_status()  # another operator is quicker
        refresh(page)
        page.find(labelled("Roll back v5 for the draft model"))
        page.click("#confirm")
        page.wait_for("#drafts .outcome.error", "v5 is active, not 'v6'")
        assert registry.read().drafts.active() == "v5"
        confirm(page, "Activate v7 for the draft model")
        page.wait_for("#drafts .outcome", "now serves v7.")
        assert registry.read().drafts.active() == "v7"


@pytest.mark.full
def test_heads_domains_and_adapters_each_have_their_own_actions(browser, target, adapters, storage, registry):
    for lineage in ("model", "model/sql"):
        publish(registry, target, lineage)
    served = serving(target, [target, "medusa"], storage=storage, lora_modules=adapters)
    with served as rig, operating(browser, rig) as page:
        confirm(page, "Pin base for the medusa head")
        page.wait_for("#findings", "The medusa head is pinned to base.")
        confirm(page, "Roll back v2 for the domain sql")
        page.wait_for("#drafts .outcome", "The domain sql now serves the shared draft.")
        confirm(page, "Pin the shared draft for the domain sql")
        page.wait_for("#drafts .outcome", "pinned")
        drafts = registry.read().drafts
        assert (drafts.heads, drafts.pins) == (
            {"model": "v1", "model/sql": "base"},
            {"medusa": "base", "model/sql": "base"},
        )

        name, domain = next(iter(rig.replica("target")["adapters"].items()))
        Select(page.find("#lineage")).select_by_value(f"model/{domain}")
        refresh(page)
        page.click("[data-key=start]")
        page.wait_for("#jobs tbody", f"adapter {name}")
        assert [job.lineage for job in registry.read().jobs] == [f"model/{domain}"]


def test_the_keyboard_alone_rolls_back_and_is_asked_for_the_key(browser, target, storage, registry):
    publish(registry, target)
    roll_back = "Roll back v1 for the draft model"

    def focused():
        return page.read(":focus", "element.ariaLabel ?? (element.id || element.textContent)")

    with serving(target, target, storage=storage) as rig, visiting(browser, rig.url) as page:
        page.find(labelled(roll_back))
        assert any(page.press(Keys.TAB) or focused() == [roll_back] for _ in range(20))
        registry.update(lambda state: (state.take_lease(lease_of()), state.request_job("manual"), measure(state)))
        refresh(page)
        page.wait_for("#gain .answer", "1.40")
        assert focused() == [roll_back]

        page.press(Keys.ENTER)
        assert focused() == ["dismiss"]
        page.press(Keys.ESCAPE)
        assert focused() == [roll_back]
        page.press(Keys.ENTER, Keys.TAB, Keys.ENTER)
        page.wait_for("dialog[open] h2", "Enter the admin key.")
        page.press("a wrong key", Keys.ENTER)
        page.wait_for("dialog[open] h2", "The admin key is wrong.")
        assert registry.read().drafts.active() == "v1"
        page.press(rig.admin_key, Keys.ENTER)
        page.wait_for("#drafts .badge", "rolled back")
        assert registry.read().drafts.active() == "base"
        assert focused() == ["Drafts"]  # the button has gone


@pytest.mark.full
@pytest.mark.usefixtures("forked_workers")
def test_a_real_job_is_followed_to_its_promotion_and_its_gain(browser, target, student, storage):
    with serving(target, student, storage=storage) as rig, supervising(storage, training_of(student)):
        rig.complete(random_prompts(96), max_tokens=48)
        wait_until(lambda: rig.replica("target")["query_log"]["queued"] == 0)
        with operating(browser, rig) as page:
            page.click("[data-key=start]")
            page.wait_for("#jobs .badge", "promoted v1", timeout=240)
            page.wait_for("#curve .point", "v1")
            page.wait_for("#job-gains .promoted", "v1")
            page.wait_for("#gain .answer", f"{rig.http.get('/admin/gain').json()['over_base']:.2f}×")
        wait_until(lambda: version_served(rig) == "v1")
