"""The child of `gpu_check.py` that lists the GPU tests, and then runs each one that it is asked for.

One pytest session serves both parts, which saves importing everything twice more. `tests/gpu_process.py` holds each
test to its time limit.
"""

import sys
from collections import Counter
from contextlib import suppress
from multiprocessing.connection import Connection

import pytest
from gpu_worker import GpuTest, Result, Status, connect


class Server:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.reports: list[pytest.TestReport] = []
        self.uncollected: list[str] = []

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.uncollected.append(report.nodeid)
            print(report.longreprtext, file=sys.stderr)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.reports.append(report)
        if report.failed:
            print(f"\n{report.nodeid}\n{report.longreprtext}\n{report.capstderr}", file=sys.stderr)

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = {item.nodeid: item for item in session.items}
        self.connection.send((most_valuable_first(session.items), self.uncollected))
        with suppress(EOFError):
            while request := self.connection.recv():
                name, session.config.option.gpu_seconds = request
                self.reports = []
                session.config.hook.pytest_runtest_protocol(item=items[name], nextitem=None)
                self.connection.send(result_of(self.reports))
        return True


def most_valuable_first(items: list[pytest.Item]) -> list[GpuTest]:
    """Launches come last. Test functions take turns, so that a deadline costs each only its later cases."""
    cases: Counter[str] = Counter()
    ranked = []
    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        function = item.nodeid.partition("[")[0]
        cases[function] += 1
        test = GpuTest(item.nodeid, parity="parity" in marks, slow="real_gpu" in marks)
        ranked.append(((test.slow, cases[function]), test))
    return [test for _, test in sorted(ranked, key=lambda entry: entry[0])]


def result_of(reports: list[pytest.TestReport]) -> Result:
    for report in reports:
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            return Result(Status.FAILED, crash.message if crash else report.longreprtext)
    for report in reports:
        if report.skipped:
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "it is expected to fail"
            return Result(Status.SKIPPED, reason.removeprefix("Skipped: "))
    return Result(Status.PASSED, f"{sum(report.duration for report in reports):.1f} s")


if __name__ == "__main__":
    options = ["tests/gpu", "-m", "gpu", "--gpu-required", "--tb=short", "-p", "no:cacheprovider", "--capture=no"]
    sys.exit(pytest.main(options, plugins=[Server(connect())]))
