"""A pytest plugin that writes each event as a line of JSON at once, so that a hang or crash loses none."""

import json
import re
from collections.abc import Generator
from pathlib import Path

import pytest

# After these a GPU refuses all work from the process.
_DEVICE_FAULT = re.compile(r"DeviceFaultError|CUDA_ERROR_(ILLEGAL_(ADD|INS)|LAUNCH_FAILED|MISALIGNED|ASSERT)")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--events", type=Path, help="append the events to this file")
    parser.addoption("--selection", type=Path, help="run only the tests that this JSON file lists")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Recorder(config.getoption("events"), config.getoption("selection")))


def _name(nodeid: str) -> str:
    return nodeid.partition("::")[2]


def _reason(report: pytest.TestReport | pytest.CollectReport) -> str:
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2].removeprefix("Skipped: ")
    crash = getattr(report.longrepr, "reprcrash", None)
    return crash.message if crash else report.longreprtext.strip().rpartition("\n")[2]


class _Recorder:
    def __init__(self, events: Path, selection: Path | None) -> None:
        self._events = events.open("a", buffering=1)
        self._selection = set(json.loads(selection.read_text())) if selection else None
        self._device_faulted = False

    def _write(self, event: str, **fields: object) -> None:
        print(json.dumps({"event": event, **fields}), file=self._events)

    def _record(self, name: str, outcome: str, report: pytest.TestReport | pytest.CollectReport) -> None:
        reason = "" if outcome == "passed" else _reason(report)
        self._write("result", name=name, outcome=outcome, reason=reason.partition("\n")[0][:200])
        if outcome not in ("passed", "skipped"):
            print(f"\n{report.longreprtext}", flush=True)  # pytest would keep it until the end
            self._device_faulted |= bool(_DEVICE_FAULT.search(reason))

    def pytest_collection(self) -> None:
        self._write("collecting")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._record(_name(report.nodeid) or "(collection)", report.outcome, report)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        if self._selection is not None:
            items[:] = [item for item in items if _name(item.nodeid) in self._selection]

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._write("collected", names=[_name(item.nodeid) for item in session.items])

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._write("start", name=_name(item.nodeid))
        result = yield
        self._write("finish", faulted=self._device_faulted)
        if self._device_faulted:
            item.session.shouldfail = "the device has faulted, so the other tests need a new process"
        return result

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.skipped and hasattr(report, "wasxfail"):
            self._record(_name(report.nodeid), "unconfirmed and untrue", report)
        elif report.when == "call" or not report.passed:
            self._record(_name(report.nodeid), report.outcome, report)
