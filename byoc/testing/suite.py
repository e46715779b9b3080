"""The tests that a backend's author inherits."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import pytest

from byoc import registry
from byoc.backend import steps_allowed, tolerance_of
from byoc.frontend.custom_ops import definition_of
from byoc.placement.targets import TargetSet, ops_of
from byoc.report import ByocWarning
from byoc.target import Target
from byoc.testing.cases import SIZED_OPS, Case, Subject, make_case
from byoc.testing.checks import (
    CaseRunner,
    Check,
    FaultError,
    check_device_failures,
    check_device_memory,
    fault_of,
)
from byoc.testing.failure import describe, shrink_case
from byoc.testing.graphs import LAYOUT, Layout
from byoc.testing.isolated import Isolator
from byoc.testing.library import NOT_EXPORTABLE, check_exported_library
from byoc.testing.op_draft import is_drawable
from byoc.testing.selection import Selection, select, subjects_of
from core_ir.op import all_ops
from core_ir.types import HOST, DType
from json_runtime.execute.model import EXECUTORS
from json_runtime.plugin.errors import suggest

_PRODUCTS = ("Conv", "Gemm", "MatMul")
_SAMPLED_OPS = 4
_SAMPLED_PER_RULE = 2
_COSTLY_CASES = 3
_CASES_PER_SYMBOLIC_CASE = 3


@pytest.mark.filterwarnings("ignore:the target .* takes no node")
class BackendSuite:
    """The tests of a backend. Subclass it under a name that pytest collects:

        class TestAcme(BackendSuite):
            target = "acme"

    A case that the backend declines is fine. One that it claims and gets wrong fails, shrunk.
    """

    target: ClassVar[Target | str]
    host: ClassVar[str] = "llvm"
    sizes: ClassVar[Sequence[int]] = (1, 2, 3, 5, 8, 16, 17, 33, 0)
    """The extents that axes may have, simplest first."""
    tolerance: ClassVar[float | None] = None
    """The relative error allowed in floats, if not that of the backend's `precision`. In float16
    it is at least 1e-2."""
    cases_per_rule: ClassVar[int] = 24
    cases_per_op: ClassVar[int] = 3
    """For a `Rule.each_op`. Conv, Gemm and MatMul count as rules."""
    seed: ClassVar[int] = 0
    device_options: ClassVar[Mapping[str, Any]] = {}
    """For the backend's device, as in `load(devices=...)`."""
    isolated: ClassVar[bool] = False
    """Run each case in a child process, so that a crash in native code fails only that case."""

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "subject" in metafunc.fixturenames:
            subjects = [] if self._why_unavailable() else _pool_of(type(self)).subjects
            metafunc.parametrize("subject", subjects, ids=[subject.name for subject in subjects])
        if "executor" in metafunc.fixturenames:
            metafunc.parametrize("executor", list(EXECUTORS))

    def _why_unavailable(self) -> str | None:
        """Say what library or hardware the backend lacks. A broken one is an error instead."""
        plugin = registry.find(Target.of(self.target).name)
        return plugin.why_unusable() if plugin.backend else None

    @pytest.fixture(autouse=True)
    def _prepare(self, tmp_path: Path) -> Iterator[None]:
        if reason := self._why_unavailable():
            pytest.skip(reason)
        self._folder = tmp_path
        self._pool = _pool_of(type(self))
        target, device = self._pool.target, self._pool.backend.device
        declared = tolerance_of(DType.FLOAT32, self._pool.backend.precision)
        tolerance = declared if self.tolerance is None else self.tolerance
        steps = steps_allowed(self._pool.backend)
        self._runner = CaseRunner(
            target, self.host, tolerance, "auto", device, self.device_options, steps
        )
        self._isolator = Isolator(self._pool.target_set.backends) if self.isolated else None
        yield
        if self._isolator:
            self._isolator.stop()

    def test_rule(self, subject: Subject) -> None:
        """Test a rule on edge shapes, element types, attributes and broadcasts."""
        selection = self._pool.selection(subject)
        self._check_all(CaseRunner.check_outputs, selection.cases)
        if subject not in self._runner.reached:
            _report_unreached(subject, selection)
        if self._pool.backend.takes_symbolic_sizes:
            self._check_all(CaseRunner.check_outputs, self._pool.symbolic(subject))

    def test_takes_something(self) -> None:
        self._check_all(CaseRunner.check_outputs, self._pool.sample())
        if not self._runner.reached:
            pytest.fail("No case reached the backend, so this suite shows nothing.", pytrace=False)

    def test_escaping_inner_values(self) -> None:
        self._check_or_skip(CaseRunner.check_outputs, self._pool.sample(Layout.ESCAPING))

    def test_two_matches_in_one_region(self) -> None:
        self._check_or_skip(CaseRunner.check_outputs, self._pool.sample(Layout.SIDE_BY_SIDE))

    def test_two_regions(self) -> None:
        self._check_or_skip(CaseRunner.check_outputs, self._pool.sample(Layout.TWO_REGIONS))

    def test_shared_constants(self) -> None:
        self._check_or_skip(CaseRunner.check_outputs, self._pool.sample(Layout.SHARED_CONSTANTS))

    def test_two_models_in_one_process(self) -> None:
        self._check_or_skip(CaseRunner.check_two_models, self._with_constants())

    def test_constants_replaced_at_load(self) -> None:
        self._check_or_skip(CaseRunner.check_replaced_constants, self._with_constants())

    def test_concurrent_runs(self) -> None:
        self._check_or_skip(CaseRunner.check_concurrent_runs, self._pool.sample())

    def test_fresh_process(self) -> None:
        if registry.find(self._pool.target.name).package is None:
            pytest.skip("the backend is registered in this process only, and not installed")
        self._check_or_skip(CaseRunner.check_fresh_process, _at_most_a_few(self._pool.sample()))

    def test_exported_library(self) -> None:
        """Test the native forms of the backend's runtime and device, if they have them."""
        sample = self._pool.sample(Layout.TWO_REGIONS) or self._pool.sample()
        cases = list({id(case.subject.rule): case for case in reversed(sample)}.values())
        if cases and self._pool.backend.takes_symbolic_sizes:
            cases += self._pool.symbolic(cases[0].subject)[:1]
        self._check_or_skip(check_exported_library, cases)

    def test_executor(self, executor: str) -> None:
        """Test one executor. A device's calls are made to fail, and the model must recover."""
        self._runner = replace(self._runner, executor=executor)
        cases = _at_most_a_few(self._pool.sample(Layout.TWO_REGIONS) or self._pool.sample())
        if self._runner.device == HOST:
            self._check_or_skip(CaseRunner.check_outputs, cases)
        elif cases and (fault := self._fault(check_device_memory, cases[0])):
            message = f"The device {self._runner.device!r} {fault.what}. {fault.details}"
            pytest.fail(message, pytrace=False)
        else:
            self._check_or_skip(check_device_failures, cases)
        if not self._runner.reached:
            pytest.skip("no case reached the backend")

    def _with_constants(self) -> list[Case]:
        return [case for case in self._pool.sample() if case.module.constants]

    def _check_or_skip(self, check: Check, cases: list[Case]) -> None:
        if not cases:
            pytest.skip("the backend's rules make no such case")
        self._check_all(check, cases)

    def _check_all(self, check: Check, cases: Iterable[Case]) -> None:
        for case in cases:
            if fault := self._fault(check, case):
                if fault.what == NOT_EXPORTABLE:
                    pytest.skip(fault.details)
                smallest = shrink_case(partial(self._fault, check), case, fault)
                pytest.fail(describe(self._runner, *smallest, self._folder), pytrace=False)

    def _fault(self, check: Check, case: Case) -> FaultError | None:
        return (self._isolator.fault_of if self._isolator else fault_of)(check, self._runner, case)


class _CasePool:
    """The cases of one subclass, each made when a test first needs it."""

    def __init__(self, suite: type[BackendSuite]) -> None:
        self.target = Target.of(suite.target)
        self._suite = suite
        self.target_set = TargetSet.of([self.target], suite.host)
        self.backend = self.target_set.targets[0].backend
        self._selections: dict[Subject, Selection] = {}
        self.subjects = subjects_of(self.target_set, suite.sizes)

    def selection(self, subject: Subject) -> Selection:
        if subject not in self._selections:
            suite = self._suite
            is_thorough = not subject.is_op or subject.name in _PRODUCTS
            count = suite.cases_per_rule if is_thorough else suite.cases_per_op
            self._selections[subject] = select(subject, self.target_set, count, suite.seed)
        return self._selections[subject]

    def sample(self, layout: Layout = Layout.ALONE) -> list[Case]:
        """Lay out the largest cases of every rule with a pattern, and of a few ops."""
        rules = [subject for subject in self.subjects if not subject.is_op]
        ops = [s for s in self.subjects if s not in rules and s.name not in SIZED_OPS]
        ops.sort(key=lambda subject: subject.name not in _PRODUCTS)
        cases = [case for rule in rules for case in self._largest(rule)[:_SAMPLED_PER_RULE]]
        cases += islice((case for op in ops for case in self._largest(op)[:1]), _SAMPLED_OPS)
        chosen = {LAYOUT: list(Layout).index(layout)}
        laid_out = (make_case(case.subject, {**case.choices, **chosen}) for case in cases)
        return [case for case in laid_out if case is not None]

    def symbolic(self, subject: Subject) -> list[Case]:
        """Make the largest cases' sizes symbolic, each starting at another choice of axes."""
        largest = self._largest(subject)
        opened = (case.with_open_sizes(turn) for turn, case in enumerate(largest))
        return list(islice(filter(None, opened), len(largest) // _CASES_PER_SYMBOLIC_CASE))

    def _largest(self, subject: Subject) -> list[Case]:
        def size_of(case: Case) -> tuple[bool, int, int]:
            has_elements = case.runs[0].expected[0].size > 1
            return has_elements, len(case.module.constants), len(case.module.main.nodes)

        return sorted(self.selection(subject).cases, key=size_of, reverse=True)


_pool_of: Callable[[type], _CasePool] = cache(_CasePool)


def _at_most_a_few(cases: list[Case]) -> list[Case]:
    return cases[:: math.ceil(len(cases) / _COSTLY_CASES) or 1]


def _report_unreached(subject: Subject, selection: Selection) -> NoReturn:
    """Skip a subject that no case reached. A rule with a pattern gets a warning too."""
    if selection.cases:
        why = "the compiler rewrites its ops first, or check_region rejects them"
    elif selection.reasons:
        why = "; ".join(reason for reason, _ in selection.reasons.most_common(2))
    elif unknown := sorted(op for op in ops_of(subject.pattern) if not is_drawable(op)):
        why = f"{unknown[0]!r} is not a defined op. {suggest(unknown[0], all_ops(), 'Those are')}"
        why = f"{unknown[0]!r} has no reference" if definition_of(unknown[0]) else why
    else:
        why = "no valid ONNX model could be drawn"
    if subject.is_op:
        pytest.skip(f"not claimed: {why}")
    message = f"no case reached {subject}, so it is untested: {why}"
    warnings.warn(message, ByocWarning, stacklevel=1)
    pytest.skip(message)
