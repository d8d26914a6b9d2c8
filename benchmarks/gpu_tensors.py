"""The host's time for a launch with three tensors on a GPU, beside Triton's launcher and CuPy's.

It needs a GPU and a CUDA build of PyTorch, and says so if it has none. The status is 1 for a wrong answer.
"""

import importlib.util
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import interleaved

import rtcore as rt

SIZE, CALLS = 128, 200
SOURCE = """
extern "C" __global__ void add(const float* a, const float* b, float* out) {
    out[threadIdx.x] = a[threadIdx.x] + b[threadIdx.x];
}"""

Contender = tuple[str, Callable[[], object]]


def ours(torch: Any, tensors: list[Any]) -> Iterator[Contender]:
    gpu = rt.device("cuda:0")
    add, own = gpu.compile(SOURCE)["add"], gpu.wrap_stream(torch.cuda.current_stream().cuda_stream)
    yield "rtcore, on PyTorch's stream", partial(own.launch, add, 1, SIZE, *tensors)
    yield "rtcore, on another stream", partial(gpu.stream().launch, add, 1, SIZE, *tensors)
    yield "rtcore, imported once", partial(own.launch, add, 1, SIZE, *map(rt.from_dlpack, tensors))


def with_triton(tensors: list[Any]) -> Contender:
    import triton

    global tl  # Triton looks names up in the kernel's module
    import triton.language as tl

    @triton.jit
    def add(a, b, out):
        index = tl.arange(0, 128)
        tl.store(out + index, tl.load(a + index) + tl.load(b + index))

    return "Triton", partial(add[(1,)], *tensors)


def with_cupy(tensors: list[Any]) -> Contender:
    import cupy

    arrays = tuple(map(cupy.from_dlpack, tensors))
    return "CuPy, with its own arrays", partial(cupy.RawKernel(SOURCE, "add"), (1,), (SIZE,), arrays)


def main() -> int:
    torch = importlib.import_module("torch") if importlib.util.find_spec("torch") else None
    if torch is None or not torch.cuda.is_available():
        print("Nothing was measured: this needs a GPU, and a CUDA build of PyTorch.")
        return 0
    tensors = [torch.full((SIZE,), value, device="cuda") for value in (1.0, 2.0, 0.0)]
    contenders = dict(ours(torch, tensors))
    for package, make in (("triton", with_triton), ("cupy", with_cupy)):
        if importlib.util.find_spec(package):
            contenders.update([make(tensors)])
        else:
            print(f"Left out: {package} is not installed.")
    wrong = set()

    def turn(name: str) -> float:
        tensors[2].zero_()
        launch, start = contenders[name], time.perf_counter_ns()
        for _ in range(CALLS):
            launch()
        ns = (time.perf_counter_ns() - start) / CALLS
        if tensors[2].cpu().tolist() != [3.0] * SIZE:  # with no other wait, so this checks the order too
            wrong.add(name)
        return ns

    samples = interleaved.sample({name: partial(turn, name) for name in contenders}, 3)
    print(f"A launch with three tensors, on {torch.cuda.get_device_name()}; {interleaved.machine()}")
    first = next(iter(samples.values()))
    for name, times in samples.items():
        figures = f"{statistics.median(times) / 1e3:8.2f} us{interleaved.share(times, first):8.2f}"
        print(f"  {name:32}{figures}{'  WRONG ANSWER' if name in wrong else ''}")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
