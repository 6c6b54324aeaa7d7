"""A gRPC client that grpcio-tools generates from the protos, sharing no code with the server."""

import contextlib
from datetime import timedelta

import grpc
import pytest
from google.protobuf.message_factory import GetMessageClass

from rig.waiting import PATIENCE

ate, ate_services = grpc.protos_and_services("substrate/ateapi/v1/ateapi.proto")
ours, our_services = grpc.protos_and_services("hibernal/v1/hibernal.proto")

METHODS = {
    method.name: method
    for module in (ate, ours)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}


class Api:
    """Each RPC is a method whose keywords are the request's fields: `api.GetActor(actor={...})`."""

    def __init__(self, address, ca, token, server_name="api.ate-system.svc"):
        options = [("grpc.ssl_target_name_override", server_name), ("grpc.enable_http_proxy", 0)]
        credentials = grpc.ssl_channel_credentials(ca)
        if token is not None:
            credentials = grpc.composite_channel_credentials(
                credentials, grpc.access_token_call_credentials(token)
            )
        self.channel = grpc.secure_channel(address, credentials, options)
        self._calls = vars(ate_services.ControlStub(self.channel)) | vars(
            our_services.HibernalStub(self.channel)
        )
        self.called = set()

    def __getattr__(self, rpc):
        method = METHODS[rpc]
        request = GetMessageClass(method.input_type)

        def call(*stream, timeout=PATIENCE, headers=(), **fields):
            self.called.add(rpc)
            sent = (request(**each) for each in stream) if method.client_streaming else request(**fields)
            return self._calls[rpc](sent, timeout=timeout, metadata=headers)

        return call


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
