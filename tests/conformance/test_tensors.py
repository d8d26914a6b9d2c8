"""PyTorch's tensors as arguments. Only those on the CPU can be had without a GPU."""

import enum
import gc
import sys
import threading
import warnings
import weakref

import numpy as np
import pytest

import rtcore as rt
import simcuda
from conformance.support import Gate, eventually, kernels, let_releases_happen, needs_simulator, replay

torch = pytest.importorskip("torch")

COPY = "__global__ void copy(float* out, const float* x) { out[threadIdx.x] = x[threadIdx.x]; }"


class OwnExport(torch.Tensor):
    """A subclass with its own `__dlpack__` is imported through that, as tensors were before the table."""

    def __dlpack__(self, **options):
        return self.as_subclass(torch.Tensor).__dlpack__(**options)


@pytest.fixture(params=[torch.Tensor, OwnExport])
def tensor(request):
    return lambda values: torch.as_tensor(values).clone().as_subclass(request.param)


@pytest.fixture
def on_cpu(cpu):
    stream = cpu.stream()
    yield stream
    stream.synchronize()


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def test_a_kernel_reads_and_writes_tensors_with_no_python_frame(cpu, on_cpu):
    x, y, twice, frames = ints(1, 2), ints(0, 0), kernels(cpu)["twice"], []
    on_cpu.launch(twice, 1, 2, x, y)
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code.co_name))
    try:
        on_cpu.launch(twice, 1, 2, y, x)
        on_cpu.copy(y, x)
    finally:
        sys.setprofile(None)
    on_cpu.synchronize()
    assert (y.tolist(), frames) == ([4, 8], [])


@pytest.mark.parametrize("change", ["del", "data", "set_", "half"])
@pytest.mark.parametrize("holder", ["work", "launch", "graph", "buffer", "table"])
def test_the_storage_outlives_what_happens_to_the_tensor(cpu, on_cpu, change, holder):
    model = torch.nn.Linear(64, 1, bias=False).requires_grad_(False)
    model.weight.fill_(7)
    out, alive = cpu.zeros(64, "float32"), weakref.ref(model.weight.untyped_storage())
    with Gate(on_cpu):
        if holder == "graph":
            with on_cpu.capture() as held:
                on_cpu.copy(out, model.weight)
        elif holder == "launch":
            held = on_cpu.launch(cpu.compile(COPY)["copy"], 1, 64, out, model.weight)
        elif holder == "work":
            held = on_cpu.copy(out, model.weight)
        else:
            held = rt.from_dlpack(model.weight) if holder == "buffer" else cpu.pointers([model.weight])
        if change == "del":
            del model
        elif change == "data":
            model.weight.data = torch.zeros(1, 64)
        elif change == "set_":
            model.weight.set_()
        else:
            model.half()
        assert alive() is not None
    if holder == "graph":
        held.instantiate().launch(on_cpu)
    elif holder == "buffer":
        on_cpu.copy(out, held)
    assert holder == "table" or (out.numpy() == 7).all()
    del held
    eventually(lambda: alive() is None)


def test_weights_count_once_towards_a_streams_bound_and_new_storages_each_time(cpu, on_cpu):
    twice, out = kernels(cpu)["twice"], cpu.zeros(1, "int32")

    def launch(weights):
        on_cpu.launch(twice, 0, 1, weights[:1], out)

    weights, gate = torch.empty(25 << 20, dtype=torch.int32), Gate(on_cpu)
    for _ in range(10):
        launch(weights)
    assert not gate.is_open
    assert gate.holds_up(lambda: [launch(torch.empty_like(weights)) for _ in range(5)])


def test_a_tensor_that_requires_gradients_is_read_only_in_grad_mode(cpu, on_cpu, tensor):
    saxpy, weights, out = kernels(cpu)["saxpy"], tensor([1.0, 2.0]).requires_grad_(), torch.zeros(2)
    on_cpu.launch(saxpy, 1, 2, 1.0, weights, out, 2)
    assert rt.from_dlpack(weights).readonly
    with pytest.raises(TypeError, match=r"no_grad(.|\n)*argument 3"):
        on_cpu.launch(saxpy, 1, 2, 1.0, out, weights, 2)
    for write in (
        lambda: on_cpu.fill(weights, 0),
        lambda: on_cpu.copy(weights, out),
        lambda: rt.copy(weights, out),
    ):
        with pytest.raises(ValueError, match="no_grad"):
            write()
    with torch.no_grad():
        assert not rt.from_dlpack(weights).readonly
        on_cpu.launch(saxpy, 1, 2, 1.0, out, weights, 2)
    on_cpu.synchronize()
    assert weights.tolist() == [2, 4]


WRITES = {
    "launch": lambda s, t: s.launch(kernels(s.device)["saxpy"], 1, 2, 1.0, torch.ones(2), t, 2),
    "copy": lambda s, t: s.copy(t, torch.ones(2)),
    "fill": lambda s, t: s.fill(t[1:], 1),
    "blocking copy": lambda s, t: rt.copy(t, np.ones(2, "float32")),
    "copy_many": lambda s, t: s.copy_many([(t, torch.ones(2))]),
    "copy_rows": lambda s, t: s.copy_rows(t, [0], torch.ones(2), [1]),
}


@pytest.mark.parametrize("write", WRITES)
def test_backward_notices_a_write_and_not_a_read(cpu, on_cpu, tensor, write):
    weights, x = torch.ones(2, requires_grad=True), tensor([2.0, 3.0])
    loss = (weights * x).sum()
    on_cpu.launch(kernels(cpu)["saxpy"], 1, 2, 1.0, x, torch.zeros(2), 2)
    with pytest.raises(ValueError, match="sizes"):
        on_cpu.copy(x, torch.ones(3))
    loss.backward(retain_graph=True)
    WRITES[write](on_cpu, x)
    on_cpu.synchronize()
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_an_inference_tensor_is_written_with_no_version(on_cpu):
    with torch.inference_mode():
        x = torch.zeros(2)
    on_cpu.fill(x, 4)
    on_cpu.synchronize()
    assert x.tolist() == [4, 4]


def shrunk(nbytes):
    whole = torch.ones(8)
    part = whole[4:6]
    whole.untyped_storage().resize_(nbytes)
    return part


def fake():
    with torch._subclasses.FakeTensorMode():
        return torch.ones(8)[4:]


class Wrapper(torch.Tensor):
    """It has no memory of its own, like a distributed tensor."""

    @classmethod
    def __torch_dispatch__(cls, function, *_):
        raise NotImplementedError(function)


UNUSABLE = {
    "negated": (lambda: torch.tensor([1 + 2j]).conj().imag, "resolve_neg"),
    "conjugated": (lambda: torch.tensor([1 + 2j]).conj(), "resolve_conj"),
    "sparse": (lambda: torch.ones(2).to_sparse(), "not a plain array"),
    "meta": (lambda: torch.ones(2, device="meta"), "meta"),
    "quantized": (lambda: torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.qint8), "QInt"),
    "nested": (lambda: torch.nested.nested_tensor([torch.ones(2)]), "not a plain array"),
    "lazy zeros": (lambda: torch._efficientzerotensor(2), "no valid address"),
    "uninitialized": (torch.nn.UninitializedParameter, "uninitialized"),
    "four bits": (lambda: torch.empty(2, dtype=torch.int4), "whole bytes"),
    "packed": (lambda: torch.empty(2, dtype=torch.float4_e2m1fn_x2), "2 lanes"),
    "half complex": (lambda: torch.empty(2, dtype=torch.chalf), "32 bits"),
    "freed storage": (lambda: shrunk(0), "storage|address"),
    "shrunk storage": (lambda: shrunk(16), "resized to 16 bytes"),
    "storage shrunk to the tensor's size": (lambda: shrunk(8), "resized to 8 bytes"),
    "slice of a fake": (fake, "no valid address"),
    "slice of lazy zeros": (lambda: torch._efficientzerotensor(8)[4:], "no valid address"),
    "slice of a wrapper": (
        lambda: Wrapper._make_wrapper_subclass(Wrapper, (2,), (1,), 4),
        "not a plain array",
    ),
}


@pytest.mark.parametrize("case", UNUSABLE)
def test_what_dlpack_would_misread_is_refused(cpu, case):
    make, message = UNUSABLE[case]
    with warnings.catch_warnings(action="ignore"):
        value = make()
    copy = cpu.compile(COPY)["copy"]
    for use in (
        cpu.upload,
        rt.from_dlpack,
        lambda x: cpu.default_stream.launch(copy, 1, 1, torch.ones(1), x),
    ):
        with pytest.raises((TypeError, ValueError, BufferError), match=message) as caught:
            use(value)
        assert "frame #" not in str(caught.value)


@pytest.mark.parametrize("case", ["negated", "four bits", "shrunk storage"])
def test_it_is_refused_without_the_table_too(cpu, case):
    make, message = UNUSABLE[case]
    value = make()
    value.__class__ = OwnExport
    with pytest.raises((TypeError, BufferError), match=message):
        cpu.upload(value)


def test_a_tensor_in_place_of_an_integer_names_the_argument(cpu, on_cpu):
    with pytest.raises(TypeError, match="'add', argument 2: expected int, got Tensor"):
        on_cpu.launch(kernels(cpu)["add"], 1, 1, ints(1), ints(1, 2))


def test_a_tensor_in_a_table_of_tables_is_treated_as_an_argument(cpu, on_cpu):
    module = cpu.compile("""
        __global__ void put(float* const* const* t) { ***t = 5; }
        __global__ void hidden(const void* t) {}
        __global__ void get(const float*** t, float* out) { *out = ***t; }""")
    weight, out = torch.ones(1, requires_grad=True), torch.zeros(1)
    table = cpu.pointers([cpu.pointers([weight])])
    for name in ("put", "hidden"):
        with pytest.raises(TypeError, match=r"no_grad(.|\n)*argument 1, in its table"):
            on_cpu.launch(module[name], 1, 1, table)
    with torch.no_grad():
        on_cpu.launch(module["put"], 1, 1, table)
    on_cpu.launch(module["get"], 1, 1, table, out)
    on_cpu.synchronize()
    assert (out.item(), weight._version) == (5, 1)


def test_copy_rows_takes_its_indices_from_host_tensors(dev, s):
    rows = dev.zeros(3, "int32")
    s.copy_rows(rows, torch.tensor([2, 0]), ints(7, 8), ints(0, 1))
    assert rows.numpy().tolist() == [8, 0, 7]
    with pytest.raises(TypeError, match="not bool"):
        s.copy_rows(rows, torch.tensor([True, False]), ints(7, 8), [0, 1])


def test_a_mask_is_never_taken_for_an_index(dev, s):
    rows, mask = dev.upload(np.arange(3, dtype="int32")), torch.tensor([True, False])
    for index in (torch.tensor(1), np.int64(1), enum.IntEnum("Part", "item dtype").item):
        assert rows[index].numpy() == 1
    for index in (mask[:1], mask[0], mask[1]):
        with pytest.raises(TypeError, match="index is made of integers"):
            rows[index]
    with pytest.raises(TypeError, match="not bool"):
        s.copy_rows(rows, list(mask), ints(7, 8), [0, 1])
    assert rows.numpy().tolist() == [0, 1, 2]


class SeenAsPinned(torch.Tensor):
    """With a GPU, PyTorch says this of any storage whose first byte is pinned."""

    def is_pinned(self):
        return True


@needs_simulator
def test_memory_stays_pinned_under_a_copy_that_names_only_the_tensor(cuda):
    x, s, out = ints(1, 2).as_subclass(SeenAsPinned), cuda.stream(), cuda.empty(2, "int32")
    pinned = cuda.pin(x.numpy())
    with s.capture() as graph:
        s.copy(out, x)
    cuda.synchronize()
    with simcuda.counting_calls() as calls:
        pinned.close()
        let_releases_happen()
        replay(graph, s)
    assert (out.numpy().tolist(), calls["cuMemHostUnregister"]) == ([1, 2], 0)


def test_threads_share_a_storage_while_captures_come_and_go(cpu):
    twice, shared, alive, wrong = kernels(cpu)["twice"], ints(3), [], []

    def work(captures):
        s = cpu.stream()
        for _ in range(100):
            middle, out = ints(0), ints(0)
            alive.append(weakref.ref(middle.untyped_storage()))
            if captures:
                s.begin_capture()
            s.launch(twice, 1, 1, shared, middle)
            s.launch(twice, 1, 1, middle, out)
            del middle
            if captures:
                s.end_capture().instantiate().launch(s)
            s.synchronize()
            wrong.extend(value for value in out.tolist() if value != 12)

    threads = [threading.Thread(target=work, args=(captures,)) for captures in (False, False, True)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (len(alive), wrong) == (300, [])
    alive.append(weakref.ref(shared.untyped_storage()))
    shared = None
    eventually(lambda: not any(each() is not None for each in alive))


def test_strided_tensors_are_copied_filled_and_passed_on_request(dev, s, cpu, on_cpu, tensor):
    matrix = tensor(torch.arange(12, dtype=torch.int32).reshape(3, 4))
    for view in (matrix.T, matrix[:, 1:3], matrix[0].expand(2, 4)):
        assert dev.upload(view).numpy().tolist() == view.tolist()
    s.copy(matrix[:, 0], dev.upload(np.full(3, -1, "int32")))
    s.synchronize()
    on_cpu.fill(matrix[::2, 3], -2)
    with pytest.raises(ValueError, match=r"rt\.strided"):
        on_cpu.launch(kernels(cpu)["add"], 1, 1, matrix[:, 1], 100)
    on_cpu.launch(kernels(cpu)["add"], 1, 1, rt.strided(matrix[:, 1]), 100)
    on_cpu.synchronize()
    assert matrix.tolist() == [[-1, 101, 2, -2], [-1, 5, 6, 7], [-1, 9, 10, -2]]


@pytest.mark.parametrize("name", ["bool", "int8", "uint16", "bfloat16", "float8_e4m3fn", "complex64"])
def test_torchs_dtypes_are_taken_wherever_a_dtype_is(dev, name):
    dtype = getattr(torch, name)
    buffers = [make((2,), dtype) for make in (dev.empty, dev.zeros, dev.pinned, dev.stream().empty)]
    buffers += [
        dev.empty(16).view(dtype),
        dev.upload([1], dtype=dtype),
        dev.upload(torch.empty(2, dtype=dtype)),
    ]
    assert {buffer.dtype.name for buffer in buffers} == {name}
    with pytest.raises(TypeError, match="quantized"):
        dev.empty(1, torch.qint8)


def test_pinned_memory_becomes_a_tensor_and_comes_back_pinned(cuda):
    pinned, s = cuda.pinned(4, "int32"), cuda.stream()
    s.fill(pinned, 1)
    shared = torch.from_dlpack(pinned)
    assert (pinned.__dlpack_device__(), shared.data_ptr(), shared.tolist()) == ((3, 0), pinned.ptr, [1] * 4)
    for back in (shared, shared[1:], pinned.__dlpack__(), np.from_dlpack(pinned)):
        assert rt.from_dlpack(back).__dlpack_device__() == (3, 0)
    pinned.close()
    let_releases_happen()
    s.launch(kernels(cuda)["add"], 1, 4, shared, 2)
    s.synchronize()
    assert shared.tolist() == [3] * 4


def test_a_race_on_a_tensor_is_found_through_any_view_of_it(cpu):
    matrix, one, two = torch.zeros(4, 4), cpu.stream(), cpu.stream()
    with rt.check_races():
        one.fill(matrix[:, 0], 1)
        two.fill(matrix[:, 1], 1)
        with Gate(one), pytest.raises(rt.RaceError):
            one.fill(matrix[:, 0], 1)
            two.fill(matrix[2], 1)
    cpu.synchronize()


@pytest.mark.parametrize("take", [lambda x: x, rt.from_dlpack], ids=["argument", "imported"])
def test_a_race_is_found_after_the_slice_has_died_and_its_work_is_done(cpu, take):
    x, one, two = torch.zeros(8), cpu.stream(), cpu.stream()
    with rt.check_races():
        one.fill(take(x[:4]), 1)
        eventually(lambda: x[3] == 1)
        let_releases_happen()
        with pytest.raises(rt.RaceError):
            two.fill(take(x[2:]), 2)


def test_memory_that_a_living_tensor_gave_up_is_no_race(cpu):
    memory, one, two = np.zeros(4, "float32"), cpu.stream(), cpu.stream()
    x = torch.from_numpy(memory)
    alive = weakref.ref(x.untyped_storage())
    with rt.check_races():
        one.fill(x, 1)
        x.data = torch.zeros(1)
        eventually(lambda: alive() is None)
        two.fill(torch.from_numpy(memory), 2)  # as if the allocator had handed it out again
        two.synchronize()
    assert memory.tolist() == [2] * 4


def test_a_blocking_copy_of_a_tensor_is_no_race_with_work_that_has_ended(cpu, on_cpu):
    x = torch.zeros(2)
    with rt.check_races():
        on_cpu.fill(x, 1)
        eventually(lambda: x[1] == 1)
        let_releases_happen()
        assert cpu.upload(x).numpy().tolist() == [1, 1]


def test_passing_tensors_leaves_nothing_behind(cpu, on_cpu):
    def round_of_launches():
        for _ in range(500):
            on_cpu.launch(kernels(cpu)["twice"], 1, 1, ints(1), ints(0))
        on_cpu.synchronize()
        gc.collect()  # only a full pass empties Python's free lists, which grow with the depth of the queue
        sys._clear_type_cache()  # it keeps up to 4,096 of the strings that PyTorch looks attributes up by
        return sys.getallocatedblocks()

    first = round_of_launches()
    assert min(round_of_launches() for _ in range(3)) - first < 250


def test_a_storage_is_checked_again_at_each_use_and_not_kept_between_them(cpu):
    copy, s = cpu.compile(COPY)["copy"], cpu.default_stream
    x, out = torch.ones(64), torch.zeros(64)
    s.launch(copy, 1, 64, out, x)
    s.synchronize()
    x.untyped_storage().resize_(16)
    with pytest.raises(BufferError, match="resized to 16 bytes"):
        s.launch(copy, 1, 64, out, x)
    x.untyped_storage().resize_(256)
    s.launch(copy, 1, 64, out, x.fill_(3))
    s.synchronize()
    alive = weakref.ref(x.untyped_storage())
    del x
    assert (out.tolist(), alive()) == ([3] * 64, None)


def test_a_launch_that_is_refused_at_a_later_argument_leaves_the_earlier_ones_alone(cpu, on_cpu):
    out = torch.zeros(64)
    alive, version = weakref.ref(out.untyped_storage()), out._version
    with pytest.raises(TypeError, match="argument 2"):
        on_cpu.launch(cpu.compile(COPY)["copy"], 1, 64, out, torch.zeros(64, dtype=torch.int32))
    assert out._version == version
    del out
    gc.collect()
    assert alive() is None


def test_a_launch_takes_any_number_of_tensors_and_bumps_each_once(cpu, on_cpu):
    names = [f"p{index}" for index in range(40)]
    body = "".join(f"*{name} = {index};" for index, name in enumerate(names))
    kernel = cpu.compile(f"__global__ void k({', '.join(f'int* {name}' for name in names)}) {{ {body} }}")[
        "k"
    ]
    tensors = [ints(-1) for _ in names]
    on_cpu.launch(kernel, 1, 1, *tensors)
    on_cpu.synchronize()
    assert [(each.item(), each._version) for each in tensors] == [(index, 1) for index in range(40)]
