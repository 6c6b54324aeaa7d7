"""Clients that keep a cluster's actors busy, and write down what they see."""

import collections
import contextlib
import itertools
import random
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx

from rig.history import Failure, Fault, Reply, Save
from rig.waiting import until

COUNT = "read -r generation </.hibernal/actor/generation; echo $generation $((count += 1))"
# The mean pauses of one client, in seconds.
BETWEEN_REQUESTS, BETWEEN_CHECKPOINTS, BETWEEN_CALLS = 0.4, 1.0, 1.5
# Each returns the actor's record if it leaves a snapshot in storage.
CALLS = {
    "checkpoint": lambda actor: actor.checkpoint("SYNCHRONOUS"),
    "synchronous suspend": lambda actor: actor.suspend("SYNCHRONOUS").actor,
    "suspend": lambda actor: actor.suspend() and None,
    "resume": lambda actor: actor.resume() and None,
}


class Load:
    """Each actor has a client for each gateway, and one more that calls the replicas in turn.

    The `restless` get every call of `CALLS`, and the `steady` only checkpoints. Nothing is tried twice.
    """

    def __init__(self, cluster, steady, restless=()):
        self.cluster = cluster
        self.actors = [*steady, *restless]
        self.history = []
        self.outcomes = collections.Counter()
        self._ending = threading.Event()
        self._changing = threading.Lock()
        self._withdrawn = None
        self._open = collections.Counter()
        self._answered = {}
        self._clients = list(itertools.product(self.actors, cluster.gateways))
        self._threads = ThreadPoolExecutor(len(self._clients) + len(self.actors))
        self._loops = [
            *(self._repeat(BETWEEN_REQUESTS, self._request, *client) for client in self._clients),
            *(self._repeat(BETWEEN_CHECKPOINTS, self._call, actor, ["checkpoint"]) for actor in steady),
            *(self._repeat(BETWEEN_CALLS, self._call, actor, list(CALLS)) for actor in restless),
        ]

    def wait_for_replies(self):
        """Until every client has had a reply to a request that it sent from now on."""
        now = time.monotonic()

        def unanswered():
            for loop in self._loops:
                assert not loop.done(), loop.result()
            return [client for client in self._clients if self._answered.get(client, 0) < now]

        try:
            until(lambda: not unanswered(), "every actor to answer")
        except AssertionError as error:
            for actor, gateway in unanswered():
                error.add_note(f"{actor.name} through {gateway}: {self.of(actor, Failure)[-1:]}")
            raise

    def of(self, actor, kind):
        return [it for it in self.history if isinstance(it, kind) and it.actor == actor.name]

    @contextlib.contextmanager
    def fault(self, name, may_go_back=()):
        """It lasts until the block has ended and every actor answers again."""
        fault = Fault(name, time.monotonic(), may_go_back={actor.name for actor in may_go_back})
        self.history.append(fault)
        yield
        self.wait_for_replies()
        fault.end = time.monotonic()

    @contextlib.contextmanager
    def avoiding(self, gateway):
        """As a load balancer does for a gateway that is about to be stopped."""
        with self._changing:
            self._withdrawn = gateway
        until(lambda: not self._open[gateway], f"the requests at {gateway} to end")
        yield
        self._withdrawn = None

    def close(self):
        self._ending.set()
        self._threads.shutdown()
        for loop in self._loops:
            loop.result()

    def _repeat(self, pause, step, actor, *arguments):
        def loop(chance):
            while not self._ending.wait(chance.uniform(0, 2 * pause)):
                step(chance, actor, *arguments)

        return self._threads.submit(loop, random.Random(f"{actor.name} {arguments}"))

    def _request(self, chance, actor, own):
        with self._changing:
            others = [it for it in self.cluster.gateways if it is not own]
            gateway = chance.choice(others) if own is self._withdrawn else own
            self._open[gateway] += 1
        start = time.monotonic()
        try:
            reply = gateway.view(actor).send(COUNT)
            is_good = reply.status_code == 200 and re.fullmatch(r"\d+ \d+\n", reply.text)
            failure = None if is_good else f"{reply.status_code} {reply.text}"
        except httpx.TransportError as error:
            failure = repr(error)
        seen = (actor.name, start, time.monotonic())
        with self._changing:
            self._open[gateway] -= 1
        if failure:
            self.history.append(Failure(*seen, f"{gateway}: {failure}"))
        else:
            self.history.append(Reply(*seen, *map(int, reply.text.split())))
            self._answered[actor, own] = start

    def _call(self, chance, actor, names):
        name, control = chance.choice(names), chance.choice(self.cluster.controls)
        start = time.monotonic()
        try:
            saved = CALLS[name](control.view(actor))
        except grpc.RpcError as error:
            self.outcomes[name, error.code().name] += 1
            return
        self.outcomes[name, "OK"] += 1
        if saved:
            self.history.append(Save(actor.name, start, time.monotonic(), saved.status.wake_generation))
