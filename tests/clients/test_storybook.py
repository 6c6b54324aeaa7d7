"""examples/storybook as `run` starts it, in Chromium. The tests hold back the stand-in's replies."""

import base64
import contextlib
import json
import os
import re
import secrets
import signal
import socket
import subprocess
from pathlib import Path

import httpx
import pypdf
import pytest
from playwright.sync_api import expect

from rig import footprint
from rig.chromium import chromium, new_page
from rig.paths import BINARY, IMAGES, ROOT
from rig.waiting import PATIENCE, until

EXAMPLE = ROOT / "examples/storybook"
TALE = (EXAMPLE / "page/tale.txt").read_text().strip().split("\n\n")
KEY = secrets.token_hex(16)


class Storybook:
    """What `run` has started, found from what it printed."""

    def __init__(self, pid, printed):
        self.pid = pid
        self.url = re.search(r"Storybook is at (\S+)", printed)[1]
        self.replicas = {name: int(pid) for name, pid in re.findall(r"Replica (\w): .* (\d+)", printed)}
        self.crash_command = re.search(r"A book: +sudo (.*)", printed)[1]
        self.config = Path(re.search(r"HIBERNAL_CONFIG=(\S+)", printed)[1])
        port = re.search(r"stand-in at https://\S+:(\d+)", printed)[1]
        self.model = httpx.Client(
            base_url=f"https://127.0.0.1:{port}",
            headers={"authorization": f"Bearer {KEY}"},
            verify=False,
            trust_env=False,
            timeout=PATIENCE,
        )

    def cli(self, *words, **options):
        env = os.environ | {"HIBERNAL_CONFIG": str(self.config)}
        # The atespace goes before any `--`.
        cut = words.index("--") if "--" in words else len(words)
        command = [BINARY, *words[:cut], "-a", "storybook", *words[cut:]]
        return subprocess.check_output(command, env=env, timeout=PATIENCE, **options)

    def status(self, book):
        return json.loads(self.cli("get", "actor", book, "-o", "json"))["status"]

    def events(self, book):
        """As the server has them."""
        events = map(json.loads, self.cli("events", book, "-o", "json").splitlines())
        return [(int(event["id"]), event["type"]) for event in events]

    def calls(self):
        return [(call["schema"], call["text"]) for call in self.model.get("/calls").json()]

    def answer(self, count):
        self.model.put("/limit", content=str(count)).raise_for_status()

    def answer_and_hold_the_next(self, count):
        """A book makes its next call only once it has posted the last one's event and been checkpointed."""
        self.answer(count)
        until(lambda: len(self.calls()) > count, "the next call", interval=0.1)

    def sandbox_pid(self, book):
        uid = json.loads(self.cli("get", "actor", book, "-o", "json"))["metadata"]["uid"]
        # They are mounted in the example's own namespace.
        sandboxes = Path(f"/proc/{self.pid}/root{self.config.parent}/sandboxes")
        [note] = [note for note in sandboxes.glob("*/note") if uid in note.read_text()]
        return int(note.with_name("pid").read_text())


@pytest.fixture(scope="module")
def storybook(in_memory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {"PORT": str(port), "MODEL_URL": "", "MODEL_API_KEY": KEY, "STAND_IN_DELAY": "0"}
    settings |= {"IMAGE": str(IMAGES / "storybook"), "HIBERNAL_SCRATCH": str(in_memory)}
    with subprocess.Popen(
        [EXAMPLE / "run"], env=os.environ | settings, stdout=subprocess.PIPE, text=True
    ) as run:
        try:
            printed = ""
            while "Storybook is at" not in printed:
                line = run.stdout.readline()
                assert line, "it did not start"
                printed += line
            storybook = Storybook(run.pid, printed)
            with contextlib.closing(storybook.model):
                yield storybook
                storybook.answer("inf")
        finally:
            run.terminate()
            # This ends once all that it started have closed their output.
            run.communicate(timeout=PATIENCE)
    assert run.returncode == 0
    assert not storybook.config.parent.exists()
    until(lambda: not footprint.find(storybook.config.parent), "the clean-up")


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(storybook, browser):
    with new_page(browser) as page:
        page.goto(storybook.url)
        expect(page.locator("#order")).to_be_visible()
        yield page


def order(page):
    """Returns the actor's name."""
    page.get_by_role("button", name="Make the book").click()
    expect(page.locator("#log li").first).to_be_visible()
    return page.locator("#actor").inner_text()


def shown(page):
    return [
        tuple(it)
        for it in page.locator("#log li").evaluate_all("all => all.map(it => [it.value, it.className])")
    ]


def download(page):
    with page.expect_download() as started:
        page.get_by_role("link", name="Download the PDF").click()
    return pypdf.PdfReader(started.value.path(), strict=True)


def words(pdf_page):
    return " ".join(pdf_page.extract_text().split())


def memory(pid):
    """Of an actor's processes, which gVisor keeps in sparse memory files."""
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            if "memfd:" in os.readlink(descriptor):
                with descriptor.open("rb") as file:
                    end = 0
                    while True:
                        start = os.lseek(file.fileno(), end, os.SEEK_DATA)
                        end = os.lseek(file.fileno(), start, os.SEEK_HOLE)
                        yield os.pread(file.fileno(), end - start, start)


def test_an_uploaded_text_stays_text(storybook, page):
    text = '<img src="/etc/hostname"/> &amp; <b>a cat</b> <script>alert(1)</script> Жили-были 龍'
    file = {"name": "<i>Ours & co.txt", "mimeType": "text/plain"}
    page.set_input_files("#upload", file | {"buffer": "café".encode("latin-1")})
    expect(page.get_by_role("alert")).to_contain_text("not text in UTF-8")
    page.set_input_files("#upload", file | {"buffer": b"word " * 2_500})
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(page.get_by_label("Title")).to_have_value("<i>Ours & co")
    page.get_by_role("button", name="Make the book").click()
    expect(page.get_by_role("alert")).to_contain_text("at most 12000 characters")
    page.set_input_files("#upload", file | {"buffer": f"\ufeff{text}\r\n".encode()})
    expect(page.locator("textarea")).to_have_value(f"{text}\n")

    storybook.answer("inf")
    book = order(page)
    expect(page.get_by_role("alert")).to_have_text("The PDF's font lacks these characters: 龍")
    assert page.locator("#title").inner_text() == "<i>Ours & co"
    assert page.locator("figcaption").all_inner_texts() == [text]

    storybook.cli("suspend", "actor", book)
    cover, only, _ = download(page).pages
    assert words(cover) == "<i>Ours & co"
    assert words(only) == text.replace("龍", "\ufffd") + " 1"


def test_the_stand_in_refuses_a_wrong_key_and_the_page_says_so(storybook, page):
    calls = storybook.calls()
    storybook.cli("update", "secret", "model-key", input=b"wrong")
    try:
        order(page)
        expect(page.get_by_role("alert")).to_contain_text("401")
    finally:
        storybook.cli("update", "secret", "model-key", input=KEY.encode())
    assert shown(page) == [(1, "started"), (2, "failed")]
    assert storybook.calls() == calls


def test_the_back_end_refuses_other_books_and_other_hosts(storybook):
    with httpx.Client(base_url=storybook.url, trust_env=False, verify=False, timeout=PATIENCE) as client:
        assert client.get(f"api/books/book-{'0' * 16}/events").status_code == 404
        assert client.get("api/books/studio/pdf").status_code == 422
        assert client.get("api/about", headers={"host": "other.example"}).status_code == 421
        # As a form on another site could send it.
        as_text = client.post(
            "api/books", content='{"title":"a","text":"b"}', headers={"content-type": "text/plain"}
        )
        assert as_text.status_code == 422


def test_a_book_outlives_a_replica_and_its_own_actor(storybook, page):
    expect(page.locator("#made-by")).to_contain_text("stand-in")
    earlier = len(storybook.calls())
    storybook.answer(earlier)
    book = order(page)
    storybook.answer_and_hold_the_next(earlier + 2)
    expect(page.locator("#log li")).to_have_count(3)

    # Stopped first, so that there is an event which only the other replica can deliver.
    serving = page.locator("#replica").inner_text()
    [other] = storybook.replicas.keys() - {serving}
    os.kill(storybook.replicas[serving], signal.SIGSTOP)
    try:
        storybook.answer_and_hold_the_next(earlier + 3)
        assert (len(storybook.events(book)), len(shown(page))) == (4, 3)
    finally:
        os.kill(storybook.replicas[serving], signal.SIGKILL)
    expect(page.locator("#replica")).to_have_text(other)
    expect(page.locator("#log li")).to_have_count(4)

    # It has made four calls with the key, and is waiting on page 2.
    sandbox = storybook.sandbox_pid(book)
    wanted = [KEY.encode(), base64.b64encode(KEY.encode())[:40], b"Bearer placeholder"]
    assert {it for chunk in memory(sandbox) for it in wanted if it in chunk} == {b"Bearer placeholder"}
    # Read out and searched here, since a search inside would have to be given the key.
    written = "find / -xdev -type f -newer /etc/hostname -exec cat {} +"
    written += "; env; cat /.hibernal/actor/*"
    files = storybook.cli("exec", book, "--", "sh", "-c", written)
    assert all(it in files for it in (b"JFIF", b"SSL_CERT_FILE=", b"model_url"))
    assert KEY.encode() not in files

    os.kill(sandbox, signal.SIGKILL)
    until(lambda: len(storybook.calls()) == earlier + 5, "page 2 to be asked for again", interval=0.1)
    storybook.answer_and_hold_the_next(earlier + 6)

    # This time the workload is killed, in the way that `run` suggests, while it waits on page 4.
    subprocess.run(storybook.crash_command.replace("BOOK", book), shell=True, timeout=PATIENCE)
    until(lambda: len(storybook.calls()) == earlier + 8, "page 4 to be asked for again", interval=0.1)
    storybook.answer("inf")
    pdf = download(page)

    whole = "\n\n".join(TALE)
    scenes = [("Scene", TALE[page - 1]) for page in (1, 2, 2, 3, 4, 4, 5)]
    assert storybook.calls()[earlier:] == [("Story", whole), ("Plan", whole), *scenes]
    assert int(storybook.status(book)["recoveries"]) == 2

    steps = [
        "started",
        "adapted",
        "planned",
        "illustrated",
        *["resumed", "illustrated", "illustrated"] * 2,
        "done",
    ]
    assert shown(page) == storybook.events(book) == list(enumerate(steps, start=1))
    assert page.locator("figcaption").all_inner_texts() == TALE
    for image in page.locator("figure img").all():
        expect(image).to_have_js_property("naturalWidth", 1200)

    cover, *pages, last = pdf.pages
    assert words(cover).startswith("The Hare and the Tortoise A fable of Aesop")
    assert [words(it) for it in pages] == [f"{text} {number}" for number, text in enumerate(TALE, start=1)]
    pictures = {
        picture.get_object().get_data() for it in pages for picture in it["/Resources"]["/XObject"].values()
    }
    assert len(pictures) == len(TALE)
    assert all(picture.startswith(b"\xff\xd8") for picture in pictures)
    assert "stand-in" in words(last)
