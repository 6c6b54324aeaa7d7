"""What is done to an actor without a call: idling, deleting and recovering."""

import time

import pytest

from rig.api import ate, names, policy, refused
from rig.waiting import until

IDLE = 0.4
# Long enough for an idle policy to have acted several times over.
A_WHILE = 1.5
SUSPENDING = policy(suspend_after=IDLE)


def assert_left_awake(actor):
    before = actor.status.last_assigned_generation
    time.sleep(A_WHILE)
    assert (actor.tier, actor.status.last_assigned_generation) == ("RUNNING", before)


def ask_node(actor, path, method="POST"):
    """The status of the reply to a request from inside the sandbox to the node."""
    request = rf"{method} {path} HTTP/1.1\r\nHost: node\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
    # The pause keeps the connection open for the reply.
    return int(actor.sh(f"(printf '{request}'; sleep 0.2) | nc 169.254.17.1 80").split()[1])


def holds(actor):
    return sorted(hold.name for hold in actor.status.holds)


def test_without_a_policy_an_idle_actor_is_left_alone(actor):
    actor.resume()
    assert_left_awake(actor)


def test_an_idle_actor_is_frozen_and_then_suspended(space):
    actor = space.actor(space.template(policy=policy(freeze_after=IDLE, suspend_after=2)))
    assert actor.count() == 1
    until(lambda: actor.tier == "FROZEN", "it to freeze")
    last_used = time.monotonic()
    assert actor.count() == 2
    until(lambda: actor.tier == "FROZEN", "it to freeze again")
    actor.wait_for("SUSPENDED")
    assert time.monotonic() - last_used >= 2
    assert actor.count() == 3


def test_an_actors_policy_overrides_its_templates_field_by_field(space):
    template = space.template(policy=policy(freeze_after=IDLE, suspend_after=IDLE))
    plain, never = space.actor(template), space.actor(template, policy=policy(suspend_after=0))
    never.resume()
    plain.resume()
    plain.wait_for("SUSPENDED")
    until(lambda: never.tier == "FROZEN", "it to freeze")
    time.sleep(A_WHILE)
    assert never.tier == "FROZEN"
    never.set_policy()
    never.wait_for("SUSPENDED")


def test_an_open_request_is_activity(space):
    actor = space.actor(policy=SUSPENDING | policy(freeze_after=IDLE))
    assert actor.sh(f"sleep {A_WHILE}; echo done") == "done"
    assert actor.wait_for("SUSPENDED").last_assigned_generation == 2


def test_cpu_use_is_activity(space):
    actor = space.actor(policy=SUSPENDING)
    actor.sh("(while :; do :; done) & worker=$!")
    assert_left_awake(actor)
    actor.sh("kill $worker")
    actor.wait_for("SUSPENDED")


def test_a_hold_wakes_an_actor_and_keeps_it_awake_until_it_ends(space):
    actor = space.actor(policy=SUSPENDING)
    assert actor.hold(0).status.state == ate.ACTOR_STATE_SUSPENDED
    [hold] = actor.hold(600, "job").status.holds
    assert (hold.name, hold.expire_time.seconds) == ("job", pytest.approx(time.time() + 600, abs=60))
    actor.hold(600, "other")
    actor.hold(0, "other")
    assert holds(actor) == ["job"]
    assert_left_awake(actor)

    replaced = time.monotonic()
    actor.hold(1, "job")
    assert not actor.wait_for("SUSPENDED").holds
    assert time.monotonic() - replaced >= 1


def test_holds_are_bounded_and_end_with_a_suspend(actor):
    for seconds in (-1, 24 * 3600 + 1):
        with refused("INVALID_ARGUMENT", "duration"):
            actor.hold(seconds)
    for number in range(32):
        actor.hold(600, f"hold-{number}")
    with refused(("RESOURCE_EXHAUSTED", "FAILED_PRECONDITION"), "32"):
        actor.hold(600, "one-more")
    actor.suspend()
    assert not actor.resume().actor.status.holds


def test_an_actor_can_hold_itself_awake(space):
    actor = space.actor(policy=SUSPENDING)
    assert ask_node(actor, "/holds/thinking?seconds=600", "PUT") == 204
    for bad in ("/holds/a?seconds=soon", "/holds/a?seconds=86401", "/holds/Not_A_Label?seconds=1", "/other"):
        assert ask_node(actor, bad) in (400, 404)
    assert holds(actor) == ["thinking"]
    assert_left_awake(actor)
    assert ask_node(actor, "/holds/thinking", "DELETE") == 204
    actor.wait_for("SUSPENDED")


def test_an_actor_can_ask_for_its_own_suspend(space):
    actor, bystander = space.actor(), space.actor()
    bystander.resume()
    for count, tier in enumerate([None, "LOCAL", None], start=1):
        assert actor.count() == count
        assert ask_node(actor, "/suspend") == 202
        actor.wait_for("SUSPENDED")
        if tier:
            actor.evict(tier)
    assert bystander.state == "RUNNING"


def test_holds_and_policies_go_on_after_a_kill(start_server):
    server = start_server()
    actor = server.shared.actor(policy=SUSPENDING)
    actor.hold(600, "job")
    server.kill()
    server.start()
    assert holds(actor) == ["job"]
    assert_left_awake(actor)
    assert ask_node(actor, "/holds/job?seconds=0") == 204
    actor.wait_for("SUSPENDED")


def test_an_actor_is_deleted_after_a_time_suspended_or_crashed(server, api, space):
    running, suspended, crashed = actors = [space.actor() for _ in range(3)]
    unruled = space.actor()
    for actor in actors:
        actor.resume()
        actor.set_policy(delete_after=1)
    crashed.send("exit 1")
    started = time.monotonic()
    suspended.suspend()

    def left():
        return set(names(api.ListActors(atespace=space.name).actors))

    until(lambda: left() == {running.name, unruled.name}, "two actors to be deleted")
    assert time.monotonic() - started >= 1
    until(lambda: not server.stored(space.name), "their snapshots to go")
    assert running.count() == 1


def test_a_policy_cannot_hold_a_negative_time(space):
    with refused("INVALID_ARGUMENT", "policy.suspend_after"):
        space.actor(policy=policy(suspend_after=-1))
    with refused("INVALID_ARGUMENT", "policy.delete_after"):
        space.template(policy=policy(delete_after=-1))


def test_a_crashed_actor_recovers_from_its_newest_snapshot_ever_more_slowly(space):
    actor = space.actor(policy=policy(on_crash="ON_CRASH_RECOVER"))
    actor.mark("saved")
    actor.checkpoint()
    for crashes in range(1, 6):
        actor.mark("lost")
        crashed = time.monotonic()
        actor.send("exit 1")
        until(
            lambda crashes=crashes: actor.status.recoveries == crashes or actor.state == "CRASHED", "a crash"
        )
        # This request is parked until the actor is back.
        assert actor.marks() == ["saved"] * 3
        assert time.monotonic() - crashed >= 0.1 * 2 ** (crashes - 1)
        assert actor.status.recoveries == crashes


def test_recovery_needs_no_request_and_outlasts_failed_restores_and_a_kill(gated, runsc):
    actor = gated.shared.actor(policy=policy(on_crash="ON_CRASH_RECOVER"))
    assert actor.count() == 1
    actor.checkpoint()
    with runsc.gate("fail-restore"):
        actor.send("exit 1")
        until(lambda: actor.status.recoveries >= 2 and actor.state == "CRASHED", "two attempts")
        gated.kill()
    gated.start()
    actor.wait_for("RUNNING")
    assert actor.count() == 2


def test_an_actor_may_opt_out_of_recovery(space):
    template = space.template(golden=False, policy=policy(on_crash="ON_CRASH_RECOVER"))
    stays, recovers = space.actor(template, policy=policy(on_crash="ON_CRASH_STAY")), space.actor(template)
    stays.send("exit 1")
    stays.wait_for("CRASHED")
    recovers.send("exit 1")
    until(lambda: recovers.status.recoveries == 1 and recovers.state == "RUNNING", "a recovery")
    assert (stays.state, stays.status.recoveries) == ("CRASHED", 0)
