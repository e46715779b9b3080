"""The check of a backend inside an exported library."""

import importlib.util
import tempfile
from pathlib import Path
from types import ModuleType

from byoc.codegen.c import missing_compiler
from byoc.export import export_lib
from byoc.testing.cases import Case
from byoc.testing.checks import CaseRunner, FaultError, as_fault
from core_ir.errors import UnsupportedError

NOT_EXPORTABLE = "cannot be exported"
"""No fault of a backend: the test is skipped."""


def check_exported_library(runner: CaseRunner, case: Case) -> None:
    """Check that the native forms link, and give the right results in each of a case's runs."""
    if reason := missing_compiler():
        raise FaultError(NOT_EXPORTABLE, reason)
    artifact = runner.build(case)
    devices = dict.fromkeys(artifact.program.devices, runner.device_options)
    with tempfile.TemporaryDirectory() as folder:
        with as_fault("fails to export"):
            try:
                export_lib(artifact, folder, devices=devices)
            except UnsupportedError as error:
                raise FaultError(NOT_EXPORTABLE, str(error)) from None
        binding = binding_of(Path(folder, "model.py"))
        try:
            with binding.Model() as model:
                results = [model.run(run.feeds) for run in case.runs]
        except binding.ModelError as error:
            raise FaultError("fails in an exported library", str(error)) from None
    for run, got in zip(case.runs, results, strict=True):
        runner.verify(case, run, got, "gives a wrong result in an exported library")


def binding_of(path: Path) -> ModuleType:
    """Import an exported folder's module for Python, apart from any other of its name."""
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec is not None
    assert spec.loader is not None
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module
