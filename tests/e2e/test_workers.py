"""Workers, and which of them an actor may run on."""

import pytest

from rig.api import ate, names, ref, refused
from rig.atespace import MIB, Atespace, unique

LOCAL = {"name": "local"}


@pytest.fixture
def worker(api):
    fields = ("worker_namespace", "worker_pool", "worker_pod", "worker_pod_uid", "node_name")
    worker = api.CreateWorker(worker={"metadata": {"name": unique("worker")}} | dict.fromkeys(fields, "x"))
    yield worker
    api.DeleteWorker(worker=ref(worker))


def assert_no_room(actor):
    with refused("RESOURCE_EXHAUSTED"):
        actor.resume()
    assert actor.state == "SUSPENDED"


def test_the_built_in_worker_is_active_and_stays(api):
    status = api.GetWorker(worker=LOCAL).status
    assert (status.state, status.capacity.actors) == (ate.WORKER_STATE_ACTIVE, 1000)
    assert status.capacity.cpu_millicores > 0
    assert status.capacity.memory_bytes > 0
    assert [each.sandbox_class for each in status.sandbox_classes] == ["gvisor"]
    with refused("FAILED_PRECONDITION"):
        api.DeleteWorker(worker=LOCAL)


def test_a_running_actor_is_assigned_and_counted(api, actor):
    def assignments():
        listed = api.ListWorkerActorAssignments(worker=LOCAL).actor_assignments
        return [each for each in listed if each.actor_uid == actor.uid]

    idle = api.GetWorker(worker=LOCAL).status.allocated
    placed = actor.resume().actor.status.worker_assignment
    worker = api.GetWorker(worker=placed.worker)
    assert (placed.worker_pod, placed.node_name) == (worker.worker_pod, worker.node_name)
    assert placed.worker_epoch > 0
    [assignment] = assignments()
    assert (assignment.metadata.name, assignment.actor.name) == (actor.uid, actor.name)
    assert assignment.resources.memory_bytes >= 512 * MIB
    assert worker.status.allocated.actors == idle.actors + 1
    assert worker.status.allocated.memory_bytes == idle.memory_bytes + assignment.resources.memory_bytes

    actor.suspend()
    assert assignments() == []
    assert api.GetWorker(worker=LOCAL).status.allocated == idle


def test_marks_toggle_and_draining_is_final(api, worker):
    assert worker.status.state == ate.WORKER_STATE_UNAVAILABLE
    for call, state in [
        (api.MarkWorkerAvailable, ate.WORKER_STATE_ACTIVE),
        (api.MarkWorkerUnavailable, ate.WORKER_STATE_UNAVAILABLE),
        (api.DrainWorker, ate.WORKER_STATE_DRAINING),
    ]:
        assert [call(worker=ref(worker)).worker.status.state for _ in range(2)] == [state, state]
    for call in (api.MarkWorkerAvailable, api.MarkWorkerUnavailable):
        with refused("FAILED_PRECONDITION"):
            call(worker=ref(worker))


def test_only_a_workers_labels_can_change(api, worker):
    worker.labels["zone"] = "a"
    updated = api.UpdateWorker(worker=worker)
    assert api.GetWorker(worker=ref(worker)).labels == {"zone": "a"}
    with refused("ABORTED"):
        api.UpdateWorker(worker=worker)
    with refused("ABORTED"):
        api.DeleteWorker(worker=ref(worker), options={"version": worker.metadata.version})
    with refused("ALREADY_EXISTS"):
        api.CreateWorker(worker=worker)
    updated.node_name = "elsewhere"
    with refused("INVALID_ARGUMENT", "node_name"):
        api.UpdateWorker(worker=updated)


def test_workers_come_in_pages(api, worker):
    first = api.ListWorkers(options={"page_size": 1})
    second = api.ListWorkers(options={"page_size": 1, "page_token": first.next_page_token})
    assert sorted(names([*first.workers, *second.workers])) == ["local", worker.metadata.name]


def test_an_unlabelled_worker_matches_every_selector(space):
    assert space.actor(worker_selector={"match_labels": {"any": "thing"}}).resume().resumed


def test_a_labelled_worker_must_match_both_selectors(start_server):
    space = Atespace(start_server("--worker-label", "pool=a", "--worker-label", "zone=b"))

    def actor(of_template, of_actor):
        template = space.template(golden=False, worker_selector={"match_labels": of_template})
        return space.actor(template, worker_selector={"match_labels": of_actor})

    assert actor({"pool": "a"}, {"zone": "b"}).resume().resumed
    assert_no_room(actor({"pool": "a"}, {"zone": "other"}))
    assert_no_room(actor({"pool": "other"}, {"zone": "b"}))


def test_a_worker_that_is_not_active_keeps_its_actors_and_takes_no_more(start_server):
    server = start_server()
    placed, waiting = server.shared.actor(), server.shared.actor()
    assert placed.count() == 1
    server.api.MarkWorkerUnavailable(worker=LOCAL)
    assert_no_room(waiting)
    server.api.MarkWorkerAvailable(worker=LOCAL)
    assert waiting.resume().resumed
    waiting.suspend()
    server.api.DrainWorker(worker=LOCAL)
    assert_no_room(waiting)
    assert placed.count() == 2


def test_requests_for_a_full_worker_wait_for_room_within_a_budget(start_server, background):
    server = start_server("--max-actors", "1", "--parked-request-budget", "3s")
    first, second = server.shared.actor(), server.shared.actor()
    first.resume()
    assert_no_room(second)
    assert second.request().status_code == 503

    parked = background(second.count)
    first.delete()
    assert parked.result() == 1
