"""A server as E2B's published SDKs see it."""

import asyncio
import contextlib
import inspect
import threading

import e2b
import pytest

from rig.actor import Actor
from rig.atespace import Atespace
from rig.waiting import PATIENCE


def variables(server):
    """All that a program needs in order to switch."""
    url = server.config["gateway"]
    return {
        "E2B_API_URL": url,
        "E2B_SANDBOX_URL": url,
        "E2B_API_KEY": server.token,
        "E2B_DOMAIN": "localhost",
    }


class Default(Atespace):
    """The atespace `default`, with the template `base`."""

    def __init__(self, server, image):
        self.server, self.name = server, "default"
        server.cli("create", "e2b-template", server.image(image))

    def actor_of(self, sandbox):
        actors = self.server.api.ListActors(atespace=self.name).actors
        [record] = [it for it in actors if it.metadata.uid.replace("-", "") == sandbox.sandbox_id]
        return Actor(self.server, record)


@contextlib.contextmanager
def serving(server, image):
    """Points the SDKs at a server. `image` is as for `Server.image`."""
    space = Default(server, image)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables(server).items():
            patch.setenv(name, value)
        yield space
    space.empty()


def every(paginator):
    items = []
    while paginator.has_next:
        items += paginator.next_items()
    return items


class Blocking:
    """Lets one test drive either Python SDK: it awaits, on `loop`, what the asynchronous one returns."""

    def __init__(self, inner, loop):
        self.inner, self.loop = inner, loop

    @classmethod
    @contextlib.contextmanager
    def sandbox_class(cls):
        loop = asyncio.new_event_loop()
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        try:
            yield cls(e2b.AsyncSandbox, loop)
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()

    def __getattr__(self, name):
        return self._wrap(getattr(self.inner, name))

    def __call__(self, *arguments, **options):
        return self._wrap(self.inner(*arguments, **options))

    def _wrap(self, value):
        if inspect.isawaitable(value):
            waiting = asyncio.run_coroutine_threadsafe(asyncio.wait_for(value, PATIENCE), self.loop)
            return self._wrap(waiting.result())
        if isinstance(value, list):
            return [self._wrap(item) for item in value]
        is_asynchronous = type(value).__module__.startswith("e2b.sandbox_async")
        return Blocking(value, self.loop) if callable(value) or is_asynchronous else value
