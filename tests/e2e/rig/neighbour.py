"""The actor that must not notice what another does."""

import itertools


class Neighbour:
    def __init__(self, actor):
        self.actor = actor
        self.counts = itertools.count(1)
        self.assert_answers()

    def assert_answers(self):
        assert self.actor.count() == next(self.counts)

    def assert_healthy(self):
        """It answers, writes, suspends, and is restored with its memory and files."""
        self.assert_answers()
        word = f"word-{self.actor.status.last_assigned_generation}"
        self.actor.mark(word)
        self.actor.suspend_to("PACKED")
        assert self.actor.marks() == [word] * 3
        self.assert_answers()
