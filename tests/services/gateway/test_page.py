"""The console, in a browser."""

from tests.browser import PHONE, visiting


def test_it_links_to_the_api_reference(browser, rig):
    with visiting(browser, rig.url, PHONE, "dark") as page:
        page.wait_for("#login", "Admin key")
        assert page.overflowing() == []
        page.click("a[href=docs]")
        assert browser.current_url == f"{rig.url}/docs"
