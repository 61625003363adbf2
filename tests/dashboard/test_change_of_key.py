"""After a change of key, no page shows what the earlier key fetched."""

import contextlib

import pytest
from playwright.sync_api import Error

from tests.dashboard.browsing import CHROMIUM, PATIENCE_MS, chromium
from tests.service.asking import quick
from tests.workers.stack import QUICK, Stack, until

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on PATH, and CHROMIUM names no browser")


def give_key(page, key):
    page.get_by_label("Remember it").check()
    page.get_by_label("API key", exact=False).last.fill(key)
    page.keyboard.press("Enter")


def shows(page, text):
    """Playwright's locators lose track of a page that comes back from memory, so this asks the browser."""
    with contextlib.suppress(Error):  # between two pages
        asked = {"expression": "document.querySelector('main')?.innerText ?? ''"}
        return text in page.session.send("Runtime.evaluate", asked)["result"].get("value", "")
    return False


@pytest.mark.parametrize("keeps_pages", [False, True], ids=["from the HTTP cache", "from memory"])
def test_neither_back_nor_another_tab_shows_the_earlier_keys_batches(tmp_path, keeps_pages):
    with (
        Stack(tmp_path, "sqlite", **QUICK, api_keys="ann:ann-key,bo:bo-key") as stack,
        chromium(keeps_pages=keeps_pages) as browser,
    ):
        ann = {"authorization": "Bearer ann-key"}
        batch = stack.start_api().post("/v1/batches", json=[quick()], headers=ann).json()["id"][:8]
        context = browser.new_context(base_url=stack.url)
        context.set_default_timeout(PATIENCE_MS)
        page, other = context.new_page(), context.new_page()
        for each in (page, other):
            each.session = context.new_cdp_session(each)
            each.goto("/batches")
            if each is page:
                give_key(page, "ann-key")
            until(lambda each=each: shows(each, batch))
        page.get_by_role("link", name="Workers").click()
        until(lambda: shows(page, "No worker is running"))
        page.get_by_role("button", name="Forget key").click()
        give_key(page, "bo-key")
        until(lambda: shows(page, "No worker is running"))
        history = page.session.send("Page.getNavigationHistory")
        page.session.send("Page.navigateToHistoryEntry", {"entryId": history["entries"][-2]["id"]})
        until(lambda: shows(page, "You have no batches") or shows(page, batch))
        assert not shows(page, batch)
        until(lambda: not shows(other, batch), 30)
