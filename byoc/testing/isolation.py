"""Running a check in a forked child, so that a crash in native code is one more kind of fault."""

from typing import Any

from byoc.support.isolation import CrashError, Forked
from byoc.testing.cases import Case
from byoc.testing.checks import CaseRunner, Check, FaultError, fault_of


def fault_in_child(check: Check, bench: CaseRunner, case: Case) -> FaultError | None:
    def answer(*_: object) -> tuple[bool, Any]:
        fault = fault_of(check, bench, case)
        return case.subject in bench.reached, fault and _packed(fault)

    try:
        with Forked[None, tuple[bool, Any]](answer) as child:
            is_reached, fault = child.call(None)
    except CrashError as crash:
        return FaultError("crashes the process", f"It ended with: {crash}.")
    if is_reached:
        bench.reached.add(case.subject)
    return None if fault is None else _unpacked(case, *fault)


def _packed(fault: FaultError) -> tuple[object, ...]:
    """Its cases hold a backend's rules, which do not pickle. Their `weights` tell them apart."""
    weights = [case and case.weights for case in (fault.case, fault.twin)]
    return (fault.what, fault.details, fault.run, fault.got), weights


def _unpacked(case: Case, fields: tuple[Any, ...], weights: list[str | None]) -> FaultError:
    fault = FaultError(*fields)
    cases = {None: None, case.weights: case}
    fault.case, fault.twin = (
        cases[w] if w in cases else case.with_other_weights() for w in weights
    )
    return fault
