"""Claims every op that has a definition."""

from collections.abc import Sequence

from byoc.backend import Backend, EachOp, Reject, Rule
from byoc.codegen import to_json
from byoc.generated import Generated
from core_ir.graph import IRModule


class JsonBackend(Backend):
    """Every defined op, as a JSON graph that NumPy runs. For checking, not for speed."""

    name = "json"
    takes_symbolic_sizes = True

    def rules(self) -> Sequence[EachOp]:
        return [Rule.each_op(lambda node: node.foreign is None or Reject(node.foreign.reason))]

    def codegen(self, module: IRModule) -> Generated:
        return to_json(module, runtime="json")
