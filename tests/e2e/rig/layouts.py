"""OCI layouts made for one test, by umoci."""

import io
import shutil
import subprocess
import tarfile

from rig.paths import IMAGES


def archive(layout):
    """The messages of an ImportImage call."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        tar.add(layout.resolve(), ".")
    buffer.seek(0)
    return [
        {"name": f"localhost/{layout.name}"},
        *({"chunk": chunk} for chunk in iter(lambda: buffer.read(1 << 20), b"")),
    ]


def derive(layout, config=(), script=None):
    """The static image with a layer of what `script` does in its root, and these `umoci config` options."""

    def umoci(verb, *arguments):
        subprocess.run(["umoci", verb, "--image", f"{layout}:latest", *arguments], check=True)

    shutil.copytree(IMAGES / "static", layout)
    if script:
        bundle = layout.with_suffix(".bundle")
        umoci("unpack", bundle)
        subprocess.run(["sh", "-ec", script], cwd=bundle / "rootfs", check=True)
        umoci("repack", bundle)
    umoci("config", *(f"--config.{option}" for option in config))
    return layout
