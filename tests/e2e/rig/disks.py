"""A disk that a test can fill."""

import shutil
import subprocess

from rig.waiting import until


class SmallDisk:
    def __init__(self, path):
        self.path = path
        path.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1g", "small", path], check=True)

    def leave_free(self, size):
        def shrunk():
            options = f"remount,size={shutil.disk_usage(self.path).used + size}"
            return subprocess.run(["mount", "-o", options, self.path], check=False).returncode == 0

        until(shrunk, "the disk to be resized")

    def close(self):
        subprocess.run(["umount", "--lazy", self.path], check=True)
