"""A real Chromium, whose pages note every console error and every request that leaves their server."""

import contextlib
import os
import shutil

from playwright.sync_api import sync_playwright

CHROMIUM = os.environ.get("CHROMIUM") or next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
PATIENCE_MS = 120_000


@contextlib.contextmanager
def chromium(*, keeps_pages=False):
    """With `keeps_pages`, Back restores a page from memory as it does for users. Playwright turns that off."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=CHROMIUM,
            args=["--disable-gpu", "--disable-quic"],
            ignore_default_args=["--disable-back-forward-cache"] * keeps_pages,
        )
        yield browser
        browser.close()


def watched_page(context, home):
    """`page.trouble` lists what went wrong. Only addresses that start with `home` may be asked for."""
    page = context.new_page()
    page.set_default_timeout(PATIENCE_MS)
    page.trouble = trouble = []
    page.on("console", lambda message: message.type in ("error", "warning") and trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(error.stack))
    page.on(
        "request",
        lambda request: request.url.startswith((home, "data:", "blob:")) or trouble.append(request.url),
    )
    return page


def settle(page):
    """Scrolls past all that waits to be seen, until nothing is loading."""
    page.locator("h1").wait_for()
    page.locator(".loading").first.wait_for(state="detached")
    for chart in page.locator(".chart").all():
        chart.scroll_into_view_if_needed()
        chart.locator("svg").first.wait_for()
    page.locator(".loading").first.wait_for(state="detached")
