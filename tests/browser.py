"""A real browser for the tests of the pages: Chromium if it is on the PATH, or else conda-forge's Firefox."""

import os
import shutil
from contextlib import contextmanager, suppress

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from scripts.programs import has_chromium
from tests.services.rig import wait_until
from tests.tools import find, installed
from tests.watchdog import watch

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
DESKTOP, PHONE = (1200, 900), (390, 844)

_RECORD_FAULTS = """() => {
    window.faults = [];
    performance.setResourceTimingBufferSize(100000);
    addEventListener("error", (event) => faults.push(event.message ?? `${event.target.outerHTML} did not load`), true);
    addEventListener("unhandledrejection", (event) => faults.push(String(event.reason)));
    addEventListener("securitypolicyviolation", (event) => faults.push(`blocked: ${event.violatedDirective}`));
}"""
_CHROMIUM_ARGUMENTS = [
    "--headless",
    "--no-sandbox",  # it cannot start as root or in most containers, and the only pages are ours
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-extensions",
    "--disable-sync",
    "--disable-features=AutofillServerCommunication,MediaRouter,NetworkTimeServiceQuerying,OptimizationHints",
]


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    """It can look up no name and uses no proxy, so it reaches only this machine."""
    if not has_chromium() and os.environ.get("CI") == "true":
        pytest.fail("chromium and chromedriver are not on the PATH", pytrace=False)
    home = tmp_path_factory.mktemp("home")
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    start = _start_chromium if has_chromium() else _start_firefox
    with start({"env": environment | {"HOME": str(home)}, "popen_kw": {"start_new_session": True}}) as browser:
        watch(browser.service.process.pid)
        yield browser


def _start_chromium(process):
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for argument in _CHROMIUM_ARGUMENTS:
        options.add_argument(argument)
    browser = webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"), **process))
    browser.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": f"({_RECORD_FAULTS})()"})
    return browser


def _start_firefox(process):
    folder, options = installed("firefox"), webdriver.FirefoxOptions()
    options.binary_location = str(next(folder.glob("bin/Firefox*/**/firefox")))
    options.enable_bidi = True
    options.add_argument("--headless")
    for name, value in {"network.dns.disabled": True, "network.trr.mode": 5, "network.proxy.type": 0}.items():
        options.set_preference(name, value)
    process["env"]["LD_LIBRARY_PATH"] = str(folder / "lib")
    browser = webdriver.Firefox(options, webdriver.FirefoxService(find("geckodriver"), **process))
    browser.script.pin(_RECORD_FAULTS)
    return browser


class Page:
    """Every method takes a CSS selector."""

    def __init__(self, browser):
        self.browser = browser

    def read(self, selector, expression="element.textContent"):
        """Of every match, in one call, since the page may change between two."""
        script = f"return [...document.querySelectorAll(arguments[0])].map(element => {expression})"
        return self.browser.execute_script(script, selector)

    def wait_for(self, selector, wanted, timeout=60, **options):
        """`wanted` is a predicate, or text that a match must contain."""
        is_wanted = wanted if callable(wanted) else lambda text: wanted in text
        with suppress(AssertionError):
            return wait_until(lambda: any(map(is_wanted, self.read(selector, **options))), timeout)
        pytest.fail(f"{selector} holds {self.read(selector, **options)}, and the faults are {self.faults()}")

    def find(self, selector):
        """Waits until a user could use it. A section ignores clicks while its last action is under way."""
        usable = "element.checkVisibility() && !element.disabled && element.ariaDisabled !== 'true'"
        usable += " && !element.closest('section')?.querySelector('[aria-busy]')"
        self.wait_for(selector, bool, expression=usable)
        return self.browser.find_element(By.CSS_SELECTOR, selector)

    def fill(self, selector, text):
        field = self.find(selector)
        field.clear()
        field.send_keys(text)

    def click(self, selector):
        self.find(selector).click()

    def enter_key(self, selector, key):
        self.fill(selector, key + webdriver.Keys.ENTER)

    def press(self, *keys):
        """Types into whatever has the focus."""
        webdriver.ActionChains(self.browser).send_keys(*keys).perform()

    def reload(self):
        self.check()
        self.browser.refresh()

    def emulate(self, size=DESKTOP, scheme="light"):
        """Sets the viewport, and in Chromium the colour scheme."""
        width, height = size
        if self.browser.name == "firefox":
            tab = self.browser.current_window_handle
            self.browser.browsing_context.set_viewport(context=tab, viewport={"width": width, "height": height})
            return
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        media = {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        self.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", media)

    def overflowing(self):
        """The elements that reach past the viewport's sides."""
        box = "element.getBoundingClientRect()"
        outside = f"{box}.width > 1 && ({box}.left < 0 || {box}.right > document.documentElement.clientWidth)"
        return [html for html in self.read("body *", f"{outside} && element.outerHTML.slice(0, 80)") if html]

    def faults(self):
        return self.browser.execute_script("return faults")

    def check(self):
        """Fails on a script error, a breach of the Content-Security-Policy, or a request to another host."""
        names = "performance.getEntriesByType('resource').map(entry => entry.name)"
        foreign = self.browser.execute_script(f"return {names}.filter(url => !url.startsWith(location.origin + '/'))")
        assert (self.faults(), foreign) == ([], [])


@contextmanager
def visiting(browser, url, size=DESKTOP, scheme="light"):
    page = Page(browser)
    page.emulate(size, scheme)
    try:
        browser.get(url)
        yield page
        page.check()
    finally:
        browser.execute_script("try { sessionStorage.clear() } catch {}")
        browser.get("about:blank")
