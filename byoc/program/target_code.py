"""One target's generated code, checked against the regions that it was asked to compile."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from byoc.generated import Argument, Generated, KernelCall, NamedConstant, Param, Result, Temporary
from core_ir.dim import Symbolic, bounds
from core_ir.errors import PluginError
from core_ir.graph import Function
from core_ir.types import Array, DType, TensorType
from json_runtime.format.constants import same_bytes
from json_runtime.module import RuntimeModule
from json_runtime.system.allocation import MAX_ALIGNMENT

_DTYPES = frozenset(DType)


class TargetCode:
    """The modules, calls and constants that a target's regions use. The rest is dropped."""

    def __init__(self, target: str, generated: Generated, regions: Sequence[Function]) -> None:
        self.target = target
        self.calls: dict[str, Sequence[KernelCall]] = {}
        self.modules: dict[str, RuntimeModule] = {}
        """By the symbols that are called."""
        self.constants: dict[str, Array] = {}
        self.baked: set[str] = set()
        self._generated = generated
        self._defined = self._modules_by_symbol()
        for region in regions:
            self._add_region(region)

    def of(self, regions: Sequence[Function]) -> Generated:
        """Extract what some of the regions need, with every call spelled out."""
        calls = {region.name: self.calls[region.name] for region in regions}
        every = [call for each in calls.values() for call in each]
        modules = {id(m): m for m in (self._defined[call.symbol] for call in every)}
        constants = {n: self.constants[n] for call in every for n in self.constants_of(call)}
        baked = (n for region in regions for n in region.constants if n in self._generated.baked)
        return Generated(list(modules.values()), constants, calls, frozenset(baked))

    def _modules_by_symbol(self) -> dict[str, RuntimeModule]:
        defined: dict[str, RuntimeModule] = {}
        for module in self._generated.modules:
            if not isinstance(module, RuntimeModule) or not isinstance(module.data, bytes):
                raise self._fault("returned a module that is not a RuntimeModule holding bytes")
            for symbol in module.symbols:
                if defined.setdefault(symbol, module) != module:
                    raise self._fault(f"defines the symbol {symbol!r} in two different modules")
        return defined

    def _add_region(self, region: Function) -> None:
        calls = self._generated.calls.get(region.name)
        calls = self.calls[region.name] = [_whole_call(region)] if calls is None else calls
        named: set[str] = set()
        for call in calls:
            self._check_call(call, region)
            self.modules[call.symbol] = replace(
                self._defined[call.symbol], device=region.results[0].device
            )
            for name in self.constants_of(call):
                self.constants[name] = self._constant(name, call)
                named.add(name)
        self.baked |= {n for n in region.constants if n not in named or n in self._generated.baked}
        passed = {argument for call in calls for argument in call.arguments}
        for position, result in enumerate(region.results):
            if Result(position) not in passed and result.type.size != 0:
                raise self._fault(f"never computes result {position} of the region {region.name}")

    def _check_call(self, call: KernelCall, region: Function) -> None:
        if call.symbol not in self._defined:
            raise self._fault(
                f"calls the symbol {call.symbol!r} for the region {region.name},"
                " and none of its modules defines it"
            )
        if (arity := self._defined[call.symbol].symbols[call.symbol]) != len(call.arguments):
            raise self._fault(
                f"calls {call.symbol!r} on {len(call.arguments)} buffers for the region"
                f" {region.name}, but its module says that it takes {arity}"
            )
        for argument in call.arguments:
            if not _is_valid(argument, region):
                raise self._fault(
                    f"passes {argument!r} to {call.symbol!r}, which is not a valid argument"
                    f" in the region {region.name}"
                )
        if not _can_share(call):
            raise self._fault(
                f"calls {call.symbol!r} with in_place={call.in_place} and copies={call.copies},"
                f" which do not fit its arguments in the region {region.name}"
            )

    def constants_of(self, call: KernelCall) -> Iterator[str]:
        yield from self._defined[call.symbol].constants
        yield from (a.name for a in call.arguments if isinstance(a, NamedConstant))

    def _constant(self, name: str, call: KernelCall) -> Array:
        array = self._generated.constants.get(name)
        if array is None:
            raise self._fault(f"needs the constant {name!r} for {call.symbol!r}, but returned none")
        if not isinstance(array, np.ndarray) or array.dtype.name not in _DTYPES:
            raise self._fault(f"returned the constant {name!r}, which is not an array of numbers")
        return array

    def _fault(self, what: str) -> PluginError:
        return PluginError(f"the target {self.target!r} {what}")


def same_constant(a: Array, b: Array) -> bool:
    return a is b or (TensorType.of(a) == TensorType.of(b) and same_bytes(a, b))


def _whole_call(region: Function) -> KernelCall:
    params, results = range(len(region.params)), range(len(region.results))
    arguments: tuple[Argument, ...] = (*map(Param, params), *map(Result, results))
    dims = tuple(size.dim for size in region.sizes)
    return KernelCall(region.name, arguments, dims, region.origins)


def _can_share(call: KernelCall) -> bool:
    """Whether a call's `in_place` and `copies` name its own arguments, and write to no input."""
    pairs = [*call.in_place, *([call.copies] if call.copies else [])]
    if not all(i in range(len(call.arguments)) for pair in pairs for i in pair):
        return False
    if call.copies and [type(call.arguments[i]) for i in call.copies] != [Result, Param]:
        return False
    return all(isinstance(call.arguments[written], Result | Temporary) for written, _ in pairs)


def _is_valid(argument: object, region: Function) -> bool:
    match argument:
        case Param(position):
            return position in range(len(region.params))
        case Result(position):
            return position in range(len(region.results))
        case Temporary(int() | Symbolic() as nbytes, int(alignment)):
            return bounds(nbytes)[1] >= 0 and alignment > 0 and MAX_ALIGNMENT % alignment == 0
    return isinstance(argument, NamedConstant)
