"""Users who each keep one actor busy with operations drawn at random, and hold it to its promises."""

import collections
import contextlib
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from rig.api import ref
from rig.atespace import unique
from rig.ledger import FAILURES, Ledger

USERS = 3


class User:
    def __init__(self, stage, seed):
        self.stage, self.space, self.draw = stage, stage.space, random.Random(seed)
        self.ledger = Ledger(self.space.actor())
        self.ledger.write()
        self.ledger.checkpoint()
        self.outcomes = collections.Counter()

    def write(self):
        self.ledger.write()

    def suspend(self):
        self.ledger.write()
        self.ledger.suspend(self.draw.choice(["UNSPECIFIED", "SYNCHRONOUS"]))
        if tier := self.draw.choice([None, "LOCAL", "PACKED"]):
            self.ledger.actor.demote(tier)

    def evict(self):
        self.ledger.suspend("SYNCHRONOUS")
        self.ledger.actor.demote("REMOTE")

    def checkpoint(self):
        self.ledger.write()
        self.ledger.checkpoint()

    def revert(self):
        self.ledger.revert()

    def fork(self):
        [clone] = self.ledger.actor.fork(unique("clone"))
        self.ledger.of_clone(clone).write()
        clone.delete()

    def launch(self):
        actor = self.space.launch(self.stage.server.shell_template)
        Ledger(actor).write()
        actor.delete()

    def build(self):
        self.stage.server.api.DeleteActorTemplate(actor_template=ref(self.space.template(wait=False)))

    def work(self, is_over, may_fail):
        operations = [self.write, self.suspend, self.evict, self.checkpoint]
        operations = [*operations * 2, self.revert, self.fork, self.launch, self.build]
        while not is_over.is_set():
            operation = self.draw.choice(operations)
            try:
                operation()
                self.outcomes["done"] += 1
            except FAILURES:
                if not may_fail:
                    raise
                self.outcomes["failed"] += 1
                time.sleep(0.05)


class Crowd:
    def __init__(self, stage, seed):
        self.users = [User(stage, f"{seed}-{place}") for place in range(USERS)]

    @property
    def done(self):
        return sum(user.outcomes["done"] for user in self.users)

    @contextlib.contextmanager
    def at_work(self, may_fail):
        """Yields a function that raises whatever has stopped a user."""
        is_over = threading.Event()
        with ThreadPoolExecutor(USERS) as threads:
            working = [threads.submit(user.work, is_over, may_fail) for user in self.users]

            def check():
                for work in working:
                    if work.done():
                        work.result()

            try:
                yield check
            finally:
                is_over.set()
        check()
