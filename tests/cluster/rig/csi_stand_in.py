"""A stand-in for a CSI driver. Its volumes are directories, which it really mounts.

It is stricter than a real one: a call that the specification does not allow at that point is refused, and
noted in `violations`.
"""

import contextlib
import ctypes
import dataclasses
import functools
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from google.protobuf.message_factory import GetMessageClass

from rig.api import methods_of, path_of
from rig.waiting import PATIENCE

csi = grpc.protos("csi.proto")
METHODS = methods_of(csi.DESCRIPTOR)
ZONE = "stand-in.test/zone"
MS_BIND = 0x1000
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _bind(source, target):
    _check(_libc.mount(os.fsencode(source), os.fsencode(target), None, ctypes.c_ulong(MS_BIND), None))


def _unmount(target):
    _check(_libc.umount(os.fsencode(target)))


class Violation(Exception):
    pass


def require(holds, rule):
    if not holds:
        raise Violation(rule)


@dataclasses.dataclass
class Volume:
    order: object
    directory: Path
    node: str | None = None
    staged_at: str | None = None
    published_at: str | None = None

    @property
    def is_free(self):
        return not (self.node or self.staged_at or self.published_at)


class DriverStandIn:
    """A `simple` one neither attaches nor stages, as for NFS. `volumes` is by id."""

    def __init__(self, directory, simple=False):
        self.directory, self.simple = directory, simple
        self.volumes, self.calls, self.violations = {}, [], []
        self._zones, self._traps = {}, {}
        self._lock = threading.Lock()
        self._cleanup = contextlib.ExitStack()

    def serve(self, address, node=None, zone=None, credentials=None, inside=lambda call: call()):
        """As the controller, and as the plug-in of `node`. Returns the port."""
        self._zones[node] = zone

        def handler(name, method):
            read, reply = GetMessageClass(method.input_type).FromString, GetMessageClass(method.output_type)
            answer = functools.partial(self._answer, name, node)
            return grpc.unary_unary_rpc_method_handler(
                answer, read, lambda it: reply(**it).SerializeToString()
            )

        class Handlers(grpc.GenericRpcHandler):
            by_path = {path_of(method): handler(name, method) for name, method in METHODS.items()}  # noqa: RUF012

            def service(self, call):
                return self.by_path.get(call.method)

        server = grpc.server(ThreadPoolExecutor(8), [Handlers()])
        port = inside(
            lambda: (
                server.add_secure_port(address, credentials)
                if credentials
                else server.add_insecure_port(address)
            )
        )
        server.start()
        self._cleanup.callback(lambda: server.stop(None).wait())
        return port

    @contextlib.contextmanager
    def failing(self, name, code=grpc.StatusCode.INTERNAL, after_doing_it=False):
        def fail(do, context):
            if after_doing_it:
                do()
            context.abort(code, "made to fail")

        with self._trapping(name, fail):
            yield

    @contextlib.contextmanager
    def stalling(self, name):
        """The call is carried out and its answer held back. Gives a function that waits for that."""
        reached, released = threading.Event(), threading.Event()

        def stall(do, _):
            reply = do()
            reached.set()
            released.wait(PATIENCE)
            return reply

        def wait():
            assert reached.wait(PATIENCE), f"{name} was not called"

        with self._trapping(name, stall):
            try:
                yield wait
            finally:
                released.set()

    @contextlib.contextmanager
    def mounting_nothing(self):
        """As when its mounts do not propagate to the node."""

        def pretend(do, _):
            reply = do()
            for volume in self.volumes.values():
                if volume.published_at:
                    _unmount(volume.published_at)
            return reply

        with self._trapping("NodePublishVolume", pretend):
            yield

    def lose_mounts(self, node):
        """As when its machine dies."""
        for volume in self.volumes.values():
            if node is None or volume.node == node:
                for point in filter(None, [volume.published_at, volume.staged_at]):
                    with contextlib.suppress(OSError):
                        _unmount(point)
                volume.published_at = volume.staged_at = None

    def close(self):
        self._cleanup.close()
        self.lose_mounts(None)

    @contextlib.contextmanager
    def _trapping(self, name, trap):
        self._traps[name] = trap
        try:
            yield
        finally:
            del self._traps[name]

    def _answer(self, name, node, request, context):
        def do():
            with self._lock:
                try:
                    return getattr(self, name)(request, node) or {}
                except (Violation, OSError, KeyError) as error:
                    self.violations.append(f"{name} on {node}: {error!r}")
                    context.abort(grpc.StatusCode.FAILED_PRECONDITION, repr(error))

        if "Volume" in name:
            self.calls.append(name)
        trap = self._traps.get(name)
        return trap(do, context) if trap else do()

    def _topology(self, node):
        return self._zones[node] and {"segments": {ZONE: self._zones[node]}}

    def _as_ordered(self, request):
        volume = self.volumes[request.volume_id]
        require([request.volume_capability] == list(volume.order.volume_capabilities), "the same capability")
        require(request.volume_context == {"ordered-as": volume.order.name}, "the volume's context")
        return volume

    def _attached(self, request, node):
        volume = self._as_ordered(request)
        if self.simple:
            volume.node = volume.node or node
        else:
            require(
                request.publish_context == {"device": f"{node}/{request.volume_id}"}, "the publish context"
            )
        require(volume.node == node, "attached to this node, and to no other")
        return volume

    def ControllerGetCapabilities(self, _request, _node):
        # The last is one that Hibernal does not know.
        types = ["CREATE_DELETE_VOLUME", *([] if self.simple else ["PUBLISH_UNPUBLISH_VOLUME"]), 9]
        return {"capabilities": [{"rpc": {"type": it}} for it in types]}

    def CreateVolume(self, request, _node):
        volume_id = f"id-of-{request.name}"
        volume = self.volumes.setdefault(volume_id, Volume(request, self.directory / volume_id))
        require(volume.order == request, "the same request for the same name")
        require(len(request.name) <= 128, "a name of at most 128 bytes")
        volume.directory.mkdir(mode=0o755, exist_ok=True)
        places = request.accessibility_requirements.preferred
        context = {"ordered-as": request.name}
        return {"volume": {"volume_id": volume_id, "volume_context": context, "accessible_topology": places}}

    def DeleteVolume(self, request, _node):
        if volume := self.volumes.get(request.volume_id):
            require(volume.is_free, "not in use")
            shutil.rmtree(self.volumes.pop(request.volume_id).directory)

    def ControllerPublishVolume(self, request, _node):
        volume = self._as_ordered(request)
        require(not self.simple, "offered")
        require(volume.node in (None, request.node_id), "attached to no other node")
        zones = [it.segments[ZONE] for it in volume.order.accessibility_requirements.preferred]
        require(not zones or self._zones[request.node_id] in zones, "in the volume's zone")
        volume.node = request.node_id
        return {"publish_context": {"device": f"{request.node_id}/{request.volume_id}"}}

    def ControllerUnpublishVolume(self, request, _node):
        volume = self.volumes[request.volume_id]
        require(not self.simple, "offered")
        require(request.node_id and volume.node in (None, request.node_id), "from the node that has it")
        require(not (volume.staged_at or volume.published_at), "not mounted")
        volume.node = None

    def NodeGetInfo(self, _request, node):
        return {"node_id": node, "accessible_topology": self._topology(node)}

    def NodeGetCapabilities(self, _request, _node):
        return {"capabilities": [] if self.simple else [{"rpc": {"type": "STAGE_UNSTAGE_VOLUME"}}]}

    def NodeStageVolume(self, request, node):
        volume = self._attached(request, node)
        require(not self.simple, "offered")
        require(volume.staged_at in (None, request.staging_target_path), "staged nowhere else")
        if not volume.staged_at:
            _bind(volume.directory, request.staging_target_path)
            volume.staged_at = request.staging_target_path

    def NodeUnstageVolume(self, request, _node):
        require(not self.simple, "offered")
        volume = self.volumes.get(request.volume_id)
        if volume and volume.staged_at == request.staging_target_path:
            require(not volume.published_at, "not published")
            _unmount(volume.staged_at)
            volume.staged_at = None

    def NodePublishVolume(self, request, node):
        volume = self._attached(request, node)
        require((volume.staged_at or "") == request.staging_target_path, "staged there")
        require(self.simple or volume.staged_at, "staged")
        require(volume.published_at in (None, request.target_path), "published nowhere else")
        if not volume.published_at:
            os.mkdir(request.target_path)
            _bind(volume.staged_at or volume.directory, request.target_path)
            volume.published_at = request.target_path

    def NodeUnpublishVolume(self, request, _node):
        volume = self.volumes.get(request.volume_id)
        if volume and volume.published_at == request.target_path:
            # It fails if the mount was only pretended.
            with contextlib.suppress(OSError):
                _unmount(volume.published_at)
            os.rmdir(volume.published_at)
            volume.published_at = None
            volume.node = None if self.simple else volume.node
