"""Scheduling each distinct group once: most of a network's layers are like an earlier one.

Two groups are alike if their definitions are, down to the tensors that lie in memory, whatever
their open sizes are called. So a schedule may depend on a weight's values only through
`Storage.precompute`, or by making new `Weights`.
"""

import dataclasses
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from byoc.generated import Argument, NamedConstant, Result, Temporary
from byoc.lowering.analysis.fusion import FusionGroup, Rows
from byoc.lowering.cpu.machine import Machine
from byoc.lowering.emit.region import BoundKernel, KernelList
from byoc.lowering.emit.storage import BufferLayout, Precomputed, Storage
from core_ir.compute import Computed, Procedure, Tensor, Weights
from core_ir.dim import Dim, Symbol, Symbolic, substitute, symbol
from core_ir.expr import Expr, walk
from core_ir.traversal import post_order
from core_ir.types import TensorType

_AXIS = re.compile(r"\$axis\d+")


class ScheduleCache:
    """Memoises a function that schedules groups, over all the regions for one machine."""

    def __init__(self, lower: Callable[[KernelList[Machine], FusionGroup], None]) -> None:
        self._lower = lower
        self._known: dict[str, _CachedSchedule] = {}
        self._unique: set[Tensor] = set()
        """Roots that are made of weights alone. A schedule may look through those."""

    def lower(self, kernels: KernelList[Machine], group: FusionGroup) -> None:
        """Add a group's kernels: those of an earlier group like it, or else new ones."""
        signature = _GroupSignature(kernels.storage, group)
        if all(isinstance(leaf, Weights) or leaf in self._unique for leaf in signature.leaves):
            self._unique.add(group.root)
        if isinstance(group.root, Procedure) or not self._unique.isdisjoint(signature.tensors):
            self._lower(kernels, group)
        elif known := self._known.get(key := signature.text()):
            known.replay(kernels, signature)
        elif lowered := self._record(kernels, signature):
            self._known[key] = lowered

    def _record(
        self, kernels: KernelList[Machine], signature: "_GroupSignature"
    ) -> "_CachedSchedule | None":
        """Schedule a group, and return a record of what that added, if it can be replayed."""
        storage, first_step = kernels.storage, len(kernels.steps)
        baked, storage.baked, storage.precomputed = storage.baked, set(), []
        self._lower(kernels, signature.group)
        layout, steps = storage.find(signature.group.root), kernels.steps[first_step:]
        lowered = layout and _CachedSchedule(
            signature, steps, layout, storage.precomputed, storage.baked
        )
        baked |= storage.baked
        storage.baked, storage.precomputed = baked, []
        is_alone = not any(map(storage.find, signature.inner[:-1]))
        return lowered if lowered and is_alone and lowered.is_replayable() else None


class _GroupSignature:
    """A group, the views that it reads through, and the memory at their ends."""

    def __init__(self, storage: Storage, group: FusionGroup) -> None:
        self.group, self._storage = group, storage
        self.tensors = post_order([group.root], lambda t: () if storage.find(t) else t.sources)
        self.leaves = {t: layout for t in self.tensors if (layout := storage.find(t))}
        self.inner = [tensor for tensor in self.tensors if tensor not in self.leaves]
        self.results = [Result(storage.results[t]) for t in self.inner if t in storage.results]
        self.sizes: dict[Symbol, Dim] = {}
        """Its open sizes in the order in which `text` meets them, each with its name there."""

    @property
    def arguments(self) -> list[Argument]:
        return [*(layout.argument for layout in self.leaves.values()), *self.results]

    def text(self) -> str:
        """The key in the cache: all that a schedule can see of the group, with no name in it."""
        bodies = [tensor.body for tensor in self.inner if isinstance(tensor, Computed)]
        parts: list[Tensor | Expr] = [*self.tensors, *(e for body in bodies for e in walk(body))]
        numbers = {part: n for n, part in enumerate(parts)}
        places, group = {a: n for n, a in enumerate(self.arguments)}, self.group

        def spelled(field: object) -> object:
            if isinstance(field, Tensor | Expr):
                return [numbers[field]]
            if isinstance(field, Symbol):
                return field.text, spelled(field.extent)
            if isinstance(field, Symbolic):
                for size in (s for s in field.symbols if s.extent is None):
                    self.sizes.setdefault(size, symbol(f"size {len(self.sizes)}"))
                return substitute(field, self.sizes)
            if isinstance(field, TensorType | Rows):
                return spelled(tuple(vars(field).values()))
            return tuple(map(spelled, field)) if isinstance(field, tuple) else field

        def facts(part: Tensor | Expr) -> object:
            if isinstance(part, Tensor) and (layout := self.leaves.get(part)):
                # A constant of one element is written into the code.
                value = isinstance(part, Weights) and (
                    part.type.size != 1 or part.constant.data.tobytes()
                )
                memory = type(layout.argument), places[layout.argument]
                return spelled((part.type, layout.type)), layout.order, memory, value
            fields = [spelled(getattr(part, field.name)) for field in dataclasses.fields(part)]
            return type(part), fields, part in self._storage.results, part in group.aligned

        members = [numbers[member] for member in group.members]
        whole = members, group.accumulation and numbers[group.accumulation.tensor]
        text = repr([*map(facts, parts), whole, spelled(group.rows), group.wanted_order])
        # Axes have fresh names, whose order decides that of an index's terms.
        ranks = {name: f"${n}" for n, name in enumerate(sorted(set(_AXIS.findall(text))))}
        return _AXIS.sub(lambda axis: ranks[axis[0]], text)


@dataclass(frozen=True)
class _CachedSchedule:
    """What scheduling one group added: its kernels, its result's layout and its constants."""

    signature: _GroupSignature
    steps: Sequence[BoundKernel]
    layout: BufferLayout
    precomputed: Sequence[Precomputed]
    baked: set[str]

    def is_replayable(self) -> bool:
        """Whether the kernels use only the group's own memory, their temporaries and constants."""
        made = {made.argument for made in self.precomputed}
        known = {*self.signature.arguments, *made}
        written = {step.arguments[0] for step in self.steps}
        used = {argument for step in self.steps for argument in step.arguments}
        return (
            len(made) == len(self.precomputed)
            and all(each.weights in self.signature.leaves for each in self.precomputed)
            and all(NamedConstant(name) in known for name in self.baked)
            and all(isinstance(a, Temporary) and a in written for a in used - known)
            and self.layout.argument in used
        )

    def replay(self, kernels: KernelList[Machine], signature: _GroupSignature) -> None:
        """Add the same kernels for another group, on its memory and with its weights."""
        storage = kernels.storage
        tensors = dict(zip(self.signature.leaves, signature.leaves, strict=True))
        places = dict(zip(self.signature.arguments, signature.arguments, strict=True))
        for made in self.precomputed:
            weights = tensors[made.weights]
            assert isinstance(weights, Weights)
            places[made.argument] = storage.derive(made.tensor, made.weights, weights.constant)
        sizes = {
            old: new.dim for old, new in zip(self.signature.sizes, signature.sizes, strict=True)
        }
        for step in self.steps:
            for temporary in step.arguments:
                if isinstance(temporary, Temporary) and temporary not in places:
                    places[temporary] = replace(
                        temporary, nbytes=substitute(temporary.nbytes, sizes)
                    )
            arguments = tuple(places[argument] for argument in step.arguments)
            kernels.steps.append(
                replace(step, arguments=arguments, origins=kernels.origins, renamed=sizes)
            )
        type_ = self.layout.type
        type_ = replace(type_, shape=tuple(substitute(extent, sizes) for extent in type_.shape))
        layout = replace(self.layout, argument=places[self.layout.argument], type=type_)
        storage.record(signature.group.root, layout)
        for name in self.baked:
            constant = places[NamedConstant(name)]
            assert isinstance(constant, NamedConstant)
            storage.baked.add(constant.name)
