"""What an actor is told about itself, its wake hook, and running to completion."""

import json
import time

import pytest

from rig.access import outcome
from rig.actor import Actor
from rig.api import ate, names, policy, ref, refused
from rig.atespace import Atespace, unique
from rig.waiting import until

OWN = "/.hibernal/actor"
ODD = {"prompt": 'say "hi"\n\t名前 \\ $HOME', "empty": "", "number": "3.10"}


def told(actor, name):
    text = actor.read(f"{OWN}/{name}").decode()
    return json.loads(text) if name.endswith(".json") else text.strip()


def test_an_actor_reads_who_it_is_but_not_its_annotations(space):
    actor = space.launch(labels={"example.com/team": "a"}, parameters=ODD, annotations={"note": "unseen"})
    assert [told(actor, name) for name in ("name", "atespace", "uid")] == [actor.name, space.name, actor.uid]
    assert (told(actor, "labels.json"), told(actor, "parameters.json")) == ({"example.com/team": "a"}, ODD)
    assert json.loads(actor.run(f"cat {OWN}/parameters.json", user="1000")) == ODD
    assert "unseen" not in actor.run(f"cat {OWN}/*")
    assert actor.get().annotations == {"note": "unseen"}


def test_an_update_is_seen_whether_the_actor_runs_or_not(space):
    actor = space.launch(parameters={"step": "a long first value"})
    for step, prepare in enumerate([lambda: None, actor.suspend, lambda: actor.suspend_to("LOCAL")]):
        prepare()
        actor.update(parameters={"step": str(step)}, labels={"step": str(step)})
        assert told(actor, "parameters.json") == told(actor, "labels.json") == {"step": str(step)}
    actor.update(parameters={})
    assert told(actor, "parameters.json") == {}


@pytest.mark.parametrize(
    "fields",
    [
        {"labels": {"no spaces": "a"}},
        {"labels": {"a": "x" * 64}},
        {"labels": {f"k{number}": "" for number in range(65)}},
        {"parameters": {f"k{number}": "" for number in range(257)}},
        {"parameters": {"a": "x" * 256 * 1024}},
        {"annotations": {"a": "x" * 256 * 1024}},
    ],
    ids=["key", "value", "labels", "parameters", "size", "annotations"],
)
def test_labels_and_parameters_are_bounded(space, fields):
    with refused("INVALID_ARGUMENT", f"actor.{next(iter(fields))}"):
        space.actor(**fields)


def test_the_largest_parameters_arrive(space):
    parameters = {f"{number:03}": "\x01" * 1021 for number in range(256)}
    assert told(space.launch(parameters=parameters), "parameters.json") == parameters


# It notes the time before each look, until it finds parameters of its own. A look that a snapshot cuts
# in two may see half of each, so it reads them again.
POLLER = f"""
while now=$EPOCHREALTIME; read -r found <{OWN}/parameters.json; [ "${{found#*mine}}" = "$found" ]; do
    last_without=$now
done
echo "$last_without $(cat {OWN}/parameters.json)" >/data/first-sight"""


def assert_never_ran_without_its_parameters(actor, created):
    actor.run("until [ -s /data/first-sight ]; do sleep 0.02; done")
    last_without, found = actor.read("/data/first-sight").split(b" ", 1)
    assert float(last_without) < created
    assert json.loads(found)["mine"] == actor.name


def test_a_forks_first_instruction_sees_its_own_parameters(server, api, space):
    inherited = {"labels": {"a": "1", "b": "1"}, "parameters": {"a": "1"}, "annotations": {"a": "1"}}
    source = space.launch(**inherited, alarms=[{"name": "daily", "cron": "@daily"}])
    source.exec(f"last_without=$EPOCHREALTIME; echo go; {POLLER}").expect("go")
    spec = {"name": "own", "labels": {"b": "2"}, "parameters": {"mine": "own"}, "annotations": {"b": "2"}}
    spec["alarms"] = [{"name": "yearly", "cron": "@yearly"}]
    clones = api.ForkActor(actor=source.ref, names=["plain"], clones=[spec]).actors
    own, plain = sorted(clones, key=lambda it: it.metadata.name)
    source.delete()
    assert_never_ran_without_its_parameters(Actor(server, own), time.time())

    assert {field: getattr(plain, field) for field in inherited} == inherited
    assert (own.labels, own.annotations) == ({"a": "1", "b": "2"}, {"a": "1", "b": "2"})
    assert own.parameters == {"a": "1", "mine": "own"}
    assert ([alarm.name for alarm in own.alarms], list(plain.alarms)) == (["yearly"], [])
    assert own.alarms[0].time.seconds > time.time()
    with refused("INVALID_ARGUMENT"):
        api.ForkActor(actor=ref(own), names=["twice"], clones=[{"name": "twice"}])


def test_a_spare_has_its_parameters_when_it_goes_on(space):
    setup = f'at_boot="$(cat {OWN}/generation) $(cat {OWN}/parameters.json)"; ({POLLER}) &'
    template = space.template(space.shell(setup), limits={"cpu_millicores": 500})

    def from_a_spare():
        name, created = unique("actor"), time.time()
        actor = space.launch(template, name, parameters={"mine": name})
        return actor.status.last_wake.tier == ate.WAKE_TIER_SPARE and (actor, created)

    actor, created = until(from_a_spare, "a spare", interval=0.5)
    assert_never_ran_without_its_parameters(actor, created)
    assert (actor.sh("echo $at_boot"), told(actor, "generation")) == ("0 {}", "1")


def test_actors_are_listed_by_label_and_by_uid(api, space):
    labelled = [space.actor(labels={"odd": str(number % 2), "all": "yes"}) for number in range(5)]
    space.actor()

    def listed(**fields):
        found, token = [], ""
        while True:
            page = api.ListActors(
                atespace=space.name, options={"page_size": 2, "page_token": token}, **fields
            )
            found += names(page.actors)
            if not (token := page.next_page_token):
                return set(found)

    assert listed(selector={"match_labels": {"odd": "1", "all": "yes"}}) == {it.name for it in labelled[1::2]}
    assert listed(selector={"match_labels": {"odd": "2"}}) == set()
    assert listed(uid=labelled[3].uid) == {labelled[3].name}
    assert names(api.ListActors(uid=labelled[3].uid).actors) == [labelled[3].name]


# Waking


def hooked(space, script, **fields):
    return space.shell(wake_hook={"command": ["/bin/sh", "-c", script]} | fields)


def test_the_hook_runs_once_at_each_wake_before_any_request(api, space):
    note = f"echo $HIBERNAL_GENERATION $(cat {OWN}/generation) $HIBERNAL_CLONED $(cat {OWN}/name)"
    template = space.template(hooked(space, f"sleep 0.1; {note} | tee /dev/shm/hook"))
    generations = {}

    def is_cloned(actor):
        given, in_file, cloned, name = actor.sh("cat /dev/shm/hook").split()
        generation = actor.status.wake_generation
        assert (int(given), int(in_file), name) == (generation, generation, actor.name)
        assert generation > max(generations.setdefault(name, []), default=0)
        generations[name].append(generation)
        return {"0": False, "1": True}[cloned]

    actor = space.actor(template)
    assert is_cloned(actor)
    actor.suspend()
    assert not is_cloned(actor)
    actor.suspend_to("LOCAL")
    assert not is_cloned(actor)
    actor.revert()
    assert is_cloned(actor)
    actor.roll_back(actor.checkpoint().status.last_assigned_generation)
    assert is_cloned(actor)
    assert is_cloned(*actor.fork("fork"))
    assert is_cloned(space.actor(template, source_tag=ref(actor.tag(live=True))))

    # A checkpoint, a fork, a tag and a thaw are no wakes.
    actor.demote("FROZEN")
    assert int(actor.sh(f"cat {OWN}/generation")) == generations[actor.name][-1]
    assert [int(line.split()[0]) for line in actor.logs().splitlines()] == generations[actor.name]


def test_the_hook_is_told_that_a_cold_start_is_no_clone(space):
    actor = space.cold_actor(hooked(space, "echo $HIBERNAL_GENERATION $HIBERNAL_CLONED >/tmp/hook"))
    assert actor.read("/tmp/hook") == b"1 0\n"


@pytest.mark.parametrize(
    "script", ["echo no good; exit 3", "echo no good; sleep 600"], ids=["fails", "hangs"]
)
def test_a_hook_that_fails_or_hangs_crashes_the_actor(space, script):
    actor = space.cold_actor(hooked(space, script, timeout_seconds=1))
    assert outcome(actor.resume) != "OK"
    crash = actor.wait_for("CRASHED").crash
    assert "hook" in crash.message
    actor.wait_for_log("no good")


# Completion


def job(space, script, **fields):
    container = {"guest_only": False, "runs_to_completion": True, "command": ["/bin/sh", "-c", script]}
    return space.guest(**container | fields)


def completion(actor):
    until(lambda: actor.status.HasField("completion") or actor.state == "CRASHED", "the job to end")
    status = actor.wait_for("SUSPENDED", "CRASHED")
    assert not status.HasField("crash")
    assert status.completion.time.seconds == pytest.approx(time.time(), abs=120)
    return status.completion.exit_code


def job_template(space, *containers, **fields):
    """With no word on a golden snapshot."""
    spec = space.spec(*containers, **fields) | {"snapshot_config": None}
    return space.server.api.CreateActorTemplate(actor_template=spec)


def test_a_job_completes_with_its_status_and_keeps_its_results(space):
    script = f"echo run >>/data/runs; echo done; eval $(cut -d '\"' -f 4 {OWN}/parameters.json)"
    template = job_template(space, job(space, script), policy=policy(on_crash="ON_CRASH_RECOVER"))
    assert template.snapshot_config.golden_snapshot_config.mode == ate.GOLDEN_SNAPSHOT_MODE_DISABLED
    endings = {"exit 0": 0, "exit 3": 3, "kill -9 $$": 137}
    actors = [space.launch(template, parameters={"end": ending}) for ending in endings]
    assert [completion(actor) for actor in actors] == list(endings.values())

    actor = actors[1]
    ended = actor.status.completion
    actor.evict("LOCAL")
    assert (actor.read("/data/runs"), actor.run("cat /data/runs")) == (b"run\n", "run")
    status = actor.suspend().actor.status
    assert (status.completion, status.recoveries, actor.logs()) == (ended, 0, "done\n")


def test_a_job_whose_memory_is_not_kept_is_not_repeated(space):
    template = space.template(job(space, "echo run >>/data/runs; exit 3"), golden=False, fidelity="ROOTFS")
    actor = space.launch(template)
    assert completion(actor) == 3
    ended = actor.status.completion
    assert actor.run("sleep 0.2; cat /data/runs") == "run"
    assert (actor.state, actor.status.completion) == ("RUNNING", ended)


def test_a_job_goes_on_across_a_suspend_and_in_a_fork(space):
    script = "until [ -s /data/status ]; do sleep 0.02; done; exit $(cat /data/status)"
    actor = space.launch(job_template(space, job(space, script), space.guest(name="side")))
    actor.suspend_to("LOCAL")
    assert not actor.status.HasField("completion")
    for status, each in enumerate([*actor.fork("fork"), actor], start=4):
        each.write("/data/status", str(status))
        assert completion(each) == status


def test_a_job_that_crashes_has_not_completed(space):
    quitter = job(space, "until [ -e /data/go ]; do sleep 0.02; done", name="side", runs_to_completion=False)
    with_quitter = space.launch(job_template(space, job(space, "sleep 600"), quitter))
    outcome(with_quitter.write, "/data/go", "")
    greedy = job(space, "until [ -e /data/go ]; do sleep 0.02; done; tail /dev/zero")
    too_large = space.launch(job_template(space, greedy, limits={"memory_bytes": 32 << 20}))
    outcome(too_large.write, "/data/go", "")
    missing = space.actor(job_template(space, job(space, "", command=["/missing"])))
    outcome(missing.resume)

    for actor, reason in {
        with_quitter: "EXITED",
        too_large: "OUT_OF_MEMORY",
        missing: "START_FAILED",
    }.items():
        status = actor.wait_for("CRASHED")
        assert ate.CrashReason.Name(status.crash.reason) == f"CRASH_REASON_{reason}"
        assert not status.HasField("completion")


def test_a_job_that_ends_while_no_server_runs_has_completed(apart):
    script = "until [ -e /data/go ]; do sleep 0.02; done; touch /data/gone; exit 9"
    actor = apart.launch(job_template(apart, job(apart, script)))
    apart.server.kill()
    assert actor.from_outside("touch go")
    until(lambda: actor.from_outside("test -e gone"), "the job to end")
    apart.server.start()
    assert completion(actor) == 9


def test_a_job_has_completed_though_the_server_was_killed_while_saving_it(gated, runsc):
    space = Atespace(gated)
    with runsc.gate("before-checkpoint") as until_reached:
        actor = space.launch(job_template(space, job(space, "exit 9")))
        until_reached()
        gated.kill()
    gated.start()
    assert completion(actor) == 9


def test_a_template_that_makes_no_sense_is_refused(space):
    for field, containers in {
        "only one": [job(space, "true"), job(space, "true", name="second")],
        "guest_only": [space.guest(runs_to_completion=True)],
        "wake_hook.command": [space.guest(wake_hook={})],
        "wake_hook.timeout_seconds": [hooked(space, "true", timeout_seconds=3601)],
    }.items():
        with refused("INVALID_ARGUMENT", field):
            space.template(*containers)


def test_a_live_tag_leaves_its_source_running(server, space):
    source = space.launch()
    source.write("/root/file", "kept")
    reader = source.exec(["cat"], open_input=True)
    with refused("FAILED_PRECONDITION"):
        source.tag()
    for fidelity, commands in {"MEMORY": {reader.pid}, "ROOTFS": set()}.items():
        tag = source.tag(fidelity.lower(), live=True, fidelity=f"SNAPSHOT_FIDELITY_{fidelity}")
        clone = Actor(
            server, server.api.LaunchActor(actor={"metadata": space.named(""), "source_tag": ref(tag)})
        )
        assert (clone.processes().keys(), clone.read("/root/file")) == (commands, b"kept")
    source.feed(reader.pid, "uncut", last=True)
    assert reader.finish().stdout == b"uncut"
