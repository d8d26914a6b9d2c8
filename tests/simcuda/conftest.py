import os

import pytest

import simcuda


@pytest.fixture(scope="module", autouse=True)
def _simulator():
    if not simcuda.active():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "tests the simulator: run under scripts/simulate"
        )
