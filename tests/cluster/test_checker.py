"""The checker, on histories that are made up."""

import pytest

from rig.history import (
    LIVE_TWICE,
    MEMORY_LOST,
    REQUEST_FAILED,
    SNAPSHOT_LOST,
    Failure,
    Fault,
    Reply,
    Save,
    Sighting,
    check,
)


def reply(start, generation, count, actor="a", took=1):
    return Reply(actor, start, start + took, generation, count)


def sighting(start, generation, node="one", took=1):
    return Sighting("a", start, start + took, generation, node)


LOSS = Fault("a node dies", 10, 20, {"a"})
SAVED_AT_5 = [reply(0, 1, 5), Save("a", 2, 3, 1), reply(4, 1, 6)]
CASES = {
    "a move": ([reply(0, 1, 1), sighting(2, 1), sighting(4, 2, "two"), reply(6, 2, 2)], []),
    "a slow reply from the old instance": ([reply(0, 1, 1, took=9), reply(2, 2, 2)], []),
    "a slow call to the witness": ([sighting(0, 1, took=9), reply(2, 2, 2)], []),
    "requests that overtake each other": ([reply(0, 1, 2, took=9), reply(2, 1, 1)], []),
    "another actor": ([reply(0, 2, 9), reply(2, 1, 1, actor="b")], []),
    "the old instance answers": ([reply(0, 2, 2), reply(2, 1, 1)], [LIVE_TWICE]),
    "the old instance reaches out": ([reply(0, 2, 2), sighting(2, 1)], [LIVE_TWICE]),
    "one count twice": ([reply(0, 1, 1), reply(0.5, 1, 1)], [LIVE_TWICE]),
    "a count that falls": ([reply(0, 1, 7), reply(2, 1, 3)], [LIVE_TWICE]),
    "one generation on two nodes": ([sighting(0, 1), sighting(2, 1, "two")], [LIVE_TWICE]),
    "back to the snapshot": ([*SAVED_AT_5, LOSS, reply(15, 2, 6)], []),
    "back past the snapshot": ([*SAVED_AT_5, LOSS, reply(15, 2, 5)], [SNAPSHOT_LOST]),
    "a reply during the save": ([reply(0, 1, 5, took=9), Save("a", 2, 3, 1), LOSS, reply(15, 2, 5)], []),
    "a save after going back": ([reply(0, 1, 9), LOSS, Save("a", 12, 13, 2), reply(15, 3, 2)], []),
    "back before the fault": ([reply(0, 1, 5), reply(2, 2, 5), LOSS], [MEMORY_LOST]),
    "back in another's fault": ([reply(9, 1, 5, "b"), LOSS, reply(15, 2, 1, "b")], [MEMORY_LOST]),
    "a failure in a fault": ([LOSS, Failure("b", 9, 11, "503")], []),
    "a failure after it": ([LOSS, Failure("a", 21, 22, "503")], [REQUEST_FAILED]),
}


@pytest.mark.parametrize(("history", "rules"), CASES.values(), ids=CASES)
def test_the_checker_finds_what_is_wrong_and_no_more(history, rules):
    for ordered in (history, history[::-1]):
        assert [violation.rule for violation in check(ordered)] == rules
