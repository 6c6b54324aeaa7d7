"""The web console in Chromium, on a server of its own.

`HIBERNAL_CONSOLE_LOADS=9 scripts/test clients -s -k ten_thousand` also times the loading of the list.
"""

import contextlib
import json
import os
import re
import statistics

import httpx
import pytest
from playwright.sync_api import expect

from rig.access import User, bind, running
from rig.actor import Actor
from rig.api import names, refused
from rig.atespace import Atespace
from rig.browser import Browser, trusting
from rig.certificates import Authority
from rig.chromium import chromium, new_page
from rig.cli import assert_failed
from rig.waiting import until

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
CROWD = 10_000
COUNT_COMPARISONS = """() => {
    window.comparisons = 0;
    const { get } = Object.getOwnPropertyDescriptor(Intl.Collator.prototype, "compare");
    Object.defineProperty(Intl.Collator.prototype, "compare", {
        get() {
            comparisons++;
            return get.call(this);
        },
    });
}"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running(tmp_path_factory) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    # Tabs open sooner in a process that is already there.
    with chromium("--process-per-site") as browser:
        yield browser


@pytest.fixture
def stranger(browser):
    """A page that is not signed in. Whatever the content security policy blocks fails the test."""
    messages = []
    with new_page(browser, viewport={"width": 1280, "height": 720}) as page:
        page.context.on("console", lambda message: messages.append(message.text))
        yield page
    assert [it for it in messages if re.search("Content Security Policy|Trusted", it)] == []


@pytest.fixture
def page(stranger, server):
    stranger.goto(link(server))
    expect(stranger.get_by_text("Installation token")).to_be_visible()
    return stranger


def link(server, *flags):
    return server.cli("console", *flags).stdout.strip()


def address(server, route=""):
    return server.config["gateway"].replace("127.0.0.1", "console.localhost") + f"/{route}"


def visit(page, actor, tab="timeline"):
    page.goto(address(actor.server, f"#/actors/{actor.ref['atespace']}/{actor.name}/{tab}"))


def sign_in(page, server, token):
    page.goto(address(server))
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def press(page, name):
    """Presses a lifecycle button, once the last one's work is done."""
    button(page.locator(".actions:not([aria-busy])"), name).click()


def confirm(page, verb):
    button(page.get_by_role("dialog"), verb).click()
    expect(page.get_by_role("dialog")).to_have_count(0)


def open_tab(page, name):
    page.get_by_role("tab", name=name).click()
    return page.get_by_role("tabpanel", name=name)


def expect_tier(page, tier):
    expect(page.locator(".state")).to_have_text(tier)


def row(page, name):
    return page.get_by_role("row").filter(has=page.get_by_text(name, exact=True))


def post(server, route, bearer, **body):
    with Browser(server) as http:
        return http.post(
            address(server, f"api/{route}"), headers={"authorization": f"Bearer {bearer}"}, json=body
        )


def session_of(page):
    return page.evaluate("localStorage.session")


def start_shell(page):
    button(page, "Start a shell").click()
    expect(page.get_by_label("Terminal input")).to_be_focused()
    return page.locator(".screen")


def shells(actor):
    processes = actor.processes().values()
    return [it for it in processes if it.command.tag.startswith("console-") and not it.HasField("exit")]


def test_a_link_signs_in_once_and_signing_out_ends_the_session_in_every_tab(server, stranger):
    page, once = stranger, link(server)
    page.goto(once)
    expect(page.get_by_text("Installation token")).to_be_visible()
    assert server.token not in once + page.evaluate("JSON.stringify(localStorage)")
    assert "code" not in page.url
    assert page.context.cookies() == []
    session = session_of(page)
    assert post(server, "call/SignIn", session, request={}).json()["globalRole"] == "owner"
    assert post(server, "call/CreateToken", session, request={"user": "me"}).status_code == 404
    assert post(server, "link", session).status_code == 401
    assert post(server, "call/GetActor", session, request={"actr": {}}).json()["code"] == "InvalidArgument"

    other = page.context.new_page()
    other.goto(address(server))
    button(other, "Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    for route in ("call/SignIn", "follow/WatchActors", "terminal"):
        assert post(server, route, session, request={}).status_code == 401
    page.goto(once)
    expect(page.get_by_role("alert")).to_contain_text("has been used")


def test_another_users_link_replaces_a_session_only_if_that_is_confirmed(server, page, tmp_path):
    user, session = User(server), session_of(page)
    (tmp_path / "token").write_text(user.bearer)
    for answer, shown in [("dismiss", "Installation token"), ("accept", user.name)]:
        assert session_of(page) == session
        with page.expect_event("dialog") as asked:
            page.evaluate("link => { location = link }", link(server, "--token-file", tmp_path / "token"))
        assert user.name in asked.value.message
        getattr(asked.value, answer)()
        expect(page.get_by_text(shown)).to_be_visible()
    assert post(server, "call/SignIn", session, request={}).status_code == 401
    assert post(server, "each/ListActors", session_of(page), request=[{}]).status_code == 404


def test_a_user_has_exactly_the_rights_of_their_token(server, stranger, space, actor, tmp_path):
    page, user, elsewhere = stranger, User(server), Atespace(server).actor()
    sign_in(page, server, "hib_wrong")
    expect(page.get_by_role("alert")).to_contain_text("token")
    sign_in(page, server, f" {user.bearer} ")
    expect(page.get_by_text("You have no role in any atespace")).to_be_visible()

    bind(space, viewer=[user.name])
    page.reload()
    expect(page.get_by_label("Atespace").locator("option")).to_have_text([space.name])
    row(page, actor.name).click()
    expect(page.get_by_role("tab")).to_have_text(["timeline", "logs", "snapshots", "egress"])
    expect(button(page, "Delete")).to_have_count(0)
    assert post(server, "call/DeleteActor", session_of(page), request={"actor": actor.ref}).status_code == 403
    shell = post(
        server, "terminal", session_of(page), **actor.ref, container="", size={"columns": 9, "rows": 9}
    )
    assert shell.json()["error"]["code"] == "PermissionDenied"
    visit(page, elsewhere)
    expect(page.get_by_text("You may not see")).to_be_visible()

    user.revoke()
    expect(page.get_by_label("Token")).to_be_visible()
    (tmp_path / "token").write_text(user.bearer)
    assert_failed(server.cli("console", "--token-file", tmp_path / "token", check=False), "token")


def test_the_list_follows_actors_and_their_tiers_in_more_tabs_than_there_are_connections(server, page, space):
    route = address(server, f"#/actors?atespace={space.name}")
    page.goto(route)
    expect(page.get_by_text("No actors yet")).to_be_visible()
    tabs = [page.context.new_page() for _ in range(6)]
    for tab in tabs:
        tab.goto(route)
    actor = space.launch(server.shell_template, labels={"team": "search"})
    for tab in tabs:
        expect(row(tab, actor.name)).to_contain_text(re.compile("running.*team=search"))
        tab.close()

    for change, tier in [
        (lambda: actor.demote("FROZEN"), "frozen"),
        (lambda: actor.suspend_to("LOCAL"), "local"),
        (lambda: actor.evict("REMOTE"), "remote"),
    ]:
        change()
        expect(row(page, actor.name).locator(".badge")).to_have_text(tier)
        expect(page.locator(f".tile.{tier} b")).to_have_text("1")

    page.context.set_offline(True)
    expect(page.get_by_role("status")).to_contain_text("cannot reach the server")
    actor.delete()
    page.context.set_offline(False)
    expect(page.get_by_text("No actors yet")).to_be_visible()


def test_the_buttons_take_an_actor_through_its_life(server, page):
    space, template = server.shared, server.shell_template
    page.goto(address(server, f"#/actors?atespace={space.name}"))
    button(page, "Launch").click()
    page.get_by_label("Template").select_option(template.metadata.name)
    page.get_by_label("Name").fill("Not A Name")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("name")
    page.get_by_label("Name").fill("pet")
    page.get_by_label("Labels").fill("kind=cat")
    confirm(page, "Launch")
    expect_tier(page, "running")
    actor = Actor(server, server.api.GetActor(actor=space.named("pet")))
    assert actor.get().labels == {"kind": "cat"}
    actor.set_policy(keep_snapshots=5)

    actor.mark("first")
    press(page, "Checkpoint")
    press(page, "Freeze")
    expect_tier(page, "frozen")
    first = actor.status.snapshots[-1].generation
    press(page, "Resume")
    expect_tier(page, "running")
    actor.mark("second")
    press(page, "Suspend")
    expect_tier(page, re.compile("resident|local"))
    expect(page.get_by_role("log")).to_contain_text(re.compile("woke.*saved.*frozen.*thawed.*suspended"))

    actor.mark("third")
    press(page, "Revert")
    confirm(page, "Revert")
    assert actor.marks() == ["second"] * 3
    open_tab(page, "snapshots")
    button(row(page, str(first)), "Roll back").click()
    confirm(page, "Roll back")
    assert actor.marks() == ["first"] * 3

    press(page, "Fork")
    page.get_by_label("Names").fill("kitten")
    confirm(page, "Fork")
    expect(page.get_by_role("heading", level=1)).to_have_text("shared / kitten")
    press(page, "Delete")
    confirm(page, "Cancel")
    assert "kitten" in names(server.api.ListActors(atespace=space.name).actors)
    press(page, "Delete")
    confirm(page, "Delete")
    expect(row(page, "pet")).to_be_visible()
    with refused("NOT_FOUND"):
        server.api.GetActor(actor=space.named("kitten"))


def test_what_an_actor_says_stays_text_and_its_pages_have_another_origin(server, page):
    actor = Atespace(server, "console").launch(server.shell_template, parameters={"note": MARKUP})
    actor.write("/dev/shm/site-80/index.html", f"<title>app</title>{MARKUP}".replace("onerror", "alt"))
    visit(page, actor, "logs")
    actor.sh(f"seq 2500 >&3; printf '\\033[31m%s\\n' '{MARKUP} é' >&3; wget http://example.test/; true")
    lines = page.get_by_role("log").locator(".text")
    expect(lines.last).to_have_text(f"{MARKUP} é")
    expect(lines.last).to_be_in_viewport()
    expect(lines).to_have_count(2000)
    page.get_by_label("Filter").fill("BOLD")
    expect(lines.filter(visible=True)).to_have_count(1)
    expect(page.locator(".facts")).to_contain_text(f"note={MARKUP}")
    expect(open_tab(page, "egress")).to_contain_text(re.compile("deny.*dns example.test"))

    press(page, "Open")
    with page.context.expect_page() as opened:
        confirm(page, "Open")
    app = opened.value
    expect(app).to_have_title("app")
    assert httpx.URL(app.url).host == f"{actor.name}.console.localhost"
    assert app.evaluate("[localStorage.length, opener]") == [0, None]
    assert app.evaluate("url => fetch(url).then(() => 'read', () => 'refused')", address(server)) == "refused"

    # What would be E2B's on any other host, or the actor's, is the console's on its own.
    with Browser(server) as http:
        assert http.get(address(server), headers={"hibernal-port": "80"}).text.count("/main.js") == 1
        for path, headers in [
            ("files?path=/etc/passwd&signature=v1_a", {}),
            ("sandboxes", {"x-api-key": server.token}),
        ]:
            reply = http.get(address(server, path), headers=headers)
            assert reply.json()["message"] == "the console has no such path"
            assert "trusted-types 'none'" in reply.headers["content-security-policy"]
        named = http.get(address(server), headers=actor.target | {"hibernal-token": server.token})
        assert (named.status_code, named.text) == (404, "no actor is served at the console's host\n")

    actor.send(f"echo '{MARKUP}' >&3; exit 3")
    expect(page.locator(".notice")).to_contain_text(MARKUP)
    expect(page.locator("main img, main b")).to_have_count(0)


def test_the_terminal_is_a_real_one(page, space):
    actor, keyboard = space.launch(), page.keyboard
    visit(page, actor, "terminal")
    screen = start_shell(page)

    def line(text):
        return screen.get_by_text(text, exact=True)

    keyboard.type("echo the-quick-brown-fox-$((6*7))x")
    keyboard.press("Backspace")
    keyboard.press("Enter")
    expect(line("the-quick-brown-fox-42")).to_be_visible()
    keyboard.press("ArrowUp")
    keyboard.press("Enter")
    expect(line("the-quick-brown-fox-42")).to_have_count(2)

    page.context.grant_permissions(["clipboard-write"])
    script = f"seq 300\r\nprintf '\\033[38;5;196m%s\\033[0m界\\n' '{MARKUP}'\r\n"
    page.evaluate("text => navigator.clipboard.writeText(text)", script)
    keyboard.press("Control+v")
    expect(line(MARKUP)).to_have_css("color", "rgb(255, 0, 0)")
    expect(line("界").last).to_be_in_viewport()
    expect(screen.locator(".history").get_by_text("7", exact=True)).to_have_count(1)

    keyboard.type("clear; printf '\\033[3;5H'; while :; do stty size >/tmp/size; sleep .1; done\n")
    expect(screen.locator(".cursor")).to_have_attribute("style", "translate: 4ch 2lh;")
    before = until(lambda: actor.run("cat /tmp/size; true"), "the size")
    page.set_viewport_size({"width": 1000, "height": 500})
    after = until(lambda: (size := actor.run("cat /tmp/size")) != before and size, "a new size")
    expect(screen.locator(".live > div")).to_have_count(int(after.split()[0]))
    keyboard.press("Control+c")
    expect(screen.locator(".live")).to_contain_text("#")

    keyboard.type("kept=memory; echo $kept\n")
    expect(line("memory")).to_be_visible()
    actor.suspend()
    expect(page.get_by_text("Type to wake it")).to_be_visible()
    expect_tier(page, re.compile("resident|local"))
    keyboard.type("echo still-$kept; exit 7\n")
    expect(line("still-memory")).to_be_visible()
    expect(page.get_by_text("The shell exited with code 7")).to_be_visible()

    start_shell(page)
    keyboard.type("sh -c 'echo be''gun; exec sleep 1234'\n")
    expect(line("begun")).to_be_visible()
    assert len(shells(actor)) == 1
    page.close()
    until(lambda: not shells(actor), "the shell to end")
    until(lambda: "sleep 1234" not in actor.run(["ps"]), "its job to end")


def test_a_session_has_four_terminals_and_they_end_with_it(server, space):
    actor, session = space.launch(), post(server, "sign-in", server.token).json()["session"]
    opening = actor.ref | {"container": "", "size": {"columns": 10**6, "rows": 0}}
    request = {"headers": {"authorization": f"Bearer {session}"}, "json": opening}
    with Browser(server) as http, contextlib.ExitStack() as replies:
        streams = [
            replies.enter_context(
                http.stream("POST", address(server, "api/terminal"), **request)
            ).iter_lines()
            for _ in range(4)
        ]
        for lines in streams:
            assert any("attached" in json.loads(line) for line in lines)
        assert [(it.command.terminal.columns, it.command.terminal.rows) for it in shells(actor)] == [
            (500, 1)
        ] * 4
        assert "close one first" in post(server, "terminal", session, **opening).json()["message"]
        post(server, "sign-out", session)
        until(lambda: not shells(actor), "the shells to end")


def test_templates_workers_and_wakes_are_shown(server, page, space):
    page.goto(address(server, f"#/templates?atespace={space.name}"))
    expect(page.get_by_text("No templates yet")).to_be_visible()
    space.template(space.shell("sleep 600"), name="slow", wait=False)
    cold = space.template(space.guest(), name="plain", golden=False)
    expect(row(page, "slow")).to_contain_text("building")
    server.api.DeleteActorTemplate(actor_template=space.named("slow"))
    space.template(space.shell("exit 3"), name="broken", wait=False)
    expect(row(page, "broken")).to_contain_text(re.compile("failed.*3"))
    button(page, "plain").click()
    expect(page.get_by_role("dialog")).to_contain_text(cold.metadata.uid)

    actor = space.launch(cold)
    page.goto(address(server, f"#/workers?atespace={space.name}"))
    [worker] = server.api.ListWorkers().workers
    expect(page.get_by_role("heading", name=worker.metadata.name)).to_contain_text("active")
    expect(row(page, actor.name)).to_contain_text(re.compile(r"\d MiB.*512 MiB"))

    for _ in range(2):
        actor.suspend()
        actor.resume()
    page.get_by_role("link", name="wakes").click()
    wakes = [it.wake for it in server.api.ListWakes(atespace=space.name).wakes]
    expect(page.locator(".plot circle")).to_have_count(len(wakes))
    booted = page.get_by_role("group", name="cold")
    expect(booted.locator("circle title").last).to_contain_text(actor.name)
    shown, unit = row(page, "cold").first.get_by_role("cell").nth(3).inner_text().split()
    seconds = wakes[-3].duration.ToNanoseconds() / 1e9
    assert float(shown) / {"ms": 1000, "s": 1}[unit] == pytest.approx(seconds, rel=0.05)


def test_it_is_served_under_a_domain_with_tls(start_server, tmp_path):
    authority = Authority(tmp_path)
    with (tmp_path / "log").open("w") as log:
        leaf = authority.issue("*.actors.test")
        server = start_server(
            "--domain", "actors.test", "--tls-cert", leaf.file, "--tls-key", leaf.file, log=log
        )
    url = httpx.URL(link(server))
    assert (url.scheme, url.host) == ("https", "console.actors.test")
    assert f"the console is at {url.copy_with(fragment=None)}" in (tmp_path / "log").read_text()
    with Browser(server, tls=trusting(server.ca), http2=True) as http:
        code = {"authorization": f"Bearer {url.fragment.removeprefix('code=')}"}
        assert "session" in http.post(address(server, "api/redeem"), headers=code).json()
    with Browser(server, tls=trusting(authority.pem)) as http:
        assert "/main.js" in http.get(url).text


def test_ten_thousand_actors_keep_the_document_small(server, page):
    space = Atespace(server, "crowd")
    source = space.actor(name="source")
    for start in range(0, CROWD, 1000):
        clones = [
            {"name": f"agent-{n}", "labels": {"shard": str(n % 100)}} for n in range(start, start + 1000)
        ]
        server.api.ForkActor(actor=source.ref, clones=clones)
    source.delete()
    page.goto(address(server, "#/actors?atespace=crowd"))
    total, shown, table = page.locator(".total"), page.locator(".rows .name"), page.locator(".table")
    expect(total).to_have_text("10,000")
    expect(shown.first).to_have_text("agent-0")

    # A newcomer finds its place, and leaves it, without the others being sorted again.
    page.evaluate(COUNT_COMPARISONS)
    newcomer = space.actor(name="agent-1a")
    expect(shown.nth(2)).to_have_text("agent-1a")
    newcomer.delete()
    expect(shown.nth(2)).to_have_text("agent-2")
    assert 0 < page.evaluate("comparisons") < 100

    table.evaluate("it => it.scrollTop = 5000 * it.querySelector('.rows .row').offsetHeight")
    expect(row(page, "agent-5000")).to_be_in_viewport()
    numbers = [int(name.removeprefix("agent-")) for name in shown.all_inner_texts()]
    assert numbers == list(range(numbers[0], numbers[0] + len(numbers)))
    assert page.locator("*").count() < 1000
    row(page, "agent-5001").get_by_role("link").focus()
    page.keyboard.press("End")
    expect(page.get_by_role("link", name="agent-9999")).to_be_focused()
    expect(row(page, "agent-9999")).to_be_in_viewport(ratio=0.9)

    page.keyboard.press("/")
    page.keyboard.type("shard=7")
    expect(total).to_have_text("100 of 10,000")
    page.keyboard.type(" AGENT-99")
    expect(shown).to_have_text(["agent-9907"])

    # One that is out of sight, and whose record does not change when it is frozen.
    hidden = Actor(server, server.api.GetActor(actor=space.named("agent-1")))
    hidden.resume()
    hidden.demote("FROZEN")
    page.get_by_label("Filter").fill("state:running")
    expect(shown).to_have_text(["agent-1"])
    page.get_by_label("Filter").fill("")
    page.locator(".tile.frozen").click()
    expect(shown).to_have_text(["agent-1"])
    page.locator(".tile.frozen").click()
    for _ in range(2):
        button(page, "Name").click()
    expect(shown.first).to_have_text("agent-9999")

    if loads := int(os.environ.get("HIBERNAL_CONSOLE_LOADS", "0")):
        first, whole = map(statistics.median, zip(*(time_load(page) for _ in range(loads)), strict=True))
        print(f"\nFirst rows after {first:.0f} ms, all {CROWD} after {whole:.0f} ms (medians of {loads})")


def time_load(page):
    """Milliseconds from a reload to the frames that show the first rows, and the full count."""
    page.reload(wait_until="commit")
    return page.evaluate("""async () => {
        const when = async (isShown) => {
            while (!isShown()) await new Promise(requestAnimationFrame);
            return performance.now();
        };
        return [
            await when(() => document.querySelector(".rows .name")),
            await when(() => document.querySelector(".total").textContent === "10,000"),
        ];
    }""")
