"""The kernels of ops that write their own loops."""

from dataclasses import dataclass

from byoc.lowering.emit.emitter import Emitter
from byoc.lowering.emit.kernel_list import KernelList
from byoc.lowering.emit.storage import BufferLayout, row_major
from core_ir.compute import Tensor
from core_ir.expr import Expr
from core_ir.procedure import Procedure
from core_ir.types import Shape


def lower_procedure(plan: KernelList, procedure: Procedure) -> None:
    stored = plan.storage.place(procedure, row_major(procedure))
    with plan.kernel(stored) as e:
        procedure.write(e, _Output(e, stored), *(_Operand(e, x) for x in procedure.operands))
    plan.storage.record(procedure, stored)


@dataclass(frozen=True)
class _Operand:
    emitter: Emitter
    tensor: Tensor

    def load(self, index: Shape) -> Expr:
        return self.emitter.element(self.tensor, index)


@dataclass(frozen=True)
class _Output:
    emitter: Emitter
    stored: BufferLayout

    def load(self, index: Shape) -> Expr:
        """The element as it is here, whatever is stored later."""
        return self.emitter.let(self.emitter.load(self.stored, self.stored.offset(index)))

    def store(self, index: Shape, value: Expr) -> None:
        self.emitter.store(self.stored, index, value)
