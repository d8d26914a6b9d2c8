"""Random multi-stream programs give the NumPy model's results, on every device."""

import re

from hardening import programs
from hardening.generator import generate

import rtcore as rt
from conformance.support import isolated


@isolated
def test_random_programs_agree_with_the_model_and_leave_nothing(dev):
    programs.check_leaving_nothing(range(100), [dev])


@isolated
def test_observers_change_no_result_and_see_no_race(dev, tmp_path):
    with rt.check_races(), rt.trace(tmp_path / "trace.json"):
        programs.check(range(100, 130), [dev])


def test_a_seed_gives_one_program_and_programs_use_everything():
    assert generate(1) == generate(1) != generate(2)
    called = set(re.findall(r"\.(\w+)\(", "".join(map(generate, range(10)))))
    assert called >= {"empty", "scratch", "copy", "launch", "capture", "wait", "close", "collect", "compact"}


def test_a_lost_operation_changes_the_result():
    source = generate(0)
    without_kernels = re.sub(r"\w+\.launch\(mix, .*", "pass", source)
    assert programs.run_on_model(source) != programs.run_on_model(without_kernels)
