"""Pipeline replicas on a two-node Ray cluster on loopback. Each cluster lives in a process of its own."""

import asyncio
import contextlib
import ipaddress
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import rtcore as rt
from conformance.support import TESTS, TOOLS, eventually, run_test

EXAMPLES = Path(__file__).parents[2] / "examples"


def survey():
    """This process's descendants, and the addresses that their sockets and its own listen on or talk to."""
    import psutil  # Ray brings it

    family, addresses = psutil.Process().children(recursive=True), set()
    for process in [psutil.Process(), *family]:
        with contextlib.suppress(psutil.NoSuchProcess):
            assert not [word for word in process.cmdline() if word.endswith("dashboard/dashboard.py")]
            for connection in process.net_connections():
                addresses |= {
                    ipaddress.ip_address(end.ip) for end in (connection.laddr, connection.raddr) if end
                }
    return family, {getattr(address, "ipv4_mapped", None) or address for address in addresses}


def has_ended(process):
    import psutil

    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def kill_replicas_under_load():
    import ray_replicas as example

    program, weights = rt.Compiler("cpu").compile(example.SOURCE), example.make_weights()
    rows = np.random.default_rng(5).normal(size=(600, 16)).astype("float32")
    os.environ["RTCORE_CACHE_SIZE"] = "0"  # a replica has only the program that it is sent

    async def describe(replicas):
        return await asyncio.gather(
            *(each.describe.options(max_task_retries=-1).remote() for each in replicas)
        )

    async def main(cluster, replicas):
        router, answers = example.Router(replicas), {}
        before = await describe(replicas)
        assert len({facts["node"] for facts in before}) == 2
        load = asyncio.create_task(example.ask_all(router, rows, answers))
        while len(answers) < 100 and not load.done():
            await asyncio.sleep(0)
        os.kill(before[1]["pid"], signal.SIGKILL)
        await load
        assert router.retries > 0
        expected = np.tanh(np.tanh(rows.astype(float) @ weights[0]) @ weights[1])
        np.testing.assert_allclose([answers[index] for index in range(len(rows))], expected, atol=1e-5)

        await router.settle()
        np.testing.assert_allclose(
            await asyncio.gather(*map(router.infer, rows[:8])), expected[:8], atol=1e-5
        )
        after = await describe(replicas)
        assert [now["pid"] == then["pid"] for now, then in zip(after, before, strict=True)] == [True, False]
        assert all(facts["completed"] for facts in after)

        bad, good = await asyncio.gather(
            router.infer(rows[0, :3]), router.infer(rows[0]), return_exceptions=True
        )
        assert isinstance(bad, ValueError)
        np.testing.assert_allclose(good, expected[0], atol=1e-5)

        seen = survey()
        cluster.remove_node(*cluster.worker_nodes)
        np.testing.assert_allclose(
            await asyncio.gather(*map(router.infer, rows[:8])), expected[:8], atol=1e-5
        )
        await router.settle()
        assert len(router.replicas) == 1
        return seen

    with example.local_cluster(0) as cluster:
        family, addresses = asyncio.run(main(cluster, example.start_replicas("cpu", program, weights)))
    assert addresses
    assert all(address.is_loopback for address in addresses), addresses
    eventually(lambda: all(map(has_ended, family)))


def check_the_guards():
    """Nothing of Ray starts here, even if a guard is broken."""
    import ray
    import ray_replicas as example
    from ray._private import node, ray_constants

    class Reached(Exception):
        pass

    def cluster():
        assert "RAY_REDIS_ADDRESS" not in os.environ
        assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
        assert not ray_constants.ENABLE_RAY_CLUSTER
        assert isinstance(node.Node.start_api_server, mock.Mock)
        raise Reached

    example.Cluster, ray.init = cluster, mock.Mock(side_effect=AssertionError("ray.init was called"))
    os.environ["RAY_REDIS_ADDRESS"] = "never used"
    for options in ([], ["--address", "local"]):
        sys.argv[1:] = ["--arch", "cpu", *options]
        with pytest.raises(Reached):
            example.main()
        for version in ("2.60.0", "2.61.1", "3.0.0.dev0"):
            with mock.patch.object(ray, "__version__", version), pytest.raises(SystemExit, match=version):
                example.main()
    assert os.environ["RAY_REDIS_ADDRESS"] == "never used"


@pytest.mark.parametrize("scenario", [check_the_guards, kill_replicas_under_load])
def test_in_a_process_of_its_own(scenario):
    path = os.pathsep.join(
        filter(None, [os.environ.get("PYTHONPATH"), str(EXAMPLES), str(TESTS), str(TOOLS)])
    )
    done = run_test(scenario, {}, env={"PYTHONPATH": path}, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_example_runs_with_a_replica_per_gpu(cuda):
    command = [sys.executable, EXAMPLES / "ray_replicas.py", "--requests", "200"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "200 of 200 answers are right" in done.stdout
    assert len(set(re.findall(r"cuda:0 of node (\w+)", done.stdout))) == 2
