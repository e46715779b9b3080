"""A static Program as one function of the loop IR, for the host to compile or to export as C.

Every step is skipped once one has failed, but for the hook that undoes one which succeeded.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Literal

from core_ir.dim import evaluate
from core_ir.expr import Expr, as_expr
from core_ir.loops import ir
from core_ir.loops.builder import LoopBuilder
from core_ir.types import HOST, DType
from json_runtime.format.aot_interface import Memory, Step, device_of, memories_of, steps_of
from json_runtime.format.program import Call, Close, Copy, If, Instruction, Open, Program, Scratch

STATUS = ir.Variable(DType.INT32, "status", is_mutable=True)
"""The status of the first step that failed, or 0."""

_TABLE = ir.Buffer("steps", DType.INT64)
_OUTCOME = ir.Buffer("outcome", DType.INT32)


@dataclass(frozen=True)
class RunHook:
    """A hook around a whole run."""

    device: str
    hook: Literal["activate", "deactivate"]


def as_kernel(program: Program) -> ir.Kernel:
    """Lower a Program to the function of `aot_interface`. Its caller activates the devices."""
    memories = {m: ir.Buffer(f"b{n}", DType.UINT8) for n, m in enumerate(memories_of(program))}
    writer = _ProgramWriter(program, memories, steps_of(program), _OUTCOME)
    writer.instructions(program.instructions)
    writer.emit(ir.Store(_OUTCOME, 1, STATUS))
    return ir.Kernel((_TABLE, _OUTCOME, *memories.values()), (), writer.body)


def as_whole_run(
    program: Program, memories: Mapping[Memory, ir.Buffer]
) -> tuple[ir.Block, Sequence[Step | RunHook]]:
    """Lower a Program to statements that activate the devices too, and the rows of their table."""
    pairs = [(RunHook(d, "activate"), RunHook(d, "deactivate")) for d in program.devices]
    steps = [*steps_of(program), *(switch for pair in pairs for switch in pair)]
    writer = _ProgramWriter(program, memories, steps)
    with ExitStack() as active:
        for pair in pairs:
            active.enter_context(writer.between(*pair))
        writer.instructions(program.instructions)
    return writer.body, steps


class _ProgramWriter(LoopBuilder):
    """Writes a Program's instructions in the loop IR, leaving the result in `STATUS`."""

    def __init__(
        self,
        program: Program,
        memories: Mapping[Memory, ir.Buffer],
        steps: Sequence[Step | RunHook],
        progress: ir.Buffer | None = None,
    ) -> None:
        """Memories hold bytes. `progress` keeps the row of the step that the status came from."""
        super().__init__()
        self._program, self._memories, self._progress = program, memories, progress
        self._steps = {step: row for row, step in enumerate(steps)}
        self.emit(ir.Define(STATUS, as_expr(0, DType.INT32)))

    @contextmanager
    def between(self, start: Step | RunHook, end: Step | RunHook) -> Iterator[None]:
        with self.when(STATUS.eq(0)):
            self._keep(start, self._invocation(start))
            with self.when(STATUS.eq(0)):
                yield
                status = self.let(self._invocation(end))
                with self.when(STATUS.eq(0)):
                    self._keep(end, status)

    def instructions(self, instructions: Sequence[Instruction]) -> None:
        region = ExitStack()
        for each in instructions:
            match each:
                case Open(device):
                    region.enter_context(self.between(each, Close(device)))
                case Close():
                    region.close()
                case Copy((source, _)) if self._nbytes(source) == 0:
                    pass
                case Copy((source, target)) if device_of(self._program, each) == HOST:
                    to, from_ = self._address(target), self._address(source)
                    with self.when(STATUS.eq(0)):
                        self.emit(ir.CopyBytes(to, from_, self._nbytes(source)))
                case Call() | Copy():
                    with self.when(STATUS.eq(0)):
                        self._keep(each, self._invocation(each))
                case If():
                    self._branch(each)
                case _:
                    raise AssertionError(f"a static Program has no {type(each).__name__}")

    def _branch(self, branch: If) -> None:
        with self.when(STATUS.eq(0)):
            holds = self.let(ir.Load(DType.UINT8, *self._address(branch.operands[0])).ne(0))
            for condition, body in zip((holds, ~holds), branch.bodies, strict=True):
                with self.when(condition):
                    self.instructions(body.instructions)

    def _keep(self, step: Step | RunHook, status: Expr) -> None:
        if self._progress:
            self.emit(ir.Store(self._progress, 0, as_expr(self._steps[step], DType.INT32)))
        self.assign(STATUS, status)

    def _invocation(self, step: Step | RunHook) -> Expr:
        addresses = tuple(map(self._address, step.buffers if isinstance(step, Call | Copy) else ()))
        sizes = tuple(map(int, step.dims)) if isinstance(step, Call) else ()
        return ir.Invoke(DType.INT32, _TABLE, self._steps[step], addresses, sizes)

    def _address(self, position: int) -> ir.Address:
        root = self._program.root(position)
        if isinstance(owner := self._program.buffers[root], Scratch):
            return self._memories[owner.device], owner.offset
        return self._memories[root], 0

    def _nbytes(self, position: int) -> int:
        return evaluate(self._program.buffers[position].type.nbytes, {})
