"""A model that JAX exported runs without JAX, and the benchmark works."""

import re

import pytest
from pjrt.support import folder_of

from project.support import CHECKOUT, python

EXAMPLE = CHECKOUT / "examples/pjrt_transformer"


@pytest.fixture(autouse=True)
def _needs(plugin):
    folder_of("jax")


def test_an_exported_transformer_block_matches_jax(tmp_path):
    python(EXAMPLE / "export.py", tmp_path / "my model", JAX_PLATFORMS="cpu")
    served = python(EXAMPLE / "serve.py", tmp_path / "my model")
    difference = re.search(r"float32\[2, 32, 128\], largest difference from JAX: (\S+)", served.stdout)
    assert float(difference[1]) <= 1e-5
    assert "JAX imported: False" in served.stdout
    assert served.stderr == ""


def test_the_benchmark_reports_both_targets():
    benchmark = str(CHECKOUT / "benchmarks/pjrt_dispatch.py")
    # Whether so short a run meets them is left to chance, so its status is not looked at.
    source = f"import runpy; runpy.run_path({benchmark!r})['main']()"
    report = python("-c", source, "--rounds=1", "--executions=2000", JAX_PLATFORMS="cpu").stdout
    assert len(re.findall(r"target at most .*: (met|MISSED)", report)) == 2
