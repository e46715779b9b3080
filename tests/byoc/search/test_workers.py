"""Real worker processes, and real clocks. No test depends on how long anything takes."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import byoc
from byoc.search import measurer
from core_ir.text import parse
from support.backends import TextRuntime, backend, registered
from support.hanging import hanging
from support.priced import chain
from support.shell import shell


class Treacherous(TextRuntime):
    """Workers cannot import this module, so the class must reach them by value."""

    def load(self, module, constants):
        if b"on npu" in module.data and b"Sin" in module.data:
            os.kill(os.getpid(), signal.SIGSEGV)
        return super().load(module, constants)


def search(ops, targets, **settings):
    strategy = byoc.Search(**settings)
    options = {"host": "host", "fallback": None, "strategy": strategy, "cache": False}
    return byoc.partition_and_build(parse(chain(*ops)), targets, **options)


def test_a_crash_drops_only_its_candidate(tmp_path):
    with (
        registered(backend("npu"), backend("host"), runtime=Treacherous),
        pytest.warns(byoc.ByocWarning, match=r"it crashed \(Segmentation fault\)"),
    ):
        report = search(["Exp", "Sin"], ["npu"]).report
    assert "dropped the piece at 'sin1' on 'npu'" in report.warnings[1]
    assert len(report.warnings) == 2
    assert "timed alone" in str(report.rejected) or report.regions[0].target == "npu"


def test_a_hang_drops_only_its_candidate(monkeypatch, tmp_path):
    hang, expired = hanging(monkeypatch, tmp_path)
    with (
        registered(backend("host")),
        registered(backend("dsp"), runtime=type("Hanging", (TextRuntime,), {"load": hang})),
        pytest.warns(byoc.ByocWarning, match="it hung for 900 s"),
    ):
        report = search(["Exp"], ["dsp"], timeout=900).report
    assert "'dsp alone': it hung" in report.warnings[0]
    assert report.to_dict()["search"]["chosen"] == "host alone"
    assert set(expired) == {900}


def test_a_plugin_that_cannot_be_sent_is_named():
    with (
        registered(backend("host", lock=threading.Lock())),
        pytest.raises(byoc.PluginError, match="cannot send the class Host to a worker"),
    ):
        search(["Exp"], [])


def test_an_executor_that_fails_or_is_mixed_is_refused(monkeypatch):
    with registered(backend("host")), ThreadPoolExecutor(1) as executor:
        monkeypatch.setattr(measurer, "_answer", lambda *job: (("another processor", 1), {}))
        with pytest.raises(byoc.OptionError, match="workers are not alike"):
            search(["Exp"], [], executor=executor)
        executor.shutdown()
        with pytest.raises(byoc.OptionError, match="executor failed"):
            search(["Exp"], [], executor=executor)


def test_a_dask_cluster_shares_the_measuring(monkeypatch):
    import distributed  # not above: it is slow to import

    # Dask would find its own address by opening a socket towards a public one.
    monkeypatch.setattr(distributed.utils, "_get_ip", lambda *_, **__: "127.0.0.1")
    local = {"host": "127.0.0.1", "protocol": "tcp://", "processes": False, "threads_per_worker": 1}
    quiet = dict.fromkeys(["dashboard_address", "worker_dashboard_address"], "127.0.0.1:0")
    with (
        distributed.LocalCluster(n_workers=2, **local, **quiet) as cluster,
        distributed.Client(cluster) as client,
        registered(backend("npu"), backend("host"), runtime=Treacherous),
    ):
        artifact = search(["Exp", "Cos", "Abs"], ["npu"], executor=client.get_executor())
        executed = client.run(lambda dask_worker: dask_worker.state.executed_count)
    names = {each["name"] for each in artifact.report.to_dict()["search"]["finalists"]}
    assert names >= {"host alone", "npu alone"}
    assert sum(executed.values()) >= 5


SCRIPT = """
import numpy as np
import byoc
from byoc.codegen import to_json
from json_runtime import JsonRuntime
from core_ir.pattern import op, value

print("started")

class Acme(byoc.Backend):
    name = "acme"
    def rules(self):
        return [byoc.Rule("exp", op("Exp", value("x")))]
    def codegen(self, module):
        return to_json(module, runtime="acme")

class AcmeRuntime(JsonRuntime):
    def exp(self, node, x):
        return np.exp(x)

byoc.register(Acme, {"acme": AcmeRuntime})
for _ in range(2):
    search = byoc.partition_and_build("model.ir", ["acme"], strategy="search").report.search
    print(sorted(finalist.name for finalist in search.verdict.finalists), search.measured > 0)
"""


def test_a_script_needs_no_main_guard_and_may_define_its_backend(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "model.ir").write_text(chain("Exp", "Sin"))
    printed = shell("python script.py", tmp_path, os.environ.get("PYTHONPATH", ""))
    finalists = "['acme alone', 'llvm alone']"
    assert printed.splitlines() == ["started", f"{finalists} True", f"{finalists} False"]
