import json
import os
import subprocess
import sys
from typing import NamedTuple

import pytest

from rtcore._cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def is_error(self, status, text):
        """Whether it is one line with `text`, and no other output."""
        one_line = self.err.startswith("rtcore: error: ") and self.err.count("\n") == 1
        return (self.status, self.out) == (status, "") and one_line and text in self.err


@pytest.fixture
def rtcore(capfd, tmp_path, monkeypatch):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    return lambda *words: Outcome(main(list(map(str, words))), *capfd.readouterr())


@pytest.fixture
def rtcore_process(tmp_path):
    def run(*words, **variables):
        command = [sys.executable, "-m", "rtcore", *map(str, words)]
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True
        )
        return Outcome(done.returncode, done.stdout, done.stderr)

    return run
