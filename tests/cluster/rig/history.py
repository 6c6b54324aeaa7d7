"""What clients and the witness saw of a cluster, and what that proves against it.

All times are read from one clock, in the tests' process. An instance is known by its wake generation, and
its memory by a counter to which each request adds one. A thing that was seen happened at some moment from
its `start` to its `end`, so two are in a known order only if they do not overlap. No delay can thus make
a sound cluster look broken.
"""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Seen:
    actor: str
    start: float
    end: float


@dataclass(frozen=True)
class Reply(Seen):
    generation: int
    count: int


@dataclass(frozen=True)
class Sighting(Seen):
    """An instance reached the witness, from the node with this address."""

    generation: int
    node: str


@dataclass(frozen=True)
class Save(Seen):
    """A call said that a snapshot of this instance was in storage."""

    generation: int


@dataclass(frozen=True)
class Failure(Seen):
    """A request that got no reply from its actor."""

    reason: str


@dataclass
class Fault:
    """While it lasts requests may fail, and the actors in `may_go_back` may return to a snapshot."""

    name: str
    start: float
    end: float = math.inf
    may_go_back: set[str] = field(default_factory=set)

    def overlaps(self, start, end):
        return self.start <= end and start <= self.end


@dataclass(frozen=True)
class Violation:
    rule: str
    evidence: tuple


LIVE_TWICE = "an actor was live twice"
SNAPSHOT_LOST = "a durable snapshot was lost"
MEMORY_LOST = "memory was lost with no fault to excuse it"
REQUEST_FAILED = "a request failed with no fault to excuse it"


def check(history):
    """The violations in a list of the records above, in any order."""
    faults = [it for it in history if isinstance(it, Fault)]
    by_actor = defaultdict(lambda: defaultdict(list))
    for it in history:
        if isinstance(it, Seen):
            by_actor[it.actor][type(it)].append(it)
    found = []
    for seen in by_actor.values():
        replies = sorted(seen[Reply], key=lambda it: (it.generation, it.count))
        for rule, cases in [
            (LIVE_TWICE, _out_of_order(replies + seen[Sighting], lambda it: it.generation)),
            (LIVE_TWICE, _twins(replies, seen[Sighting])),
            (SNAPSHOT_LOST, _behind_a_save(replies, seen[Save])),
            (MEMORY_LOST, _going_back(replies, faults)),
            (REQUEST_FAILED, _unexcused(seen[Failure], faults)),
        ]:
            found += [Violation(rule, evidence) for evidence in cases]
    return found


def _out_of_order(seen, rank):
    """Each thing that started after one of a higher rank had ended, behind that one."""
    ended = sorted(seen, key=lambda it: it.end, reverse=True)
    highest = None
    for it in sorted(seen, key=lambda it: it.start):
        while ended and ended[-1].end < it.start:
            earlier = ended.pop()
            highest = max(highest or earlier, earlier, key=rank)
        if highest and rank(highest) > rank(it):
            yield highest, it


def _twins(replies, sightings):
    """Signs of two instances with one generation: two counters, or two nodes."""
    for _, group in itertools.groupby(replies, lambda it: it.generation):
        group = list(group)
        yield from (pair for pair in itertools.pairwise(group) if pair[0].count == pair[1].count)
        yield from _out_of_order(group, lambda it: it.count)
    first = {}
    for it in sightings:
        if first.setdefault(it.generation, it).node != it.node:
            yield first[it.generation], it


def _behind_a_save(replies, saves):
    """A snapshot holds all that its instance had answered before it was asked for."""
    for save in saves:
        held = [it for it in replies if it.generation == save.generation and it.end < save.start]
        later = [it for it in replies if it.generation > save.generation]
        if held and later and (lowest := min(later, key=lambda it: it.count)).count <= held[-1].count:
            yield held[-1], save, lowest


def _going_back(replies, faults):
    for last, first in itertools.pairwise(replies):
        if last.generation < first.generation and last.count >= first.count:
            excuses = (it for it in faults if last.actor in it.may_go_back)
            if not any(it.overlaps(last.start, first.end) for it in excuses):
                yield last, first


def _unexcused(failures, faults):
    return ((it,) for it in failures if not any(fault.overlaps(it.start, it.end) for fault in faults))
