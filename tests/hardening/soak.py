"""Eight threads share streams, buffers, graphs and a pipeline, which others close and collect."""

import argparse
import asyncio
import gc
import itertools
import math
import random
import sys
import threading
import time
from array import array
from collections import Counter

import numpy as np
from hardening.usage import process_usage

import rtcore as rt
from conformance import pipeline_model
from conformance.support import PATIENCE, Background, kernels

WORKERS = 8
JOBS_IN_A_ROUND = 60  # for each worker
WIDTH = 8
RAMP = np.arange(WIDTH, dtype="int32")


class Shared:
    """What the threads use. Any of it may be closed and replaced at any moment."""

    def __init__(self, dev):
        self.dev, self.kernels = dev, kernels(dev)
        self.pool = rt.PoolAllocator(dev.allocator, block_size=1 << 16)
        makers = {"stream": dev.stream, "ramp": self._ramp, "event": dev.event, "graph": self._executable}
        self.makers = {(kind, index): make for kind, make in makers.items() for index in range(2)}
        self.makers["pipeline", 0] = lambda: pipeline_model.make(dev)
        self.objects = {key: make() for key, make in self.makers.items()}

    def _ramp(self):
        return self.dev.upload(RAMP)

    def _executable(self):
        stream, ramp = self.dev.stream(), self._ramp()
        with stream.capture() as graph:
            stream.launch(self.kernels["twice"], 1, WIDTH, ramp, stream.empty(WIDTH, "int32"))
        return graph.instantiate()

    def get(self, kind, chance):
        return self.objects[kind, 0 if kind == "pipeline" else chance.randrange(2)]

    def replace(self, chance):
        key = chance.choice(list(self.makers))
        if chance.random() < 0.7:
            self.objects[key].close()
        cycle = [self.objects[key]]
        cycle.append(cycle)
        self.objects[key] = self.makers[key]()


# What a worker does. Each checks its own answer.


def launch(shared, chance, loop):
    stream = shared.get("stream", chance)
    result = stream.empty(WIDTH, "int32")
    stream.launch(shared.kernels["twice"], 1, WIDTH, shared.get("ramp", chance), result)
    assert result.numpy().tolist() == (2 * RAMP).tolist()


def hand_over(shared, chance, loop):
    first, second, amount = shared.get("stream", chance), shared.get("stream", chance), chance.randrange(999)
    between, result = first.empty(WIDTH, "int32"), shared.dev.pinned(WIDTH, "int32")
    first.copy(between, shared.get("ramp", chance))
    second.wait(first)
    second.launch(shared.kernels["add"], 1, WIDTH, between, amount)
    second.copy(result, between)
    between.close()
    result.synchronize(PATIENCE)
    assert result.array.tolist() == (RAMP + amount).tolist()


def replay(shared, chance, loop):
    stream, event, calls = shared.get("stream", chance), shared.get("event", chance), []
    shared.get("graph", chance).launch(stream)
    stream.call(calls.append, 1)
    stream.record(event).synchronize(PATIENCE)
    stream.synchronize(PATIENCE)
    assert calls == [1]


def use_scratch_and_await(shared, chance, loop):
    stream, value = shared.get("stream", chance), chance.randrange(999)
    result = shared.dev.pinned(WIDTH, "int32")
    with stream.scratch(WIDTH, "int32") as workspace:
        stream.fill(workspace, value)
        stream.copy(result, workspace)
    loop.run_until_complete(asyncio.ensure_future(chance.choice([result, stream]), loop=loop))
    assert result.array.tolist() == [value] * WIDTH


def export(shared, chance, loop):
    assert rt.from_dlpack(shared.get("ramp", chance)[2:]).numpy().tolist() == RAMP[2:].tolist()


def run(shared, chance, loop):
    x = pipeline_model.rows(chance.randint(1, 6), chance.randrange(999))
    assert pipeline_model.is_answer(shared.get("pipeline", chance).run(x=x, timeout=PATIENCE), x)


def infer(shared, chance, loop):
    x = pipeline_model.row(chance.randrange(999))
    answer = loop.run_until_complete(shared.get("pipeline", chance).infer(x=x, timeout=PATIENCE))
    assert pipeline_model.is_answer(answer, x)


JOBS = (launch, hand_over, replay, use_scratch_and_await, export, run, infer)


def work(shared, seed):
    chance, loop, counts = random.Random(seed), asyncio.new_event_loop(), Counter()
    try:
        for job in chance.choices(JOBS, k=JOBS_IN_A_ROUND):
            try:
                job(shared, chance, loop)
                counts[job.__name__] += 1
            except rt.ClosedError:
                counts["met a closed object"] += 1
                time.sleep(0.001)
    finally:
        loop.close()
    return counts


def disturb(action, seed, done):
    chance, count = random.Random(seed), 0
    while not done.wait(0.002):
        action(chance)
        count += 1
    return count


def run_round(dev, seed):
    """Returns how often each thing happened."""
    shared, done, default = Shared(dev), threading.Event(), dev.allocator

    def collect(chance):
        gc.collect(chance.randrange(2))
        dev.allocator = chance.choice([default, shared.pool])
        if chance.random() < 0.1:
            shared.pool.trim()

    actions = {"replacements": shared.replace, "collections": collect}
    disturbers = {name: Background(disturb, action, seed, done) for name, action in actions.items()}
    workers = [Background(work, shared, seed * WORKERS + index) for index in range(WORKERS)]
    try:
        counts = sum((worker.result() for worker in workers), Counter())
    finally:
        done.set()
        disturbances = {name: disturber.result() for name, disturber in disturbers.items()}
        dev.allocator = default
    return counts + Counter(disturbances)


# Room for what is kept for reuse, and for threads that are just ending.
SLACK = {
    "driver objects": 8,
    "file descriptors": 0,
    "threads": 2,
    "Python blocks": 2000,
    "resident KiB": 8192,
}


def growth(history):
    """What is higher all through the last quarter of the run than anywhere in the second."""
    rises = {}
    for name, samples in history.items():
        quarter = len(samples) // 4
        rises[name] = min(samples[-quarter:]) - max(samples[quarter : 2 * quarter])
    return {name: rise for name, rise in rises.items() if rise > SLACK[name]}


def soak(devices, *, rounds=4, seconds=0, cores=math.inf):
    """Runs rounds until both limits are met. Returns the counts, and each measure after each round."""
    sys.setswitchinterval(1e-4)
    gc.collect()
    gc.freeze()  # later collections then take no time
    counts, started = Counter(), time.monotonic()
    history = {name: array("q") for name in SLACK}  # a list of ints would itself be seen to grow
    for seed in itertools.count():
        if seed >= rounds and time.monotonic() - started >= seconds:
            return counts, history
        for dev in devices:
            counts += run_round(dev, seed)
        for name, amount in process_usage(devices).items():
            history[name].append(amount)
        time.sleep(max(0.0, time.process_time() / cores - (time.monotonic() - started)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", type=float)
    parser.add_argument("--cores", type=float, default=math.inf, help="rest between rounds, to use no more")
    options = parser.parse_args()
    devices = [rt.device("cpu"), rt.device("cuda")]
    counts, history = soak(devices, seconds=options.seconds, cores=options.cores)
    print(f"{len(history['threads'])} rounds on each of {devices}, in {time.process_time():.0f} s of CPU.")
    print(dict(counts))
    for name, samples in history.items():
        medians = [int(np.median(quarter)) for quarter in np.array_split(samples, 4)]
        print(f"{name}, the median of each quarter: {medians}")
    sys.exit(f"These grew: {growth(history)}" if growth(history) else 0)


if __name__ == "__main__":
    main()
