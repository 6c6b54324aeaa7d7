"""Checkpoints that a workload asks for itself."""

from rig.waiting import until

ASK = "wget -qO- --post-data '' http://169.254.17.1/checkpoint"


def test_it_is_answered_once_on_record_and_the_restored_copy_is_told_by_a_broken_call(space):
    actor = space.launch(space.server.shell_template, policy={"keep_snapshots": 3})
    actor.mark("saved")
    actor.spawn(["sh", "-c", f"{ASK} >/root/answer; echo $? >/root/status"])
    until(lambda: actor.sh("cat /root/status", check=False) == "0", "the answer")
    assert int(actor.sh("cat /root/answer")) == actor.status.snapshots[-1].generation
    assert actor.state == "RUNNING"

    actor.mark("later")
    actor.revert()
    assert actor.marks() == ["saved"] * 3
    until(lambda: actor.sh("cat /root/status", check=False) == "1", "the restored call to fail")
    assert int(actor.sh(ASK)) == actor.status.snapshots[-1].generation


def test_one_over_the_quota_is_refused_and_the_actor_goes_on(api, space):
    actor = space.launch(space.server.shell_template)
    actor.sh(ASK)
    api.SetQuota(atespace={"name": space.name}, quota={"stored_bytes": 1})
    assert "507" in actor.sh(ASK, check=False)
    assert actor.count() == 1
