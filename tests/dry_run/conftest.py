"""Orders the cases, and gathers the figures that they record, and their failures, into summary.json."""

import json
import os
from itertools import zip_longest

import pytest
from cases import HERE, OUT

summary = {"failed": {}}
# Parts of the cases' names, longest case first, so that the workers end together. A new case goes before them all.
LONGEST = ["wam_run", "[step]", "[tensor-2]", "[chunk]", "distilled_chunk", "streams", "older_gpus"]


@pytest.hookimpl(trylast=True)  # after the slow cases have been left out
def pytest_collection_modifyitems(items):
    cases = [item for item in items if item.path.parent == HERE]
    cases.sort(key=lambda item: next((place for place, part in enumerate(LONGEST) if part in item.name), -1))
    # A worker always holds its next test too. If that one is quick, each case goes to the first worker that is free.
    quick = [item for item in items if item not in cases]
    items[:] = [item for pair in zip_longest(cases, quick) for item in pair if item]


def pytest_runtest_logreport(report):
    summary.update(report.user_properties)
    pytest_collectreport(report)


def pytest_collectreport(report):
    if report.failed:
        summary["failed"][report.nodeid] = report.longreprtext.splitlines()[-1]


def pytest_sessionfinish(session, exitstatus):
    if "PYTEST_XDIST_WORKER" in os.environ:
        return
    if exitstatus and not summary["failed"]:
        summary["failed"]["pytest"] = pytest.ExitCode(exitstatus).name
    name = "summary-slow.json" if session.config.option.markexpr == "slow" else "summary.json"
    OUT.mkdir(parents=True, exist_ok=True)
    (OUT / name).write_text(json.dumps(summary, indent=1))
