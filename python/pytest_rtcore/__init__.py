"""rtcore's pytest plugin: the fixture `rtcore_bench`, and options to save and compare its results.

pytest loads it into every session, so it is outside the rtcore package, which it imports only when needed.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from rtcore import bench

__all__: list[str] = []

# What a test has measured, as JSON. It travels on the test's report, so that pytest-xdist carries it.
_MEASURED = pytest.StashKey[list[str]]()
_ATTRIBUTE = "rtcore_results"


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("rtcore", "rtcore's benchmarks").addoption
    add("--rtcore-save", metavar="FILE", help="save the results of rtcore_bench, as JSON or CSV")
    add("--rtcore-compare", metavar="FILE", help="compare them with saved results, and fail on a regression")
    add("--rtcore-threshold", metavar="PERCENT", help="the smallest change that counts (default: 3%%)")


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):  # of pytest-xdist
        config.pluginmanager.register(_Collector(config))


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    report = (yield).get_result()
    if report.when == "teardown" and _MEASURED in item.stash:
        setattr(report, _ATTRIBUTE, item.stash[_MEASURED])


@pytest.fixture
def rtcore_bench(request: pytest.FixtureRequest) -> Callable[..., bench.Result]:
    """Times work as `rtcore.bench.measure` does, and keeps the result for the session's report."""
    import rtcore as rt
    from rtcore import bench
    from rtcore.bench._errors import explain
    from rtcore.bench._measure import chosen_device
    from rtcore.bench._provenance import describe_run

    test = request.node
    measured = test.stash[_MEASURED] = list[str]()

    def measure(fn: Callable[[rt.Stream], object], **options: Any) -> bench.Result:
        __tracebackhide__ = True
        params = {}
        if options.get("name") is None:
            options["name"] = test.nodeid
        elif hasattr(test, "callspec"):
            params["id"] = test.callspec.id
        stream = options.get("stream")
        device = stream.device if isinstance(stream, rt.Stream) else chosen_device(options.get("device"))
        try:
            result = dataclasses.replace(bench.measure(fn, **options), params=params)
        except (bench.CheckError, bench.BlockedError, bench.ThrottledError, rt.DeviceFaultError) as error:
            mode = options.get("mode", "hot")
            failure = bench.Omission(name=options["name"], params=params, mode=mode, reason=explain(error))
            measured.append(bench.Results([], failures=[failure], **describe_run(device)).to_json())
            raise
        measured.append(bench.Results([result], **describe_run(device)).to_json())
        return result

    return measure


class _Collector:
    def __init__(self, config: pytest.Config) -> None:
        self._measured: list[str] = []
        self._lines: list[str] = []
        self._folder = str(config.rootpath)
        self._save, compare = config.getoption("rtcore_save"), config.getoption("rtcore_compare")
        self._old: bench.Results | None = None
        self._threshold: dict[str, float] = {}
        if self._save is None and compare is None:
            return
        import argparse

        from rtcore import bench
        from rtcore._cli.compare import percentage
        from rtcore._cli.outcome import CommandError, check_output

        try:
            if self._save is not None:
                self._save = str(config.invocation_params.dir / self._save)
                check_output(self._save, None)
            if compare is not None:
                self._old = bench.load(compare)
            if (threshold := config.getoption("rtcore_threshold")) is not None:
                self._threshold = {"threshold": percentage(threshold)}
        except (OSError, bench.FormatError, CommandError, argparse.ArgumentTypeError) as error:
            raise pytest.UsageError(f"rtcore: {error}") from None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._measured += getattr(report, _ATTRIBUTE, ())

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._measured:
            passed = self._report(self._results())
        else:
            passed = self._old is None or session.config.option.collectonly
            self._lines += ["No test used rtcore_bench."] * bool(self._save or self._old is not None)
        if not passed and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._lines:
            terminalreporter.section("rtcore benchmarks")
            terminalreporter.write_line("\n\n".join(self._lines))

    def _results(self) -> bench.Results:
        from rtcore import bench
        from rtcore.bench import _json
        from rtcore.bench._provenance import git_commit

        parts = [_json.decode(text.encode(), "A test's result", bench.Results) for text in self._measured]
        entries: dict[object, Any] = {}
        for part in parts:
            entry: Any = (*part.results, *part.failures)[0]
            name, number = entry.name, 1
            while entry._key in entries:
                entry = dataclasses.replace(entry, name=f"{name} #{(number := number + 1)}")
            entries[entry._key] = entry
        return dataclasses.replace(
            parts[0],
            results=[entry for entry in entries.values() if isinstance(entry, bench.Result)],
            failures=[entry for entry in entries.values() if isinstance(entry, bench.Omission)],
            name="pytest",
            commit=git_commit(self._folder),
        )

    def _report(self, results: bench.Results) -> bool:
        from rtcore import bench

        passed = True
        self._lines.append(results.table())
        if self._old is not None:
            found = bench.compare(self._old, results, **self._threshold)
            self._lines.append(found.table() if found else "The saved results have none of these benchmarks.")
            passed = bool(found) and not found.regressed
        if self._save is not None:
            try:
                results.save(self._save)
            except OSError as error:
                self._lines.append(f"The results could not be saved: {error}")
                passed = False
        return passed
