"""`hibernal backup` and `hibernal restore`."""

import contextlib
import fcntl
import shutil
import stat

import pytest

from rig.api import ref
from rig.atespace import Atespace
from rig.backups import on, restored, run
from rig.checks import spoiled
from rig.cli import assert_failed
from rig.crowd import Crowd
from rig.gcs_stand_in import GcsStandIn
from rig.ledger import Ledger
from rig.server import Server
from rig.snapshots import flipped, is_stored, uri
from rig.stage import Stage
from rig.stores import Bucket, Directory
from rig.waiting import until


def test_a_backup_of_a_running_server_needs_nothing_else(tmp_path, runsc):
    """The first server's runsc is a script round the real one, which the second has only from the backup."""
    backup, keys = tmp_path / "backup", tmp_path / "keys"
    with Server(tmp_path / "old", "--pool-memory", "0", "--key-file", keys, "--runsc", runsc.path) as old:
        old.start()
        space = old.shared
        template = space.template(space.shell("echo golden >/root/base"))
        stored, pending, running = actors = [space.actor(template) for _ in range(3)]
        old.api.CreateSecret(secret={"metadata": space.named("key")}, value=b"secret")
        for actor in actors:
            actor.mark(actor.name)
        stored.suspend()
        tag = stored.tag()
        running.checkpoint("SYNCHRONOUS")
        running.mark("later")
        with Directory(old.data_dir / "storage").outage():
            assert not is_stored(pending.suspend().actor.status.snapshots[-1])
            run("backup", backup, "--data-dir", old.data_dir, "--key-file", keys)
        assert running.marks() == ["later"] * 3
        credentials = old.ca, old.token
    keys.unlink()
    assert stat.S_IMODE(backup.stat().st_mode) == 0o700

    with restored(backup, tmp_path / "new") as new:
        shutil.rmtree(backup)
        assert (new.ca, new.token) == credentials
        for name in ("hibernal.db", "snapshot.keys", "ca.key"):
            assert stat.S_IMODE((new.data_dir / name).stat().st_mode) == 0o600
        new.cli("check")
        assert new.api.GetSecret(secret=space.named("key"))
        assert on(new, running).state == "CRASHED"
        on(new, running).revert()
        for actor in actors:
            assert on(new, actor).marks() == [actor.name] * 3
        space.server = new
        clone = space.actor(template, source_tag=ref(tag))
        clone.resume()
        clone.suspend_to("REMOTE")
        assert (clone.marks(), clone.sh("cat /root/base")) == ([stored.name] * 3, "golden")
        assert list(new.api.PullImage(reference="localhost/static"))
        space.empty()
        until(lambda: not Directory(new.data_dir / "storage").sizes(), "storage to empty")


@pytest.mark.full
def test_backups_under_load_hold_all_that_had_been_saved(tmp_path):
    with Stage(tmp_path, None) as stage:
        crowd, promised = Crowd(stage, 1), {}
        with crowd.at_work(may_fail=False) as check:
            for number in range(3):
                until(lambda enough=crowd.done + 5: check() or crowd.done >= enough, "some operations")
                backup = tmp_path / f"backup-{number}"
                promised[backup] = [(user.ledger, user.ledger.saved) for user in crowd.users]
                run("backup", backup, "--data-dir", stage.server.data_dir)
    for backup, ledgers in promised.items():
        with restored(backup, tmp_path / "new") as new:
            new.cli("check")
            for ledger, saved in ledgers:
                copy = Ledger(on(new, ledger.actor), saved)
                copy.most = ledger.most
                copy.revert()
                copy.write()


@pytest.mark.full
def test_nothing_is_collected_while_a_backup_runs(start_server):
    server = start_server()
    stored, pending = server.shared.actor(), server.shared.actor()
    stored.count()
    stored.suspend("SYNCHRONOUS")
    pending.count()
    with (server.data_dir / "backup.lock").open("w") as lock:
        with Directory(server.data_dir / "storage").outage():
            pending.suspend()
            objects = server.stored(), server.outbox()
            fcntl.flock(lock, fcntl.LOCK_EX)
            pending.delete()
        stored.delete()
        server.restart()
        assert (server.stored(), server.outbox()) == objects
    until(lambda: not stored.manifests() and not server.outbox(), "the collection")


@pytest.mark.full
def test_a_restore_into_the_same_bucket_shares_no_object(start_server, tmp_path):
    with contextlib.closing(GcsStandIn()) as service, contextlib.closing(Bucket(service)) as bucket:
        old = start_server("--storage", bucket.url, env=bucket.env)
        actor = old.shared.actor()
        actor.mark("kept")
        old.stop()
        run("backup", tmp_path / "backup", "--data-dir", old.data_dir, env=bucket.env)
        objects = bucket.sizes()
        with restored(tmp_path / "backup", tmp_path / "new", storage=bucket.url, env=bucket.env) as new:
            assert on(new, actor).marks() == ["kept"] * 3
            on(new, actor).delete()
            new.api.DeleteActorTemplate(actor_template=ref(old.shell_template))
            until(lambda: bucket.sizes() == objects, "its own objects to go, and no others")
        old.start()
        assert actor.marks() == ["kept"] * 3
        old.stop()


def test_what_would_not_be_whole_is_refused(start_server, tmp_path):
    def back_up(data_dir):
        return run("backup", backup, "--data-dir", data_dir, check=False)

    def restore(*flags, data_dir=tmp_path / "new"):
        return run("restore", backup, "--data-dir", data_dir, *flags, check=False)

    server, backup = start_server("--pool-memory", "0"), tmp_path / "backup"
    actor, store = server.shared.cold_actor(), Directory(server.data_dir / "storage")
    actor.count()
    snapshot = actor.suspend("SYNCHRONOUS").actor.status.snapshots[-1]
    assert_failed(back_up(tmp_path), "holds no installation")
    for name in store.sizes(uri(snapshot)):
        with spoiled(store, name):
            assert_failed(back_up(server.data_dir), name, "hibernal check")
        assert not backup.exists()
    [guest] = server.data_dir.glob("runtimes/guest-*")
    aside = shutil.move(guest, tmp_path)
    assert_failed(back_up(server.data_dir), guest.name, "missing")
    shutil.move(aside, guest)
    assert_failed(restore(), "not a finished backup")

    assert back_up(server.data_dir).returncode == 0
    assert_failed(back_up(server.data_dir), "must not exist yet")
    assert_failed(restore(data_dir=server.data_dir), "not empty")
    kinds = ["hibernal.db", "token", "outbox/*", "images/images/*", "images/tags/*", "runtimes/*/guest"]
    for file in (next(backup.glob(pattern)) for pattern in [*kinds, "inventory"]):
        for change in (flipped, lambda whole: whole[: whole.rfind(b"\n", 0, -1) + 1], None):
            with spoiled(store, file.as_uri(), change):
                assert_failed(
                    restore(),
                    "not a finished backup" if not change and file.name == "inventory" else str(file),
                )

    # One that fails midway can be tried again, also at the top of a new file system.
    (tmp_path / "new/lost+found").mkdir(parents=True)
    assert_failed(restore("--storage", (backup / "token/storage").as_uri()), "cannot copy")
    assert [it.name for it in (tmp_path / "new").iterdir()] == ["lost+found"]
    assert restore().returncode == 0


@pytest.mark.full
def test_a_templates_own_bucket_keeps_its_snapshots(start_server, tmp_path):
    """The atespace has the name of the folder that it is in."""
    with contextlib.closing(GcsStandIn()) as service, contextlib.closing(Bucket(service)) as bucket:
        flags = "--allow-storage", bucket.url, "--preview", "PerTemplateSnapshotLocation"
        old = start_server(*flags, env=bucket.env)
        space = Atespace(old, "atespaces")
        spec = space.spec(snapshot_config={"storage_location": bucket.url})
        template = old.api.CreateActorTemplate(actor_template=spec, headers=[("ate-preview-allowed", "true")])
        space.golden(template)
        actor = space.actor(template)
        actor.mark("kept")
        old.stop()
        run("backup", tmp_path / "backup", "--data-dir", old.data_dir, env=bucket.env)
        with restored(tmp_path / "backup", tmp_path / "new", *flags, env=bucket.env) as new:
            assert not Directory(new.data_dir / "storage").sizes()
            assert on(new, actor).marks() == ["kept"] * 3


@pytest.mark.full
def test_a_backup_says_which_images_it_lacks(start_server, tmp_path):
    server = start_server()
    [container] = server.shared.template(golden=False).containers
    assert "warning" not in run("backup", tmp_path / "whole", "--data-dir", server.data_dir).stderr
    for record in server.data_dir.glob("images/images/*"):
        record.unlink()
    done = run("backup", tmp_path / "lacking", "--data-dir", server.data_dir)
    assert f"{container.image} is not stored" in done.stderr
