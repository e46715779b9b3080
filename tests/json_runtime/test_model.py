import gc
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

import numpy as np
import pytest

from byoc.generated import Generated, KernelCall, Param, Result
from core_ir.errors import OptionError, PluginError, RunError
from core_ir.graph import Origin
from json_runtime import load
from support.cgroups import CGROUPS, write_cgroups
from support.toy_runtime import (
    Partitioned,
    ToyRuntime,
    registered,
    shifted_negation,
    toy_module,
    weight,
)

X = np.array([1, 4, 9, 16], np.float32)


def chain(*codes):
    """An artifact that applies these kernels in turn."""
    graph, modules, calls = Partitioned("x"), [], {}
    (y,) = graph.params
    for i, code in enumerate(codes):
        y = graph.call(f"f{i}", y)
        modules.append(toy_module(f"f{i}", code, 2, messages=("the operand is negative",)))
        origins = (Origin(f"/layer{i}", "Sqrt"),)
        calls[f"f{i}"] = [KernelCall(f"f{i}", (Param(0), Result(0)), (4,), origins)]
    return graph.link([y], Generated(modules, calls=calls))


def hooked(hook, reentrant=True):
    """A runtime that calls `hook` before each Python kernel."""

    class Hooked(ToyRuntime):
        def python_kernel(self, function, arity):
            kernel = super().python_kernel(function, arity)
            return lambda buffers, dims: (hook(), kernel(buffers, dims))

    Hooked.reentrant = reentrant
    return registered(Hooked)


def test_native_and_python_kernels_run_in_turn():
    artifact = chain("native root", "native neg", "native neg", "neg", "native neg")
    with registered() as instances, load(artifact, threads=3) as model:
        assert model.run({"x": X})[0].tolist() == [1, 2, 3, 4]
        assert model.run({"x": X[::-1]})[0].tolist() == [4, 3, 2, 1]
    (runtime,) = instances
    assert (runtime.threads, runtime.is_closed) == (3, True)


def test_a_failing_status_gives_its_message_and_node_and_the_model_goes_on():
    with registered(), load(chain("native neg", "native root", "native neg")) as model:
        with pytest.raises(RunError, match="Sqrt '/layer1': the operand is negative"):
            model.run({"x": X})
        assert model.run({"x": -X})[0].tolist() == [-1, -2, -3, -4]


def test_an_exception_in_a_python_kernel_names_its_node_and_runtime():
    with (
        hooked(lambda: 1 / 0),
        load(chain("neg")) as model,
        pytest.raises(RunError, match="Sqrt '/layer0': the runtime 'toy' raised ZeroDivision"),
    ):
        model.run({"x": X})


def test_runs_at_once_have_workspaces_of_their_own():
    in_step = threading.Barrier(4, timeout=30)
    with hooked(in_step.wait), load(chain("neg", "native neg", "neg")) as model:
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda i: model.run({"x": X * i})[0], range(8)))
        np.testing.assert_array_equal(results, [-X * i for i in range(8)])


def test_a_runtime_that_is_not_reentrant_runs_one_kernel_at_a_time():
    meeting = threading.Barrier(2)

    def try_to_meet():
        with pytest.raises(threading.BrokenBarrierError):
            meeting.wait(timeout=0.2)

    with hooked(try_to_meet, reentrant=False), load(chain("neg")) as model:
        with ThreadPoolExecutor(2) as pool:
            results = list(pool.map(lambda _: model.run({"x": X})[0], range(2)))
        np.testing.assert_array_equal(results, [-X, -X])


def test_close_waits_for_a_run_and_refuses_later_ones():
    started, resume = threading.Event(), threading.Event()
    with (
        hooked(lambda: (started.set(), resume.wait(30))) as instances,
        ThreadPoolExecutor(2) as pool,
    ):
        model = load(chain("neg"))
        running = pool.submit(model.run, {"x": X})
        started.wait(30)
        closing = pool.submit(model.close)
        assert wait([closing], timeout=0.1).not_done
        assert not instances[0].is_closed
        resume.set()
        np.testing.assert_array_equal(running.result()[0], -X)
        closing.result()
    assert instances[0].is_closed
    model.close()
    with pytest.raises(RunError, match="the model is closed"):
        model.run({"x": X})


def test_a_model_that_is_dropped_closes_and_keeps_no_array():
    with registered() as instances:
        model = load(chain("neg", "native neg"))
        x = X.copy()
        arrays = [weakref.ref(x), weakref.ref(model.run({"x": x})[0])]
        del x
        assert [array() for array in arrays] == [None, None]
        del model
        gc.collect()
    assert instances[0].is_closed


def test_an_input_with_a_default_may_be_left_out_or_replaced():
    graph = Partitioned("x", "w")
    generated = Generated([toy_module("add", "add", 3)])
    artifact = graph.link([graph.call("add", *graph.params)], generated, defaults={"w": weight()})
    with registered(), load(artifact) as model:
        assert [(i.name, i.default) for i in model.inputs] == [("x", None), ("w", "w")]
        assert model.run({"x": X})[0].tolist() == [2, 6, 12, 20]
        assert model.run({"x": X, "w": X})[0].tolist() == [2, 8, 18, 32]


@pytest.mark.parametrize(("files", "cores"), CGROUPS)
def test_threads_default_to_the_usable_cores(files, cores, monkeypatch, tmp_path):
    write_cgroups(tmp_path, files)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(6))
    monkeypatch.setattr("json_runtime.system.process._OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr("json_runtime.system.process._CGROUPS", tmp_path)
    with registered(), load(shifted_negation()) as model:
        assert model.threads == min(cores or 6, 6)


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", True, 10**6])
def test_a_bad_thread_count_is_refused(threads):
    with pytest.raises(OptionError, match="threads must be an integer from 1"):
        load(shifted_negation(), threads=threads)


def test_a_missing_runtime_names_its_package():
    with pytest.raises(PluginError, match="runtime 'toy': install the package byoc-toy"):
        load(replace(shifted_negation(), packages={"toy": "byoc-toy"}))


def test_an_installed_runtime_is_found_and_a_broken_one_named(tmp_path, monkeypatch):
    info = tmp_path / "byoc_toy-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: byoc-toy\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[byoc.runtimes]\ntoy = support.toy_runtime:ToyRuntime")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(ToyRuntime, "instances", [], raising=False)
    artifact = shifted_negation()
    assert artifact.packages == {"toy": "byoc-toy"}
    assert load(artifact).run({"x": X})[0].tolist() == [0, -2, -6, -12]
    (info / "entry_points.txt").write_text("[byoc.runtimes]\ntoy = absent_module:Runtime")
    (info / "METADATA").write_text("Name: byoc-toy\nVersion: 1.1\n")
    info.rename(info.with_name("byoc_toy-1.1.dist-info"))  # as an upgrade does
    artifact.save(tmp_path / "toy.byoc")
    versions = r"built with byoc-toy 1\.0, and 1\.1 is installed"
    with pytest.raises(PluginError, match=f"of the package byoc-toy fails to import.*{versions}"):
        load(tmp_path / "toy.byoc")


@pytest.mark.parametrize(
    ("behaviour", "message"),
    [
        (lambda *_: 1 / 0, "failed while loading neg: ZeroDivision"),
        (lambda *_: {}, "no kernel for 'neg'"),
    ],
)
def test_a_runtime_that_fails_to_load_is_named_and_closed(behaviour, message):
    broken = type("Broken", (ToyRuntime,), {"load": behaviour})
    with registered(broken) as instances, pytest.raises(PluginError, match=message):
        load(shifted_negation())
    assert instances[0].is_closed
