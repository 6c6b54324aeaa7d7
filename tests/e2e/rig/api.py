"""A gRPC client that grpcio-tools generates from the protos, sharing no code with the server."""

import contextlib
import itertools
from datetime import timedelta

import grpc
import pytest
from google.protobuf.message_factory import GetMessageClass

from rig.waiting import PATIENCE

ate = grpc.protos("substrate/ateapi/v1/ateapi.proto")
ours = grpc.protos("hibernal/v1/hibernal.proto")
workspace = grpc.protos("hibernal/v1/workspace.proto")
legacy = grpc.protos("ateapi/ateapi.proto")
credprovider, credprovider_services = grpc.protos_and_services("substrate/credprovider/v1/credprovider.proto")


def methods_of(*files):
    return {
        method.name: method
        for file in files
        for service in file.services_by_name.values()
        for method in service.methods
    }


METHODS = methods_of(ate.DESCRIPTOR, ours.DESCRIPTOR, workspace.DESCRIPTOR)
LEGACY_METHODS = methods_of(legacy.DESCRIPTOR)


def path_of(method):
    return f"/{method.containing_service.full_name}/{method.name}"


class Calls:
    """Each RPC is a method whose keywords are the request's fields: `api.GetActor(actor={...})`.

    A stream of requests is given as dictionaries. Those of `then` follow, and are drawn as they are sent.
    With `wait=False`, a call that has one reply gives a future.
    """

    def __init__(self, channel, methods):
        self.channel = channel
        self.methods = methods
        self.called = set()

    def __getattr__(self, rpc):
        method = self.methods[rpc]
        request, reply = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
        shape = "_".join(
            "stream" if it else "unary" for it in (method.client_streaming, method.server_streaming)
        )
        send = getattr(self.channel, shape)(path_of(method), request.SerializeToString, reply.FromString)

        def call(*stream, then=(), wait=True, timeout=PATIENCE, headers=(), **fields):
            self.called.add(rpc)
            stream = itertools.chain(stream, then)
            sent = (request(**each) for each in stream) if method.client_streaming else request(**fields)
            return (send if wait else send.future)(sent, timeout=timeout, metadata=headers)

        return call

    def raw(self, path, request):
        """The replies to one request in wire format, whether or not the method streams."""
        return list(self.channel.stream_stream(path)(iter([request]), timeout=PATIENCE))


class Api(Calls):
    """The v1 API and ours, with the older package as `.legacy`. `certificate` is a PEM key and chain."""

    def __init__(self, address, ca, token, server_name="api.ate-system.svc", certificate=None):
        options = [("grpc.ssl_target_name_override", server_name), ("grpc.enable_http_proxy", 0)]
        credentials = grpc.ssl_channel_credentials(ca, certificate, certificate)
        if token is not None:
            credentials = grpc.composite_channel_credentials(
                credentials, grpc.access_token_call_credentials(token)
            )
        super().__init__(grpc.secure_channel(address, credentials, options), METHODS)
        self.legacy = Calls(self.channel, LEGACY_METHODS)


def ref(resource):
    return {"atespace": resource.metadata.atespace, "name": resource.metadata.name}


def policy(**fields):
    """Its times are in seconds."""
    is_time = ("_after", "_every")
    return {name: timedelta(seconds=it) if name.endswith(is_time) else it for name, it in fields.items()}


def names(resources):
    return [resource.metadata.name for resource in resources]


def unless_aborted(call, **fields):
    """The reply, or None if the call should be tried again."""
    try:
        return call(**fields)
    except grpc.RpcError as error:
        if error.code() != grpc.StatusCode.ABORTED:
            raise


@contextlib.contextmanager
def refused(code, *phrases):
    """Expects a gRPC error with this code, or one of a tuple, whose text holds every phrase."""
    with pytest.raises(grpc.RpcError) as caught:
        yield
    details = caught.value.details()
    assert caught.value.code().name in (code if isinstance(code, tuple) else [code]), details
    for phrase in phrases:
        assert phrase in details
