"""Faults, and what must hold after them. A run of all suites leaves out the tests marked `full`."""

import pytest

from rig.steps import Steps, build_library


@pytest.fixture(scope="session")
def steps_library(tmp_path_factory):
    return build_library(tmp_path_factory.mktemp("steps"))


@pytest.fixture
def steps(steps_library, tmp_path):
    return Steps(steps_library, tmp_path)


def pytest_terminal_summary(terminalreporter):
    """What passing tests have put on record, such as how many faults they tried."""
    for report in terminalreporter.getreports("passed"):
        if report.user_properties:
            figures = ", ".join(f"{name}: {value}" for name, value in report.user_properties)
            terminalreporter.line(f"{report.head_line}: {figures}")
