"""A pytest plugin for a run that can be killed at any time."""

import collections
import itertools
import os
import sys

import pytest

_MAX_REPORT_CHARACTERS = 3000


def pytest_configure() -> None:
    sys.modules["cuequivariance_torch"] = None  # OpenFold3 imports it even when it is unused.


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Interleave files and their functions, so that any prefix of the run covers all files."""
    files: dict = collections.defaultdict(lambda: collections.defaultdict(list))
    for item in items:
        files[item.path][item.name.partition("[")[0]].append(item)
    items[:] = _interleave_groups(
        [_interleave_groups(list(functions.values())) for functions in files.values()]
    )


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.when == "call" or not report.passed:
        _print_report(report, f"{report.duration:.1f} s")


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if report.failed:
        _print_report(report, "at collection")


def _print_report(report: pytest.TestReport | pytest.CollectReport, detail: str) -> None:
    if "PYTEST_XDIST_WORKER" not in os.environ:
        traceback = report.longreprtext[-_MAX_REPORT_CHARACTERS:] if report.failed else ""
        print(
            f"\n{report.outcome.upper()}: {report.nodeid} ({detail})\n{traceback}",
            end="",
            flush=True,
        )


def _interleave_groups(groups: list[list]) -> list:
    return [item for row in itertools.zip_longest(*groups) for item in row if item is not None]
