"""From a fault to what its author reads: the smallest case, a likely cause, and files to keep."""

import inspect
import shlex
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import onnx

from byoc.running.comparison import format_arrays
from byoc.support.progress import trying
from byoc.testing.cases import INVALID, Case, make_case
from byoc.testing.checks import FAILS_TO_BUILD, CaseRunner, FaultError
from byoc.testing.recipe import Choices, shrink
from byoc.tools.reproducer import save_case
from core_ir.evaluate import evaluate
from core_ir.graph import MAIN, Node
from core_ir.op import all_ops, find_op
from core_ir.text import to_text

_MOST_HINTS = 2


def shrink_case(
    fault_of: Callable[[Case], FaultError | None], case: Case, fault: FaultError
) -> tuple[Case, FaultError]:
    """Find the simplest case that has the same kind of fault."""
    found = [(case, fault)]

    def still_fails(choices: Choices) -> Choices | None:
        simpler = make_case(case.subject, choices)
        if simpler is None or simpler.choices == found[-1][0].choices:
            return None
        if (again := fault_of(simpler)) and again.what == fault.what:
            found.append((simpler, again))
            return simpler.choices
        return None

    with trying():
        shrink(case.choices, still_fails)
    if fault.what == FAILS_TO_BUILD and (again := fault_of(found[-1][0])):
        return found[-1][0], again  # this time, a compiler's files are kept
    return found[-1]


def describe(runner: CaseRunner, case: Case, fault: FaultError, folder: Path) -> str:
    """Save the case in `folder`, and say what is wrong."""
    case = fault.case or case
    run = fault.run or case.runs[0]
    arrays = run.feeds | {name: constant.data for name, constant in case.module.constants.items()}
    sections = [
        f"The backend {runner.target.name!r} {fault.what}. The smallest case for {case.subject}:",
        textwrap.indent(_graph_text(case), "    "),
        format_arrays(arrays),
        fault.details,
        "\n".join(f"That is the result {hint}." for hint in _hints(runner, case, fault)),
        _save_with_instructions(runner, case, fault, folder),
    ]
    return "\n\n".join(filter(None, sections))


def _graph_text(case: Case) -> str:
    """Print a case's graph, without its origins or its constants' contents."""
    main = case.module.main
    main = replace(main, nodes=tuple(replace(node, origins=()) for node in main.nodes))
    text = to_text(replace(case.module, functions={MAIN: main}), elide_constants=True)
    types = [f"const @{name}: {constant.type}" for name, constant in main.constants.items()]
    return "\n".join([*types, text[text.index(f"func {MAIN}") :].rstrip()])


def _hints(runner: CaseRunner, case: Case, fault: FaultError) -> list[str]:
    """List the common mistakes that would give exactly what the backend gave."""
    if fault.run is None or fault.got is None:
        return []
    hints, main = [], case.module.main
    for node in (node for node in main.nodes if node.op in all_ops()):
        for mistake, mistaken in _mistakes(node):
            nodes = tuple(mistaken if other is node else other for other in main.nodes)
            module = replace(case.module, functions={MAIN: replace(main, nodes=nodes)})
            try:
                if runner.agree(fault.got, evaluate(module, fault.run.feeds)):
                    hints.append(mistake)
            except INVALID:
                continue
    return hints[:_MOST_HINTS]


def _mistakes(node: Node) -> Iterator[tuple[str, Node]]:
    """Yield each common mistake in computing a node, with the node that it amounts to."""
    parameters = find_op(node.op).signature.parameters
    for name, value in node.attrs.items():
        if (default := parameters[name].default) not in (value, inspect.Parameter.empty):
            attrs = {**node.attrs, name: default}
            mistake = f"with {name}={default!r}: {node.op}'s {name}={value!r} seems to be ignored"
            yield mistake, replace(node, attrs=attrs)
    if len(node.inputs) >= 2:
        swapped = (node.inputs[1], node.inputs[0], *node.inputs[2:])
        yield f"with the operands of {node.op} swapped", replace(node, inputs=swapped)
    for position, (name, parameter) in enumerate(list(parameters.items())[: len(node.inputs)]):
        if parameter.default is None:
            inputs = (*node.inputs[:position], None, *node.inputs[position + 1 :])
            yield f"without {node.op}'s operand {name!r}", replace(node, inputs=inputs)
    for operand in node.operands if len(node.outputs) == 1 else ():
        if operand.type == node.output.type:
            skipped = replace(node, op="Identity", inputs=(operand,), attrs={})
            yield f"with the {node.op} left out", skipped


def _save_with_instructions(runner: CaseRunner, case: Case, fault: FaultError, folder: Path) -> str:
    run = fault.run or case.runs[0]
    names = [output.name for output in case.model.graph.output]
    save_case(folder, case.model, run.feeds, dict(zip(names, run.expected, strict=True)))
    command = ["byoc", "run", "model.onnx", "-i", "inputs.npz", "-t", str(runner.target)]
    command += [word for node in case.on_host for word in ("--pin", f"{node}={runner.host}")]
    command += ["--executor", runner.executor] if runner.executor != "auto" else []
    command += runner.device_flags
    twin = ""
    if fault.twin is not None:
        onnx.save(fault.twin.model, folder / "other.onnx")
        twin = ", and the other weights as other.onnx"
    return (
        f"The case is saved as model.onnx, inputs.npz and expected.npz{twin}. To run it:\n"
        f"    cd {shlex.quote(str(folder))}\n    {shlex.join(command)} --host {runner.host}"
    )
