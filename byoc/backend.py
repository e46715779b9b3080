"""The whole contract between the compiler and a backend."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeAlias

from byoc.generated import Generated
from core_ir.errors import PluginError, UnsupportedError
from core_ir.graph import Function, IRModule, Node, Value
from core_ir.loops.ir import Kernel
from core_ir.pattern import Match, Pattern
from core_ir.rewrite import Site
from core_ir.types import HOST, Array, DType, TensorType
from json_runtime.module import RuntimeModule

if TYPE_CHECKING:
    from onnx import ModelProto, TypeProto

__all__ = ["API_VERSION", "Backend", "CustomOp", "EachOp", "Reject", "Rewrite", "Rule", "Verdict"]

API_VERSION = 1
"""Goes up when a backend written for the new contract would not work with the old one."""

Precision: TypeAlias = Literal["fp32", "tf32", "fp16", "bf16"]

_TOLERANCES: Mapping[str, float] = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 8e-2}
_FLOAT64_TOLERANCE = 1e-6
"""ONNX's attributes are float32, so two right kernels may differ by that type's rounding."""


@dataclass(frozen=True)
class Reject:
    """A check's refusal, with the reason that the report will give. It is falsy."""

    reason: str

    def __bool__(self) -> bool:
        return False


Verdict: TypeAlias = bool | Reject


@dataclass(frozen=True)
class EachOp:
    """A rule that is offered every single node. `Rule.each_op` makes one."""

    check: Callable[[Node], Verdict]


@dataclass(frozen=True)
class Rule:
    """Claims what `pattern` matches and `check` accepts. Each match becomes one fused node."""

    name: str
    pattern: Pattern
    check: Callable[[Match], Verdict] | None = None

    @staticmethod
    def each_op(check: Callable[[Node], Verdict]) -> EachOp:
        """Make a rule that is offered every node, opaque ones too. What it claims is not fused."""
        return EachOp(check)


@dataclass(frozen=True)
class Rewrite:
    """Another way to compute what `pattern` matches. It holds only where the backend takes it.

    `replace(site, match)` adds nodes to the site, and returns what stands for the match's results.
    """

    name: str
    pattern: Pattern
    replace: Callable[[Site, Match], Value | Sequence[Value] | Reject]


@dataclass(frozen=True)
class CustomOp:
    """An op of a backend's own domain, such as "acme::Repeat". It needs `types` or `expansion`.

    Each function takes a node's operands, and its attributes as keywords. It gives one result or
    several, and raises `ModelError` for a use that is not valid.
    """

    name: str
    _: KW_ONLY
    types: Callable[..., TensorType | Sequence[TensorType]] | None = None
    """Gives the types of the results, from values whose sizes may be symbolic."""
    expansion: Callable[..., Value | Sequence[Value]] | None = None
    """Takes a builder first, and adds defined ops that compute the results."""
    reference: Callable[..., Array | Sequence[Array]] | None = None
    """Computes the results from NumPy arrays, for `verify` and `BackendSuite`."""

    def __post_init__(self) -> None:
        domain, _, op = str(self.name).rpartition("::")
        if not (domain and op) or domain.startswith("ai.onnx"):
            raise PluginError(f"a custom op's name is 'its.own.domain::Op', not {self.name!r}")
        if not (self.types or self.expansion):
            raise PluginError(f"the custom op {self.name} needs types= or expansion=")


class Backend(ABC):
    """Claims parts of a model and generates code for them. Each build makes its own instance."""

    name: ClassVar[str]
    """What users call it in `targets=`. An identifier."""
    api_version: ClassVar[int] = 1
    """The oldest `API_VERSION` that it works with."""
    host_runtime: ClassVar[str | None] = None
    """The name of a `HostRuntime`. A backend that has one can be the host."""
    custom_ops: ClassVar[Sequence[CustomOp]] = ()
    """The ops that it defines. Any build can read a model that has them."""
    device: str = HOST
    """The device whose memory its regions read and write."""
    takes_symbolic_sizes: bool = False
    """Whether one compiled region serves any sizes. If not, it is offered static nodes alone."""
    channels_last: bool = False
    """Whether its convolutions and pools take NHWC images and OHWI filters. It is then offered
    those only with the attribute `channels_last`, and the ops between them in that layout too."""
    precision: Precision = "fp32"
    """The coarsest format in which it may compute a float32 op. Tolerances follow from it."""
    quantised_tolerance: int = 0
    """The steps by which the result of each quantised op may differ from the reference's."""

    @dataclass(frozen=True)
    class Options:
        """Replace this with a dataclass whose fields all have defaults. Each is a bool, int,
        float, str or `Literal`, or one of those or None."""

    def __init__(self, options: Any = None) -> None:
        self.options = self.Options() if options is None else options

    @classmethod
    def unavailable(cls) -> str | None:
        """Why it cannot build on this machine, if so. This should import no heavy library."""
        return None

    @abstractmethod
    def rules(self) -> Sequence[Rule | EachOp]:
        """List what it claims. The longest match wins, and then the earlier rule."""

    def rewrites(self) -> Sequence[Rewrite]:
        """List ways to turn other ops into those that its rules take."""
        return ()

    def check_region(self, region: Function) -> Verdict:
        """Accept or reject a region. A rejected one is split into pieces that this accepts, and
        the nodes that are in none go to the next target."""
        return True

    def split_region(self, region: Function) -> Iterable[Node]:
        """Give the nodes of a merged region at which a new region must start."""
        return ()

    def cache_key(self) -> str | None:
        """Say what `codegen` depends on besides its regions, its options and its package's files.
        That may be a tool's version, or a variable. With None, its code is never cached."""
        return ""

    def estimate(self, region: Function) -> float | None:
        """The seconds that one call of a region takes, with the copies to and from its device.
        A search asks for it only where that device does not start."""
        return None

    def result_types(
        self, model: ModelProto, feeds: Mapping[str, Array] | None
    ) -> Mapping[str, TypeProto] | None:
        """Provisional, for a backend that runs ONNX itself: what it can tell of the outputs of
        some opaque nodes, by a trial run if there are `feeds`. None if it cannot run them."""
        return None

    def native_launcher(self) -> Kernel | None:
        """Provisional: a raw kernel of the loop IR that launches its modules on their device.
        The host compiles it, so that a runtime has native code which no C compiler built."""
        return None

    def host_modules(self) -> Sequence[RuntimeModule]:
        """What `host_runtime` must be given at load, even if the host takes no region."""
        return ()

    def compile_program(self, function: Kernel) -> RuntimeModule:
        """Compile the machine that runs Programs, or a launcher, as a module of one symbol."""
        raise UnsupportedError(f"the host {self.name!r} cannot compile for the aot executor")

    @abstractmethod
    def codegen(self, module: IRModule) -> Generated:
        """Compile `module.regions`, which are all of this target's.

        A region's parameters are never constants. Its results are distinct, and each is produced
        by one of its nodes. Its name depends on its contents alone, and is a C identifier.
        """


def tolerance_of(dtype: DType, precision: str) -> float:
    """The relative error allowed in a result of this type."""
    if precision not in list(_TOLERANCES):
        raise PluginError(f"a backend's precision is one of {list(_TOLERANCES)}, not {precision!r}")
    if dtype == DType.FLOAT64:
        return _FLOAT64_TOLERANCE
    if dtype == DType.FLOAT16:
        return max(_TOLERANCES["fp16"], _TOLERANCES[precision])
    return _TOLERANCES[precision] if dtype.is_float else 0


def steps_allowed(backend: Backend) -> int:
    """A backend's `quantised_tolerance`, once it is checked."""
    if type(steps := backend.quantised_tolerance) is not int or steps < 0:
        raise PluginError(
            f"the quantised_tolerance of {backend.name!r} must be an int, 0 or more, not {steps!r}"
        )
    return steps
