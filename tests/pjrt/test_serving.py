"""PJRT programs inside a pipeline's or a runner's forward."""

import numpy as np
import pytest

import rtcore as rt

ROWS = {"inputs": {"x": rt.Row(4, "float32")}, "outputs": {"y": rt.Row(4, "float32")}, "buckets": (1,)}
DOUBLE = """func.func @main(%a: tensor<1x4xf32>) -> tensor<1x4xf32> {
    %s = stablehlo.add %a, %a : tensor<1x4xf32>
    return %s : tensor<1x4xf32> }"""

builders = pytest.mark.parametrize(
    "build", [rt.Pipeline, lambda cpu, *rest, **options: rt.GraphRunner(cpu.stream(), *rest, **options)]
)


@pytest.fixture(scope="module")
def double(client):
    return client.compile(DOUBLE)


def through_a_temporary(client, x):
    temporary = rt.current_stream().empty(x.shape, x.dtype)
    rt.current_stream().copy(temporary, x)
    return client.from_dlpack(np.asarray(temporary.array))


@builders
@pytest.mark.parametrize(
    "take",
    [
        lambda client, x: client.from_dlpack(x),
        lambda client, x: client.from_dlpack(client.from_dlpack(x)),
        lambda client, x: client.from_dlpack(x, copy=True),
        lambda client, x: client.upload(x),
        lambda client, x: client.upload(client.from_dlpack(x)),
        lambda client, x: client.upload(np.from_dlpack(x)),
        through_a_temporary,
    ],
)
def test_a_run_on_the_arguments_is_not_frozen_into_the_graph(cpu, client, double, build, take):
    with pytest.raises(rt.CaptureError, match="during the capture"):
        build(cpu, lambda s, n, x, y: s.copy(y, double(take(client, x))[0]), **ROWS)


def test_exports_and_runs_on_constants_stay_allowed(cpu, client, double):
    weights = cpu.upload(np.float32([[1, 2, 3, 4]]))

    def forward(stream, n, x, y):
        client.from_dlpack(x)
        stream.copy(y, weights)
        stream.copy(y, double(client.from_dlpack(weights))[0])

    with rt.Pipeline(cpu, forward, **ROWS) as pipe:
        assert pipe.run(x=[[0] * 4])["y"].tolist() == [[2, 4, 6, 8]]


@pytest.mark.parametrize("take", ["upload", "from_dlpack"])
def test_a_program_is_served_through_a_stream_call(cpu, client, double, take):
    def run(x, y):
        y.array[...] = double(getattr(client, take)(x))[0].numpy()

    with rt.Pipeline(cpu, lambda s, n, x, y: s.call(run, x, y), **ROWS) as pipe:
        batch = np.arange(20, dtype="float32").reshape(5, 4)
        assert pipe.run(x=batch)["y"].tolist() == (2 * batch).tolist()
