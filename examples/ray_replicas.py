"""Runs a pipeline on each device of a Ray cluster, from a program compiled once, and kills one under load.

    pip install ray==2.61.0
    python examples/ray_replicas.py                   # starts two nodes on this machine's loopback
    python examples/ray_replicas.py --address auto    # joins a running cluster

rtcore has no cluster layer. Ray places and restarts the replicas, and `Router` asks another when one is gone.
"""

import argparse
import asyncio
import os
import secrets
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import numpy as np
import ray
from numpy.typing import NDArray
from ray.actor import ActorHandle
from ray.cluster_utils import Cluster
from ray.exceptions import ActorUnschedulableError, RayActorError

import rtcore as rt

SOURCE = """
extern "C" __global__ void dense(const float* x, const float* weight, float* y, int inputs) {
    float sum = 0;
    for (int i = 0; i < inputs; ++i) sum += x[blockIdx.x * inputs + i] * weight[i * blockDim.x + threadIdx.x];
    y[blockIdx.x * blockDim.x + threadIdx.x] = tanhf(sum);
}"""
WIDTHS = (16, 32, 8)
LOOPBACK = "127.0.0.1"
# What keeps `local_cluster` from other hosts depends on Ray's insides. Read them before adding a release.
CHECKED_RAY_VERSIONS = ("2.61.0",)
GONE = (RayActorError, ActorUnschedulableError)  # the replica has died, or its node has

Array = NDArray[np.float32]


def make_weights() -> list[Array]:
    """The matrices of a small network."""
    random = np.random.default_rng(0)
    return [random.normal(0, 0.3, WIDTHS[layer : layer + 2]).astype("float32") for layer in range(2)]


@ray.remote(max_restarts=-1, num_cpus=0)
class Replica:
    """A pipeline on one device. It loads the program that it is sent, and compiles nothing."""

    def __init__(self, kind: str, program: rt.Program, weights: Sequence[Array]) -> None:
        device = rt.device(kind)  # Ray shows each replica only its own GPU
        dense = device.load(program)["dense"]
        first, second = map(device.upload, weights)

        def forward(stream: rt.Stream, n: int, x: rt.Buffer, y: rt.Buffer) -> None:
            hidden = stream.empty((n, WIDTHS[1]), "float32")
            stream.launch(dense, n, WIDTHS[1], x, first, hidden, WIDTHS[0])
            stream.launch(dense, n, WIDTHS[2], hidden, second, y, WIDTHS[1])

        inputs, outputs = {"x": rt.Row(WIDTHS[0], "float32")}, {"y": rt.Row(WIDTHS[2], "float32")}
        self.pipe = rt.Pipeline(device, forward, inputs=inputs, outputs=outputs, buckets=(1, 4, 16))

    async def infer(self, row: Array) -> Array:
        """Ray runs concurrent calls as tasks of one event loop, so the pipeline batches them."""
        try:
            return (await self.pipe.infer(x=row))["y"]
        except rt.DeviceFaultError:
            os._exit(1)  # a GPU's fault lasts as long as the process, and Ray will start another

    async def describe(self) -> dict[str, Any]:
        """Where it runs, and what it has done since it last started."""
        node = ray.get_runtime_context().get_node_id()
        return {"node": node, "pid": os.getpid(), "device": str(self.pipe.device), **self.pipe.stats()}


def start_replicas(kind: str, program: rt.Program, weights: Sequence[Array]) -> list[ActorHandle]:
    """One replica for each GPU of the cluster, or with "cpu" for each node."""
    replicas = []
    for node in filter(lambda node: node["Alive"], ray.nodes()):
        actor = Replica.options(
            label_selector={"ray.io/node-id": node["NodeID"]}, num_gpus=int(kind == "cuda")
        )
        devices = int(node["Resources"].get("GPU", 0)) if kind == "cuda" else 1
        # Ray keeps arguments of up to 100 KiB for restarts. For larger ones, pass a `ray.put` and keep it.
        replicas += [actor.remote(kind, program, weights) for _ in range(devices)]
    if not replicas:
        raise LookupError(f"the cluster has no {kind} device")
    ray.get([replica.describe.remote() for replica in replicas])
    return replicas


class Router:
    """Sends each row to the least busy live replica. Inference changes nothing, so it can be tried again."""

    ATTEMPTS = 5

    def __init__(self, replicas: Sequence[ActorHandle]) -> None:
        self.replicas = list(replicas)
        self.retries = 0
        self._outstanding: Counter[ActorHandle] = Counter()
        self._restarting: dict[ActorHandle, asyncio.Task[None]] = {}

    async def infer(self, row: Array) -> Array:
        """The model's answer for one row."""
        attempts = 0
        while True:
            while not (live := [each for each in self.replicas if each not in self._restarting]):
                if not self.replicas:
                    raise RuntimeError("no replica is left that Ray can restart")
                await asyncio.wait(self._restarting.values(), return_when=asyncio.FIRST_COMPLETED)
            replica = min(live, key=self._outstanding.__getitem__)
            self._outstanding[replica] += 1
            try:
                return await replica.infer.remote(row)
            except GONE:
                if replica in self.replicas and replica not in self._restarting:
                    self._restarting[replica] = asyncio.create_task(self._await_restart(replica))
                attempts += 1
                if attempts == self.ATTEMPTS:  # the row itself may be what kills them
                    raise
                self.retries += 1
            finally:
                self._outstanding[replica] -= 1

    async def settle(self) -> None:
        """Waits for the replicas that are restarting."""
        await asyncio.gather(*self._restarting.values())

    async def _await_restart(self, replica: ActorHandle) -> None:
        try:
            await replica.describe.options(max_task_retries=-1).remote()
        except GONE:
            self.replicas.remove(replica)
        finally:
            del self._restarting[replica]


@contextmanager
def local_cluster(gpus_per_node: int) -> Iterator[Cluster]:
    """Two Ray nodes on loopback that contact no other host. Only they are stopped at the end."""
    if ray.__version__ not in CHECKED_RAY_VERSIONS:
        sys.exit(
            f"A local cluster of Ray {ray.__version__} might contact other hosts, so none was started. "
            f"Run: pip install ray=={CHECKED_RAY_VERSIONS[-1]}, or join a running cluster with --address."
        )
    from ray._private import node, ray_constants

    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True))
        settings = {
            "RAY_USAGE_STATS_ENABLED": "0",
            # Read on Linux too. Otherwise Ray finds its address by routing to a public DNS server.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            # Ray's sockets go here, and a socket's path can have only 107 bytes.
            "RAY_TMPDIR": folder,
        }
        # Settings meant for another cluster, such as RAY_REDIS_ADDRESS, name other hosts.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        stack.enter_context(mock.patch.dict(os.environ, inherited | settings, clear=True))
        stack.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        # Even with the dashboard and usage statistics off, this process asks three clouds' metadata services
        # where it is, and reports that statistics are off. No setting prevents that.
        stack.enter_context(mock.patch.object(node.Node, "start_api_server"))
        cluster = Cluster()
        stack.callback(cluster.shutdown)
        for _ in range(2):
            cluster.add_node(
                node_ip_address=LOOPBACK,
                num_cpus=0,
                num_gpus=gpus_per_node,
                resources={"TPU": 0},  # Ray asks a metadata service about any TPU that it finds
                include_dashboard=False,
                no_monitor=True,
            )
        cluster.wait_for_nodes()
        stack.callback(ray.shutdown)
        ray.init(
            address=cluster.address, _node_ip_address=LOOPBACK, logging_level="error", log_to_driver=False
        )
        yield cluster


async def ask_all(router: Router, rows: Array, answers: dict[int, Array], clients: int = 32) -> None:
    """Puts each row's answer in `answers`, with `clients` requests outstanding."""
    remaining = iter(range(len(rows)))

    async def client() -> None:
        for index in remaining:
            answers[index] = await router.infer(rows[index])

    await asyncio.gather(*(client() for _ in range(clients)))


async def demonstrate(replicas: Sequence[ActorHandle], weights: Sequence[Array], requests: int) -> bool:
    """Kills a replica under load, and says whether every answer was right."""
    rows = np.random.default_rng(1).normal(size=(requests, WIDTHS[0])).astype("float32")
    router, answers = Router(replicas), {}
    load = asyncio.create_task(ask_all(router, rows, answers))
    while len(answers) < requests // 4 and not load.done():
        await asyncio.sleep(0.001)
    ray.kill(replicas[-1], no_restart=False)
    print(f"Killed a replica after {len(answers)} answers.")
    await load
    await router.settle()
    expected = np.tanh(np.tanh(rows @ weights[0]) @ weights[1])
    right = sum(np.allclose(answers[index], expected[index], atol=1e-5) for index in range(requests))
    print(f"{right} of {requests} answers are right; {router.retries} requests were sent again.")
    for replica in router.replicas:
        facts = await replica.describe.options(max_task_retries=-1).remote()
        print("{device} of node {node:.8}: {rows} rows in {batches} batches since it started".format(**facts))
    return right == requests


def main() -> int:
    """Reads the command line and runs the demonstration."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--address", help="of a running cluster (default: start one on loopback)")
    parser.add_argument("--arch", help="of the replicas' devices: cpu, sm_90, ... (default: this machine's)")
    parser.add_argument("--requests", type=int, default=2000)
    options = parser.parse_args()

    program = (rt.Compiler(options.arch) if options.arch else rt.device().compiler).compile(SOURCE)
    kind, weights = "cpu" if program.arch == "cpu" else "cuda", make_weights()
    # Given "local", Ray would start a cluster of its own, with none of `local_cluster`'s care.
    joining = options.address not in (None, "", "local")
    with ray.init(options.address) if joining else local_cluster(int(kind == "cuda")):
        replicas = start_replicas(kind, program, weights)
        print(f"{len(replicas)} replicas run one program, compiled here for {program.arch}.")
        return 0 if asyncio.run(demonstrate(replicas, weights, options.requests)) else 1


if __name__ == "__main__":
    sys.exit(main())
