"""Inputs, outputs and state that stay on the GPU."""

import ctypes
from functools import cache, partial

import numpy as np
import pytest

import byoc
from byoc_cutlass.driver import Cu
from byoc_cutlass.simulator.driver import CONTEXT
from core_ir.errors import InputError, RunError
from json_runtime.execute.model import EXECUTORS
from support import decoders
from support.cutlass import model as graph
from support.cutlass import simulated
from support.launching import LOOKUP_FEEDS, SharedGpu, lookup_artifact, needs_simulator

pytestmark = needs_simulator


class OnGpu:
    """Another library's tensor. Its stream has yet to write it, as a run must find out."""

    def __init__(self, gpu, array):
        gpu.cuCtxPushCurrent_v2(CONTEXT)
        self.gpu, self.stream = gpu, gpu.get("cuStreamCreate", Cu.STREAM_NON_BLOCKING)
        self.address = gpu.get("cuMemAlloc_v2", max(array.nbytes, 1))
        self.view = np.ndarray(array.shape, array.dtype, gpu.memory[self.address])
        gpu.enqueue(
            self.stream, partial(ctypes.memmove, self.address, array.tobytes(), array.nbytes)
        )
        gpu.get("cuCtxPopCurrent_v2")

    def finished(self):
        self.gpu.cuStreamSynchronize(self.stream)
        return self.view

    def __array__(self, *_, **__):
        raise TypeError("it is on a GPU")


class ByDlpack(OnGpu):
    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream):
        """Like PyTorch, it knows its stream only while its own GPU is the current one."""
        if self.gpu._contexts()[-1:] != [CONTEXT]:
            raise BufferError("another GPU is current")
        self.gpu.enqueue(stream, self.gpu.objects[self.stream].marker())
        return self.view.__dlpack__()


class ByInterface(OnGpu):
    @property
    def __cuda_array_interface__(self):
        return self.view.__array_interface__ | {"stream": self.stream}


@pytest.fixture
def gpu(monkeypatch):
    return SharedGpu.installed(monkeypatch)


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("kind", [ByDlpack, ByInterface])
def test_inputs_and_outputs_follow_the_caller_s_stream_and_never_cross(kind, executor, gpu):
    with simulated(lookup_artifact(executor=executor, shapes={"ids": (3,)})) as model:
        (expected,) = model.run(LOOKUP_FEEDS)
        gpu.bytes_crossed = 0
        for _ in range(2):
            out = kind(gpu, np.zeros_like(expected))
            feeds = {name: kind(gpu, x) for name, x in LOOKUP_FEEDS.items()}
            assert model.run(feeds, out=[out])[0] is out
            np.testing.assert_array_equal(out.view, expected)
            np.testing.assert_array_equal(out.finished(), expected)
        assert (gpu.bytes_crossed == 0) == (executor != "debug")
        np.testing.assert_array_equal(model.run(LOOKUP_FEEDS | {"ids": feeds["ids"]})[0], expected)
    assert gpu.calls["cuGraphInstantiateWithFlags"] == 1 or executor == "debug"


@pytest.mark.parametrize("kind", [ByDlpack, ByInterface])
def test_what_the_host_reads_or_writes_goes_through_the_host(kind, gpu):
    nodes = "%c = CumSum(%x, axis=0); %n = Neg(%x); %a = Add(%c, %n); %y = CumSum(%a, axis=0)"
    artifact = byoc.partition_and_build(graph(nodes, "%y, %x", x=["n"]), ["cutlass"])
    x = np.arange(5, dtype="f4")
    with simulated(artifact) as model:
        out = [kind(gpu, x * 0), kind(gpu, x * 0)]
        model.run({"x": kind(gpu, x)}, out=out)
        assert [each.view.tolist() for each in out] == [[0, 0, 1, 4, 10], x.tolist()]
        assert model.run({"x": kind(gpu, x[:0])})[0].shape == (0,)


@pytest.mark.parametrize("kind", [ByDlpack, ByInterface])
def test_a_tensor_that_does_not_fit_is_refused_by_name(kind, gpu):
    table, ids = (kind(gpu, x) for x in LOOKUP_FEEDS.values())
    turned, doubles = kind(gpu, np.zeros((70, 5), "f4")), kind(gpu, np.zeros((5, 70)))
    turned.view = turned.view.T
    with simulated(lookup_artifact()) as model:
        for wrong, message in [(turned, "not dense"), (doubles, r"but is float64\[5, 70\]")]:
            with pytest.raises(InputError, match=f"the input 'table'.*{message}"):
                model.run({"table": wrong, "ids": ids})
        with pytest.raises(InputError, match=r"'y' must be float32\[3, 70\], but is float32\[5, "):
            model.run(LOOKUP_FEEDS, out=[table])
        with pytest.raises(InputError, match="'y' overlaps the input 'table'"):
            model.run({"table": table, "ids": np.arange(5)}, out=[table])
        gpu.cuPointerGetAttribute = lambda result, *_: ctypes.memset(result, 1, 1)
        with pytest.raises(InputError, match="it is on GPU 1, and the model on GPU 0"):
            model.run({"table": table, "ids": ids})


def test_a_read_only_tensor_is_an_input_but_no_output(gpu):
    table, out = ByInterface(gpu, LOOKUP_FEEDS["table"]), ByInterface(gpu, np.zeros((3, 70), "f4"))
    table.view.flags.writeable = out.view.flags.writeable = False
    with simulated(lookup_artifact()) as model:
        assert np.isfinite(model.run(LOOKUP_FEEDS | {"table": table})[0]).all()
        with pytest.raises(InputError, match="cannot take the output 'y': it is read-only"):
            model.run(LOOKUP_FEEDS, out=[out])


@cache
def decoder(spelling, *targets, executor="vm"):
    source = getattr(decoders, spelling)()
    return byoc.partition_and_build(source, targets, state=decoders.STATE, executor=executor)


@pytest.mark.parametrize("executor", ["vm", "debug"])
@pytest.mark.parametrize(
    ("spelling", "precision"),
    [("fused", "fp32"), pytest.param("long_hand", "fp16", marks=pytest.mark.slow)],
)
def test_a_cache_grows_and_is_copied_without_leaving_the_gpu(spelling, precision, executor, gpu):
    artifact = decoder(spelling, f"cutlass:precision={precision}", executor=executor)
    tolerance = {"fp32": 1e-4, "fp16": 2e-2}[precision]
    with byoc.load(decoder(spelling)) as on_cpu, simulated(artifact) as model:
        ours, theirs = model.new_state(), on_cpu.new_state()
        for feeds in decoders.steps(3, 1, 5, 1, 30, 1):
            gpu.bytes_crossed, ours = 0, ours.copy()
            (got,), (expected,) = model.run(feeds, state=ours), on_cpu.run(feeds, state=theirs)
            np.testing.assert_allclose(got, expected, atol=tolerance)
            others = got.nbytes + sum(x.nbytes for x in feeds.values())
            assert gpu.bytes_crossed < others + 64 + 8 * feeds["attention_mask"].size
        for name in theirs:
            np.testing.assert_allclose(ours[name], theirs[name], atol=tolerance)


@pytest.mark.parametrize("executor", ["vm", "debug"])
def test_a_state_starts_from_tensors_on_the_gpu_and_survives_a_failed_run(executor, gpu):
    first, second = decoders.steps(4, 2)
    with simulated(decoder("fused", "cutlass", executor=executor)) as model:
        model.run(first, state=(state := model.new_state()))
        tensors, gpu.bytes_crossed = {name: ByDlpack(gpu, state[name]) for name in state}, 0
        other = model.new_state(tensors)
        assert gpu.bytes_crossed == 0
        for tensor in tensors.values():
            tensor.finished()[...] = np.nan
        overwriting = {"input_ids": np.array([[1, 999]]), "attention_mask": np.ones((1, 4), "i8")}
        with pytest.raises(RunError, match="out of range"):
            model.run(overwriting, state=other)
        np.testing.assert_array_equal(*(model.run(second, state=s)[0] for s in (state, other)))


def test_rows_are_saved_for_a_failure_only_if_a_batch_overwrites_some_in_use(gpu):
    def feeds(*lengths, token=1):
        mask = np.arange(max(lengths)) < np.array(lengths)[:, None]
        return {"input_ids": np.full((2, 1), token), "attention_mask": mask.astype("i8")}

    def copies_in(feeds):
        gpu.calls.clear()
        model.run(feeds, state=state)
        return gpu.calls["cuMemcpy3DAsync_v2"]

    with simulated(decoder("fused", "cutlass")) as model:
        state = model.new_state({n: np.ones((2, 2, 3, 16), "f4") for n in decoders.empty_cache()})
        appending, before = copies_in(feeds(4, 4)), {name: state[name] for name in state}
        with pytest.raises(RunError, match="out of range"):
            model.run(feeds(5, 2, token=999), state=state)
        np.testing.assert_equal({name: state[name] for name in state}, before)
        assert copies_in(feeds(5, 2)) == appending + 4, "one for each batch of each cache"
