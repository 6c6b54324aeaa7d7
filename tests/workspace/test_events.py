"""Progress events that an actor posts, and the watch of actors' records."""

import itertools
import os
import time

import pytest

from rig.access import outcome
from rig.api import ate, ours, refused
from rig.atespace import Atespace
from rig.browser import Browser

EVENTS = "/.hibernal/events"


def post(actor, body, query="", method="POST"):
    """The status and body of the reply to a request that the actor makes."""
    body = os.fsencode(body)
    head = f"{method} /events{query} HTTP/1.1\r\nHost: node\r\nContent-Length: {len(body)}\r\n\r\n"
    # Its input stays open, so that it waits for the reply.
    reader = actor.exec(["nc", "169.254.17.1", "80"], open_input=True)
    outcome(actor.feed, reader.pid, head.encode() + body)
    reply = reader.finish().stdout.decode()
    return int(reply.split()[1]), reply.partition("\r\n\r\n")[2]


def emit(actor, body, query=""):
    status, number = post(actor, body, query)
    assert status == 200, number
    return int(number)


def stream(actor, **fields):
    return actor.server.api.StreamEvents(actor=actor.ref, **fields)


def stored(actor, **fields):
    return [(event.id, event.type, event.data) for event in stream(actor, **fields)]


def server_sent(reply):
    """Parses an event stream as a browser does."""
    assert (reply.status_code, reply.headers["content-type"].partition(";")[0]) == (200, "text/event-stream")
    fields = {}
    for line in reply.iter_lines():
        name, _, value = line.partition(":")
        if line:
            fields.setdefault(name, []).append(value.removeprefix(" "))
            continue
        if "data" in fields:
            yield int(*fields["id"]), "".join(fields.get("event", [])), "\n".join(fields["data"])
        fields = {}


def first_server_sent(actor, count, **headers):
    with actor.server.gateway.stream("GET", EVENTS, headers=actor.target | headers) as reply:
        return list(itertools.islice(server_sent(reply), count))


def test_events_are_numbered_for_each_actor_and_read_without_waking_it(space):
    actor, other = space.launch(), space.launch()
    events = [(1, "", "plain"), (2, "step", '{"名前": 1}'), (3, "", " two\n\nid: 9\n"), (4, "done", "")]
    assert [emit(actor, data, kind and f"?type={kind}") for _, kind, data in events] == [1, 2, 3, 4]
    assert emit(other, "its own") == 1
    actor.suspend()
    assert stored(actor) == first_server_sent(actor, 4) == events
    assert stored(actor, after_id=2) == first_server_sent(actor, 2, **{"last-event-id": "2"}) == events[2:]
    assert stored(actor, after_id=4) == []
    assert next(stream(actor)).time.seconds == pytest.approx(time.time(), abs=60)
    assert actor.state == "SUSPENDED"


def test_followers_get_each_event_across_suspends_until_the_actor_is_deleted(server, space):
    actor = space.launch()
    by_grpc = stream(actor, follow=True)
    with server.gateway.stream("GET", EVENTS, headers=actor.target) as reply:
        by_http = server_sent(reply)
        for number in (1, 2):
            emit(actor, f"event {number}")
            assert (next(by_grpc).id, next(by_http)) == (number, (number, "", f"event {number}"))
            actor.suspend()
        actor.delete()
        assert (list(by_grpc), list(by_http)) == ([], [])
    with refused("NOT_FOUND"):
        stored(actor)
    assert stored(space.actor(name=actor.name)) == []


def test_a_revert_reuses_no_id_and_a_fork_starts_anew(space):
    actor = space.launch()
    [fork] = actor.fork("fork")
    emit(actor, "before")
    actor.revert()
    assert (emit(actor, "after"), emit(fork, "own")) == (2, 1)
    assert stored(fork) == [(1, "", "own")]


def test_a_bad_event_is_refused_and_takes_no_id(space):
    actor = space.launch()
    assert post(actor, b"\xff")[0] == post(actor, "a", "?type=Not%20A%20Label")[0] == 400
    assert post(actor, "x" * (64 * 1024 + 1))[0] == 413
    assert post(actor, "", method="GET")[0] == 404
    assert emit(actor, "x" * 64 * 1024) == 1
    assert stored(actor) == [(1, "", "x" * 64 * 1024)]
    with refused("INVALID_ARGUMENT", "after_id"):
        stored(actor, after_id=-1)
    assert actor.request("GET", EVENTS, headers={"last-event-id": "soon"}).status_code == 400


def test_the_last_thousand_are_kept(space):
    actor = space.launch()
    posting = "seq 1005 | xargs -I @ wget -qO- --post-data @ http://169.254.17.1/events"
    assert actor.run(posting, timeout=200).split() == [str(number) for number in range(1, 1006)]
    assert stored(actor) == [(number, "", str(number)) for number in range(6, 1006)]


def test_server_sent_events_need_a_token_or_a_link(api, server, space):
    actor = space.launch()
    emit(actor, "private")
    made = api.CreateActorLink(actor=actor.ref, path=EVENTS)
    with Browser(server) as browser:
        assert browser.get(made.url.rstrip("/") + EVENTS).status_code == 401
        with browser.stream("GET", made.link, follow_redirects=True) as reply:
            assert next(server_sent(reply)) == (1, "", "private")

    actor.update(public_ports=[80])
    with Browser(server) as browser, browser.stream("GET", made.url.rstrip("/") + EVENTS) as reply:
        assert reply.status_code == 401


# The watch


def summary(change):
    return ours.ChangeKind.Name(change.kind).removeprefix("CHANGE_KIND_"), change.actor.metadata.name


class Watch:
    """`present` names the actors that a new watch begins with."""

    def __init__(self, server, **fields):
        self.stream = server.api.WatchActors(**fields)
        self.revision = fields.get("after_revision")
        self.present = []
        while self.revision is None:
            change = next(self.stream)
            if change.kind == ours.CHANGE_KIND_SYNCED:
                self.revision = change.revision
            else:
                assert (change.kind, change.revision) == (ours.CHANGE_KIND_PRESENT, 0)
                self.present.append(change.actor.metadata.name)

    def up_to(self, kind, actor):
        """The changes that come next, with this one last. It ends the watch."""
        changes = []
        for change in self.stream:
            if change.kind != ours.CHANGE_KIND_SYNCED:
                assert change.revision > self.revision
                changes.append(change)
            self.revision = change.revision
            if summary(change) == (kind, actor.name):
                self.stream.cancel()
                return changes
        raise AssertionError("the watch ended")


def test_a_watch_tells_an_actors_whole_life_and_resumes_anywhere(server, space):
    old = space.actor()
    watch = Watch(server, atespace=space.name)
    assert watch.present == [old.name]
    actor = space.launch()
    actor.suspend()
    actor.delete()

    changes = watch.up_to("DELETED", actor)
    assert [kind for kind, _ in map(summary, changes)] == [
        "CREATED",
        *["UPDATED"] * (len(changes) - 2),
        "DELETED",
    ]
    states = [state for state, _ in itertools.groupby(it.actor.status.state for it in changes[:-1])]
    expected = ["SUSPENDED", "RESUMING", "RUNNING", "SUSPENDING", "SUSPENDED"]
    assert [ate.ActorState.Name(it).removeprefix("ACTOR_STATE_") for it in states[:5]] == expected
    for at, change in enumerate(changes[:-1], start=1):
        resumed = Watch(server, atespace=space.name, after_revision=change.revision)
        assert resumed.up_to("DELETED", actor) == changes[at:]


def test_a_watch_is_narrowed_by_atespace_name_and_label(server, space):
    old = space.actor(name="old", labels={"watched": space.name})
    space.actor(name="old-plain")
    by_atespace, by_name = Watch(server, atespace=space.name), Watch(server, **space.named("last"))
    by_label = Watch(server, selector={"match_labels": {"watched": space.name}})
    assert (by_name.present, by_label.present) == ([], [old.name])

    elsewhere = Atespace(server).actor(name="elsewhere", labels={"watched": space.name})
    space.actor(name="plain")
    last = space.actor(name="last", labels={"watched": space.name})
    seen = [
        [name for _, name in map(summary, it.up_to("CREATED", last))]
        for it in (by_atespace, by_name, by_label)
    ]
    assert seen == [["plain", "last"], ["last"], ["elsewhere", "last"]]
    elsewhere.delete()


def test_a_watch_that_begins_amid_changes_misses_none(server, space, background):
    creating = [background(space.actor) for _ in range(40)]
    creating[5].result()
    watch = Watch(server, atespace=space.name)
    created = {call.result().name for call in creating}
    last = space.actor()
    later = [name for _, name in map(summary, watch.up_to("CREATED", last))]
    assert {*watch.present, *later} == {*created, last.name}


def test_a_revision_that_is_not_kept_is_out_of_range(server, space):
    actor, oldest = space.actor(), Watch(server, atespace=space.name).revision
    actor.fill_the_journal()
    for revision in (oldest, 1 << 60):
        with refused("OUT_OF_RANGE"):
            next(server.api.WatchActors(after_revision=revision))
    with refused("INVALID_ARGUMENT", "after_revision"):
        next(server.api.WatchActors(after_revision=-1))


def test_events_and_revisions_are_kept_across_restarts(apart):
    server, actor = apart.server, apart.launch()
    watch = Watch(server, atespace=apart.name)
    emit(actor, "first")
    missed = apart.actor(server.guest_template)
    server.kill()
    server.start()
    emit(actor, "second")
    following = stream(actor, after_id=1, follow=True), Watch(server, atespace=apart.name)
    assert next(following[0]).data == "second"

    # Streams without end must not hold up the stop.
    server.restart()
    emit(actor, "third")
    assert first_server_sent(actor, 2, **{"last-event-id": "1"}) == [(2, "", "second"), (3, "", "third")]
    assert [data for _, _, data in stored(actor)] == ["first", "second", "third"]
    missed.delete()
    changes = Watch(server, atespace=apart.name, after_revision=watch.revision).up_to("DELETED", missed)
    assert summary(changes[0]) == ("CREATED", missed.name)
