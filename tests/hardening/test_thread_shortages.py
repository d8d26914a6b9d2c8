"""A thread or an import that has no address space gets an error that says so."""

import pytest
from hardening.shortages import CPU, without_address_space

PIPELINE = """
row = rt.Row(4, "float32")
rt.Pipeline(dev, lambda s, n, x, y: s.copy(y, x), inputs={"x": row}, outputs={"y": row}, depth=16).close()
"""


@pytest.mark.parametrize(
    ("setup", "step", "mebibytes"),
    [
        ("import rtcore._native._cpu", "rt.device('cpu').zeros(4)", 4),
        ("import rtcore._native._cpu", "rt.device('cpu').zeros(4)", 8.01),
        (CPU, "rt.Pipeline", 0),
        (CPU + "rt.Pipeline", PIPELINE, 22),
    ],
)
def test_running_out_of_address_space(setup, step, mebibytes):
    assert "has run out of address space" in without_address_space(setup, step, mebibytes)
