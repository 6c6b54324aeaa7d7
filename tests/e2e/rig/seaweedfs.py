"""SeaweedFS as S3, with one bucket. It checks signatures, which curl makes for the tests' own calls."""

import os
import subprocess
from xml.etree import ElementTree

from rig.waiting import PATIENCE, until

KEYS = {"AWS_ACCESS_KEY_ID": "hibernal", "AWS_SECRET_ACCESS_KEY": "only-for-tests"}
REGION = "us-east-1"
FLAGS = """
    -ip=127.0.0.1 -master.peers=none -master.telemetry=false -master.volumeSizeLimitMB=1024
    -volume.max=64 -s3 -s3.port.iceberg=0
"""


class SeaweedFs:
    url = "s3://snapshots"
    # Its default. Nothing else is in this network namespace to have taken it.
    address = ("127.0.0.1", 8333)

    def __init__(self, directory):
        # It puts sockets with fixed names in /tmp, where another run's would replace them.
        with_own_tmp = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmp /tmp && exec "$@"', "weed"]
        command = [*with_own_tmp, os.environ["WEED"], "server", f"-dir={directory}", *FLAGS.split()]
        log = directory / "log"
        with log.open("w") as output:
            self._process = subprocess.Popen(command, env=os.environ | KEYS, stdout=output, stderr=output)

        def has_bucket():
            assert self._process.poll() is None, log.read_text()
            return self._call("PUT", "", check=False).returncode == 0

        try:
            until(has_bucket, "SeaweedFS", interval=0.2)
        except AssertionError:
            self.close()
            raise

    def env(self, endpoint):
        return KEYS | {"AWS_ENDPOINT": endpoint, "AWS_REGION": REGION}

    def sizes(self, prefix):
        listing = ElementTree.fromstring(self._call("GET", f"?list-type=2&prefix={prefix}").stdout)
        assert listing.findtext("{*}IsTruncated") == "false"
        return {it.findtext("{*}Key"): int(it.findtext("{*}Size")) for it in listing.findall("{*}Contents")}

    def read(self, key):
        return self._call("GET", f"/{key}").stdout

    def write(self, key, content):
        binary = ["--header", "content-type: application/octet-stream", "--data-binary", "@-"]
        self._call("PUT", f"/{key}", *binary, input=content)

    def remove(self, key):
        self._call("DELETE", f"/{key}")

    def close(self):
        self._process.kill()
        self._process.wait()

    def _call(self, method, path, *arguments, check=True, **options):
        signed = ["--aws-sigv4", f"aws:amz:{REGION}:s3", "--user", ":".join(KEYS.values())]
        signed += ["--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]
        url = "http://{}:{}/snapshots{}".format(*self.address, path)
        command = ["curl", "-fsS", "--noproxy", "*", "--request", method, *signed, *arguments, url]
        return subprocess.run(command, capture_output=True, check=check, timeout=PATIENCE, **options)
