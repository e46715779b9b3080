"""Running each check in a process of its own, so that a crash is one more kind of fault."""

import pickle
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from byoc.backend import Backend, EachOp, Rewrite
from byoc.running.local_plugins import LocalPlugins
from byoc.support.isolation import CrashError, Forked, Spawned, Tell
from byoc.testing.cases import Case
from byoc.testing.checks import CaseRunner, Check, FaultError, fault_of
from core_ir.errors import PluginError


class _Answer(NamedTuple):
    """A check's outcome, in a form that pickles. Cases hold rules, so `weights` stand for them."""

    is_reached: bool = False
    fault: tuple[Any, ...] = ()
    weights: tuple[str | None, ...] = (None, None)


class Isolator:
    """Forks a child for each check: from a fresh interpreter, if a device is involved."""

    def __init__(self, backends: Mapping[str, Backend]) -> None:
        plugins = LocalPlugins.for_devices(backends)
        self._parent = Spawned(partial(_serve, plugins)) if plugins else None

    def fault_of(self, check: Check, runner: CaseRunner, case: Case) -> FaultError | None:
        if self._parent is None:
            answer = _in_fork(partial(_answer, check, runner, case))
        else:
            # A rule's function holds the backend, which need not pickle. The case is drawn already.
            rule = case.subject.rule
            bare = EachOp(bool) if isinstance(rule, Rewrite) else replace(rule, check=bool)
            subject = replace(case.subject, rule=bare)
            job = check, replace(runner, reached=set()), replace(case, subject=subject)
            answer = self._parent.call(pickle.dumps(job))
        if isinstance(answer, PluginError):
            raise answer
        if answer.is_reached:
            runner.reached.add(case.subject)
        if not answer.fault:
            return None
        fault, cases = FaultError(*answer.fault), {None: None, case.weights: case}
        fault.case, fault.twin = (
            cases[w] if w in cases else case.with_other_weights() for w in answer.weights
        )
        return fault

    def stop(self) -> None:
        if self._parent:
            self._parent.stop()


def _serve(plugins: LocalPlugins, job: bytes, _: Tell) -> _Answer | PluginError:
    """Answer in the fresh interpreter, which stays so: only its children import a plugin."""

    def answer() -> _Answer | PluginError:
        try:
            with plugins.register():
                return _answer(*pickle.loads(job))
        except PluginError as error:
            return error

    return _in_fork(answer)


def _in_fork(answer: Callable[[], _Answer | PluginError]) -> _Answer | PluginError:
    try:
        with Forked[None, _Answer | PluginError](lambda *_: answer()) as child:
            return child.call(None)
    except CrashError as crash:
        return _Answer(fault=("crashes the process", f"It ended with: {crash}."))


def _answer(check: Check, runner: CaseRunner, case: Case) -> _Answer:
    fault = fault_of(check, runner, case)
    is_reached = case.subject in runner.reached
    if fault is None:
        return _Answer(is_reached)
    weights = tuple(each.weights if each else None for each in (fault.case, fault.twin))
    return _Answer(is_reached, (fault.what, fault.details, fault.run, fault.got), weights)
