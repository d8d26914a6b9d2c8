"""No public call crashes, hangs or fails by accident, whatever it is given."""

import contextlib
import importlib
import io
import os

import pytest
from hardening.misuse import Misuser, is_stray
from hardening.specimens import Specimens

import rtcore as rt
from conformance.support import run_test


def misuse(dev, module, folder):
    os.chdir(folder)
    os.environ["RTCORE_DEVICE"] = str(dev)
    module = importlib.import_module(module)
    specimens = Specimens(dev)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        misuser = Misuser(specimens, specimens.bad_values(rt, module))
        misuser.try_module(module)
    print(module.__name__, "on", dev, dict(misuser.counts))
    # A call that refuses even the good arguments shows little: give Specimens a value for its parameters.
    assert misuser.counts["calls that took good arguments"] > 0.8 * misuser.counts["calls"]
    assert not misuser.findings, "\n".join(["", *misuser.findings.values()])
    assert dev.upload([1, 2]).numpy().tolist() == [1, 2]


def check(dev, module, folder):
    done = run_test(misuse, {"dev": dev, "module": module, "folder": folder}, check=False)
    print(done.stdout)
    last = "".join(path.read_text().strip() for path in folder.glob("attempt"))
    assert (done.returncode, done.stderr) == (0, ""), f"The last attempt: {last}\n{done.stderr}"


def test_rtcore(dev, tmp_path):
    check(dev, "rtcore", tmp_path)


@pytest.mark.parametrize("module", ["rtcore.bench", "rtcore.pjrt"])
def test_the_other_modules(cpu, module, tmp_path):
    check(cpu, module, tmp_path)


def test_an_accident_is_told_from_a_refusal():
    for accident in (lambda: None.device, lambda: rt.Row(1, "int8").missing, lambda: next(iter(()))):
        with pytest.raises((AttributeError, StopIteration)) as caught:
            accident()
        assert is_stray(caught.value)
    assert not is_stray(TypeError("expected a stream"))
