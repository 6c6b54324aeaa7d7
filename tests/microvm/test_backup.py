"""`check`, `backup` and `restore` with a microVM's runtime. tests/faults has the rest."""

import pytest

from rig.backups import on, restored, run
from rig.checks import affected, spoiled
from rig.microvm import SMALL
from rig.stores import Directory


@pytest.mark.on_machines
def test_its_kernel_is_checked_and_backed_up(start_server, flags, tmp_path):
    old, backup = start_server(*flags), tmp_path / "backup"
    actor = old.shared.cold_actor(limits=SMALL)
    actor.mark("kept")
    actor.suspend("SYNCHRONOUS")
    [kernel] = old.data_dir.glob("runtimes/microvm-*/kernel")
    with spoiled(Directory(old.data_dir), kernel.as_uri()):
        assert affected(old, kernel.parent.name, "digest") == {actor.name}
    old.stop()

    run("backup", backup, "--data-dir", old.data_dir)
    assert (backup / kernel.relative_to(old.data_dir)).exists()
    with restored(backup, tmp_path / "new", *flags) as new:
        assert affected(new) == set()
        assert on(new, actor).marks() == ["kept"] * 3
        on(new, actor).delete()
