"""Waiting for a condition. The limits only end hung tests; they measure nothing."""

import time

PATIENCE = 60


def until(condition, what, timeout=PATIENCE, interval=0.02):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(interval)
    return value
