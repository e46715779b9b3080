"""Reading `api.txt`, the list of what a release offered, and finding each entry in this byoc.

A line at the margin is an owner: a module, a class, or in angle brackets one of `samples`. Below it
are its attributes, or its keys if it is a dict. What can be called has a line to itself.
"""

import inspect
import pkgutil
import warnings

import byoc
import byoc.cli
import byoc.registry
from byoc.lowering.gpu import lower_for_device
from core_ir.loops.device import Geometry
from core_ir.pattern import matches, value
from core_ir.rewrite import rewrite
from core_ir.text import parse
from released import vendor
from released.cases import model_of, network, ramp

TEXT = """
const @w: float32[2, 2] = [1, 2, 3, 4]
func main(%x: float32[3, 2]) {
  %product = MatMul(%x, @w) from MatMul "product"
  %y = Tanh(%product) from Tanh "tanh"
  return %y
}"""


def read(path):
    """Each owner's members, with the text of their parameters or None."""
    owners = {}
    for line in path.read_text().splitlines():
        if not line.startswith(" "):
            members = owners.setdefault(line, {})
        elif "(" in line:
            name, _, parameters = line.strip().partition("(")
            members[name] = parameters.removesuffix(")")
        else:
            members.update(dict.fromkeys(line.split()))
    return owners


def member(samples, owner, name):
    found = samples[owner[1:-1]] if owner.startswith("<") else pkgutil.resolve_name(owner)
    return found[name] if isinstance(found, dict) else getattr(found, name)


def signature(function):
    """Without annotations, and with `...` for a default that is no literal."""

    def plain(parameter):
        default = parameter.default
        is_literal = default in (parameter.empty, None, ()) or type(default) in _LITERALS
        return parameter.replace(annotation=parameter.empty, default=default if is_literal else ...)

    return inspect.Signature(list(map(plain, inspect.signature(function).parameters.values())))


_LITERALS = (bool, int, float, str)


def samples(folder):
    """An object of each kind that a caller is handed, come by as the manual says."""
    with vendor.installed(), warnings.catch_warnings(action="ignore", category=byoc.ByocWarning):
        return {**_of_the_ir(), **_of_a_build(), **_of_the_tools(folder), **_of_the_command()}


def _of_the_ir():
    module = parse(TEXT)
    node, sites = module.main.nodes[0], []
    rewrite(module, sites.append)
    lowered = lower_for_device(module.main, Geometry())
    step = lowered.steps[0]
    return {
        "IRModule": module,
        "Function": module.main,
        "Node": node,
        "Origin": node.origins[0],
        "Value": node.output,
        "Constant": module.constants["w"],
        "TensorType": node.output.type,
        "Match": next(iter(matches(vendor.PRODUCT, module.main, node))),
        "OpPattern": vendor.PRODUCT,
        "ValuePattern": value("x"),
        "the site of a rewrite": sites[0],
        "Geometry": Geometry(),
        "DeviceRegion": lowered,
        "DeviceStep": step,
        "DeviceStep.launch": step.launch,
        "DeviceStep.kernel": step.kernel,
        "DeviceStep.step": step.step,
    }


def _of_a_build():
    artifact = byoc.partition_and_build(network(), ["board", "wrong"], executor="debug")
    with byoc.load(artifact) as model:
        trace = model.trace({"x": ramp(2, 2, 4, 4)})
    report = artifact.report.to_dict()
    generated = vendor.BoardBackend().codegen(artifact.lowered["board"])
    negation = model_of("(float[3] x) => (float[3] y) { y = Neg(x) }")
    search = byoc.partition_and_build(negation, strategy="search").report.to_dict()["search"]
    return {
        "Backend": vendor.BoardBackend(),
        "Generated": generated,
        "KernelCall": next(iter(generated.calls.values()))[0],
        "RuntimeModule": generated.modules[0],
        "Device": vendor.Board(),
        "JsonRuntime": vendor.WrongRuntime(threads=1),
        "a plugin that was found": byoc.registry.find("json"),
        "BuiltArtifact": artifact,
        "BuiltArtifact.report": artifact.report,
        "BuiltArtifact.functions['main']['cpu']": artifact.functions["main"]["cpu"],
        "Model": model,
        "Model.inputs[0]": model.inputs[0],
        "Model.outputs[0]": model.outputs[0],
        "Trace": trace,
        "Trace.calls[0]": trace.calls[0],
        **_rows("report", report, "regions", "copies", "rejected", "failures"),
        "report['constants']['w']": report["constants"]["w"],
        "report['functions']['main']['cpu']": report["functions"]["main"]["cpu"],
        **_rows("report['search']", search, "finalists"),
    }


def _of_the_tools(folder):
    module = parse(TEXT)
    explanation = byoc.explain(module, ["wrong"])
    verification = byoc.verify(module, ["wrong"], reference="evaluator")
    profile = byoc.profile(module, ["wrong"], runs=1)
    exported = byoc.export_c(module, folder)
    return {
        "KernelNode": vendor.WrongRuntime.last_node,
        "KernelNode.outputs[0]": vendor.WrongRuntime.last_node.outputs[0],
        "Explanation": explanation,
        "Explanation.suggestions[0]": explanation.suggestions[0],
        "explanation": explanation.to_dict(),
        "Verification": verification,
        **_rows("verification", verification.to_dict(), "outputs", "regions", "findings"),
        "Profile": profile,
        **_rows("profile", profile.to_dict(), "regions", "steps"),
        "Exported": exported,
        "Exported.metadata": exported.metadata,
    }


def _of_the_command():
    commands = byoc.cli.main.commands
    commands = commands | {f"cache {name}": c for name, c in commands["cache"].commands.items()}
    return {
        f"byoc {name}": {flag: None for parameter in command.params for flag in parameter.opts}
        for name, command in commands.items()
    }


def _rows(name, document, *tables):
    return {name: document} | {f"{name}[{table!r}][0]": document[table][0] for table in tables}
