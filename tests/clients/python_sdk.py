"""Runs one test body on both of the Python SDK's clients."""

import asyncio
import contextlib
import inspect
import threading
from collections.abc import AsyncIterator

import hibernal
import pytest

from rig.atespace import Atespace


class Driven:
    """An object of the asyncio client, whose calls run to their end on a loop in another thread."""

    def __init__(self, inner, loop):
        self._inner, self._loop = inner, loop

    def _finish(self, value):
        async def awaited():
            return await value

        if inspect.isawaitable(value):
            value = asyncio.run_coroutine_threadsafe(awaited(), self._loop).result()
        if isinstance(value, list):
            return [self._finish(it) for it in value]
        kinds = (AsyncIterator, contextlib.AbstractAsyncContextManager, hibernal.Outcome, hibernal.Change)
        is_ours = type(value).__module__.startswith("hibernal._async")
        is_driven = is_ours or isinstance(value, kinds) or inspect.ismethod(value)
        return Driven(value, self._loop) if is_driven else value

    def __getattr__(self, name):
        is_closed_so = name == "close" and hasattr(self._inner, "aclose")
        return self._finish(getattr(self._inner, "aclose" if is_closed_so else name))

    def __call__(self, *arguments, **keywords):
        return self._finish(self._inner(*arguments, **keywords))

    def __iter__(self):
        return self

    def __next__(self):
        try:
            return self._finish(anext(self._inner))
        except StopAsyncIteration:
            raise StopIteration from None

    def __enter__(self):
        return self._finish(self._inner.__aenter__())

    def __exit__(self, *error):
        return self._finish(self._inner.__aexit__(*error))


@contextlib.contextmanager
def running_loop():
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield loop
    finally:
        asyncio.run_coroutine_threadsafe(loop.shutdown_asyncgens(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@pytest.fixture(scope="module")
def loop():
    with running_loop() as loop:
        yield loop


@pytest.fixture(params=["blocking", "asyncio"])
def connect(request, server, loop):
    """Makes clients, by default of the shared server."""

    def make(atespace=None, config=server.config_file, **options):
        if request.param == "blocking":
            return clients.enter_context(hibernal.Client(atespace, config=config, **options))
        return clients.enter_context(Driven(hibernal.AsyncClient(atespace, config=config, **options), loop))

    with contextlib.ExitStack() as clients:
        yield make


@pytest.fixture
def client(connect, space):
    return connect(space.name)


@pytest.fixture(scope="module")
def guest(server):
    """The name of a template that runs only the guest, on busybox."""
    return f"shared/{server.guest_template.metadata.name}"


@pytest.fixture(scope="module")
def shared_box(server):
    space = Atespace(server)
    yield f"{space.name}/{space.launch().name}"
    space.empty()


@pytest.fixture
def box(connect, shared_box):
    """A guest that the module's tests share."""
    return connect().get(shared_box)


def emit(text):
    """A shell command that posts an event."""
    return f"wget -qO- --post-data '{text}' 'http://169.254.17.1/events?type=note'"
