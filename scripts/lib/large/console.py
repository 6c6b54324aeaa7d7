"""The web console, in Chromium."""

import shutil

from playwright.sync_api import sync_playwright

from .steps import PROGRAM, expect, report, run

FLAGS = ["--disable-gpu", "--disable-quic", "--no-proxy-server"]
PATIENCE_MS = 600_000
#: Seconds from the start of the page's load to the frame that shows the first rows, and to the one whose
#: count has lost the mark of a list that is still loading.
WATCH = """
window.shown = {};
const look = () => {
    const now = performance.now() / 1000;
    if (document.querySelector(".rows .name")) shown.first ??= now;
    if (document.querySelector(".total")?.textContent.match(/\\d$/)) shown.all ??= now;
    if (!shown.all) requestAnimationFrame(look);
};
look();
"""


def time_list(atespace: str, count: int) -> None:
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS) as browser,
    ):
        context = browser.new_context(viewport={"width": 1280, "height": 720})
        context.set_default_timeout(PATIENCE_MS)
        errors: list[str] = []
        context.on("weberror", lambda it: errors.append(it.error.message))
        link = run(PROGRAM, "console", "--no-open").strip()
        with context.new_page() as page:
            page.goto(link)
            page.get_by_text("Installation token").wait_for()

        page = context.new_page()
        page.add_init_script(WATCH)
        page.goto(f"{link.partition('#')[0]}#/actors?atespace={atespace}")
        page.wait_for_function("() => shown.all")
        expect(page.locator(".total").inner_text(), f"{count:,}")
        shown = page.evaluate("shown")
        report("The console: its first rows", shown["first"])
        report("The console: all rows", shown["all"])

        page.locator(".table").evaluate("it => it.scrollTop = it.scrollHeight")
        # The header is the first row.
        page.locator(f".rows [aria-rowindex='{count + 1}'] .name").wait_for()
        expect(errors, [])
