"""What goes into a store, and what comes back."""

import base64
import random

import pytest

from rig.api import ate
from rig.atespace import MIB
from rig.snapshots import is_stored, uri
from rig.waiting import until

CHECKSUMS = 'echo "$chain"; cat /root/chain /tmp/chain /data/* | md5sum; md5sum </dev/shm/ballast'
# Appends, overwrites in place, and replaces a file: each is a different kind of delta.
STEP = """
    chain=$(head -c 16 /dev/urandom | md5sum)
    for file in /root/chain /tmp/chain /data/chain; do echo "$chain" >>$file; done
    for file in /dev/shm/ballast /data/ballast; do
        dd if=/dev/urandom of=$file bs=4k count=1 seek=$((RANDOM % 256)) conv=notrunc 2>/dev/null
    done
    echo "$chain" >/data/next; mv /data/next /data/last
"""


def total(store, snapshot):
    return sum(store.sizes(uri(snapshot)).values())


@pytest.mark.parametrize("mode", ["SYNCHRONOUS", "ASYNCHRONOUS"])
def test_an_actor_comes_back_whole_from_the_store_alone(store, space, actor, mode):
    actor.mark("kept")
    actor.fill(mib=2)
    before = actor.ballast()
    suspended = actor.suspend(mode).actor
    assert is_stored(suspended.status.snapshots[-1]) == (mode == "SYNCHRONOUS")

    snapshot = actor.wait_for_upload()
    assert (actor.get().metadata.version > suspended.metadata.version) == (mode == "ASYNCHRONOUS")
    assert uri(snapshot) == f"{store.url}/atespaces/{space.name}/actors/{actor.uid}/snapshots/{snapshot.uuid}"
    assert {f"{uri(snapshot)}/manifest", f"{uri(snapshot)}/pack-0"} <= store.sizes().keys()

    actor.demote("REMOTE")
    assert actor.tier == "REMOTE"
    assert (actor.marks(), actor.ballast()) == (["kept"] * 3, before)
    wake = actor.status.last_wake
    assert wake.fidelity == ate.SNAPSHOT_FIDELITY_MEMORY
    assert wake.fetched_bytes >= 6 * MIB


def test_checksums_hold_over_cycles_through_every_tier(kind, store, actor):
    def by_call():
        actor.suspend()

    def by_idling():
        actor.set_policy(suspend_after=0.1)
        actor.wait_for("SUSPENDED")
        actor.wait_for_upload()
        actor.set_policy()

    def by_checkpoint():
        actor.checkpoint()
        actor.sh(STEP)
        actor.revert()

    ways = [(way, tier) for way in (by_call, by_idling) for tier in (None, "LOCAL", "PACKED", "REMOTE")]
    ways += [(by_checkpoint, None), (by_checkpoint, "REMOTE")]
    ways *= 10 if kind == "directory" else 1
    random.Random(3).shuffle(ways)

    actor.sh("head -c 1m /dev/urandom >/dev/shm/ballast; head -c 1m /dev/urandom >/data/ballast")
    for cycle, (put_away, tier) in enumerate(ways):
        before = actor.sh(STEP + CHECKSUMS)
        put_away()
        if tier:
            actor.evict(tier)
        assert actor.sh(CHECKSUMS) == before, (cycle, put_away.__name__, tier)
    assert int(actor.sh("wc -l </root/chain")) == len(ways)

    # However many snapshots came before it, one holds on to little more than its own data.
    own = uri(actor.wait_for_upload()).rpartition("/")[0]
    until(lambda: sum(store.sizes(own).values()) < 12 * MIB, "old packs to be collected")


def test_memory_and_files_come_from_one_instant(space):
    # The golden has files and a counter of its own, so that a mixture of the two snapshots would show.
    write = "echo $((n += 1)) >>/root/n; echo $n >>/data/n"
    actor = space.actor(space.template(space.shell(write)))
    actor.sh(f"(while :; do {write}; done) & writer=$!")
    for _ in range(2):
        actor.suspend_to("REMOTE")
        actor.resume()
        actor.checkpoint()
        actor.revert()
        actor.evict("REMOTE")
        actor.resume()
    # A number that is skipped or repeated would not match its line's.
    assert actor.sh("kill $writer; awk '$1 != FNR' /root/n /data/n; grep -qx 2 /data/n") == ""


def test_only_what_changed_is_stored(store, space):
    golden_ballast = "for f in /dev/shm /root /data; do head -c 4m /dev/urandom >$f/golden; done"
    actor = space.actor(space.template(space.shell(golden_ballast)))

    def stored_by(script):
        actor.sh(script)
        snapshot = actor.suspend("SYNCHRONOUS").actor.status.snapshots[-1]
        size = total(store, snapshot)
        assert snapshot.new_bytes == pytest.approx(size, rel=0.1)
        actor.demote("PACKED")
        return size

    assert stored_by(":") < MIB
    assert 8 * MIB < stored_by("for f in /dev/shm /data; do head -c 4m /dev/urandom >$f/own; done") < 9 * MIB
    assert stored_by("echo more >>/data/own; mv /root/golden /root/moved; cp /data/own /root/copy") < MIB
    assert stored_by("truncate -s 1G /data/sparse; head -c 8m /dev/zero >/root/zeros") < MIB


def test_nothing_can_be_read_from_the_store(server, store, space):
    # Random bytes, which compression alone would leave as they are.
    secrets = {place: random.Random(place).randbytes(16 << 10) for place in ("/dev/shm", "/root", "/data")}
    word = "sk-Zq7LwX2vKd9RbT4mHy6NcJ8u"
    env = [{"name": "API_KEY", "value": word}]
    actor = space.actor(space.template(space.shell(env=env)))
    for place, secret in secrets.items():
        actor.sh(f"echo {base64.b64encode(secret).decode()} | base64 -d >{place}/$API_KEY")
    actor.suspend("SYNCHRONOUS")
    samples = [word.encode(), *(secret[5000:5032] for secret in secrets.values())]

    objects = store.sizes(f"{store.url}/atespaces/{space.name}/")
    stored = b"".join(name.encode() + store.read(name) for name in objects)
    assert len(objects) >= 4
    assert [sample for sample in samples if sample in stored] == []

    # The same search does find them in the node's own restore files.
    plain = [file.read_bytes() for file in server.cached("plain")]
    assert all(any(sample in content for content in plain) for sample in samples[:2])
    actor.demote("REMOTE")
    for place, secret in secrets.items():
        assert base64.b64decode(actor.sh(f"base64 {place}/{word}")) == secret
