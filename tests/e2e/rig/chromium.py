"""The Chromium on PATH, driven by Playwright. It finds every name under `localhost` on loopback."""

import contextlib
import shutil

from playwright.sync_api import expect, sync_playwright

from rig.waiting import PATIENCE

# Playwright itself turns off Chromium's calls home, and its sandbox, with which root cannot start it.
FLAGS = ["--disable-gpu", "--disable-quic", "--no-proxy-server"]


@contextlib.contextmanager
def chromium(*flags):
    """A browser. A thread can have only one at a time, so keep it no longer than a module."""
    program = shutil.which("chromium")
    assert program, "there is no chromium on PATH"
    expect.set_options(timeout=PATIENCE * 1000)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=[*FLAGS, *flags]) as browser,
    ):
        yield browser


@contextlib.contextmanager
def new_page(browser, **options):
    """A page with storage of its own. `options` go to `new_context`. An uncaught error fails the test."""
    errors = []
    with browser.new_context(**options) as context:
        context.set_default_timeout(PATIENCE * 1000)
        context.on("weberror", lambda it: errors.append(it.error))
        yield context.new_page()
    assert errors == []
