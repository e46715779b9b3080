"""A region as a list of oneDNN primitives: recorded once at load, and replayed by each run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from ctypes import c_float
from dataclasses import dataclass

from byoc_dnnl.algorithms import Eltwise
from byoc_dnnl.library import (
    ANY_FORMAT,
    FLOAT32,
    USER_SCRATCHPAD,
    Arg,
    Engine,
    ExecArg,
    Handle,
    dims,
)
from core_ir.types import Array, DType
from json_runtime.provisional import ALIGNMENT, Block, address_of, allocate, lifetimes, plan_memory

Shape = tuple[int, ...]


@dataclass(eq=False)
class Backing:
    """A constant's memory, a buffer of the region's call or, with neither, part of the arena."""

    nbytes: int
    constant: Array | None = None
    buffer: int | None = None
    successor: Backing | None = None
    """The storage that it has become part of, to save a copy."""

    @property
    def in_arena(self) -> bool:
        return self.constant is None and self.buffer is None

    def resolved(self) -> Backing:
        storage = self
        while storage.successor:
            storage = storage.successor
        return storage


@dataclass(frozen=True)
class DnnlTensor:
    shape: Shape
    layout: Handle
    storage: Backing
    dtype = DType.FLOAT32.numpy


@dataclass(frozen=True)
class _Primitive:
    descriptor: Handle
    tensors: Mapping[Arg, DnnlTensor]
    is_copy: bool = False
    """Whether it only moves bytes, from one layout to the same."""


class Network:
    """Records primitives. A tensor keeps the layout that its producer chose, until a reader
    wants another."""

    def __init__(self, session: Engine) -> None:
        self._session = session
        self._steps: list[_Primitive] = []

    def any_layout(self, shape: Shape) -> Handle:
        """Leaves the choice to the primitive."""
        return self._layout("with_tag", shape, ANY_FORMAT)

    def plain_layout(self, shape: Shape, strides: Shape | None = None) -> Handle:
        """Row-major, unless `strides` are given."""
        return self._layout("with_strides", shape, strides and dims(strides))

    def constant(self, array: Array) -> DnnlTensor:
        layout = self.plain_layout(array.shape or (1,))
        return DnnlTensor(array.shape, layout, Backing(array.nbytes, constant=array))

    def buffer(self, position: int, shape: Shape) -> DnnlTensor:
        layout = self.plain_layout(shape or (1,))
        return DnnlTensor(shape, layout, Backing(self._session.nbytes(layout), buffer=position))

    def reshaped(self, x: DnnlTensor, shape: Shape, strides: Shape | None = None) -> DnnlTensor:
        """The row-major elements of `x`, read under another shape."""
        plain = self._in_layout(x, self.plain_layout(x.shape or (1,)))
        return DnnlTensor(shape, self.plain_layout(shape, strides), plain.storage)

    def add(
        self,
        kind: str,
        arguments: Sequence[object],
        operands: Mapping[Arg, DnnlTensor | None],
        shape: Shape,
        residual: DnnlTensor | None = None,
        activation: Eltwise | None = None,
    ) -> DnnlTensor:
        """Record `activation(primitive(operands) + residual)`, whose result has `shape`.

        `arguments` are those of the descriptor's constructor, between engine and attributes.
        """
        session = self._session
        attributes = self._attributes(residual is not None, activation)
        descriptor = self._descriptor(kind, session.engine, *arguments, attributes)
        tensors = {
            arg: self._in_layout(operand, session.layout_of(descriptor, arg))
            for arg, operand in operands.items()
            if operand is not None
        }
        result = self._temporary(shape, session.layout_of(descriptor, Arg.DST))
        if residual is not None:
            self.copy(residual, result)  # the sum is onto what the result already holds
        self._steps.append(self._step(descriptor, {**tensors, Arg.DST: result}))
        return result

    def copy(self, source: DnnlTensor, target: DnnlTensor) -> None:
        self._steps.append(self._reorder(source, target))

    def finish(self, arena_for: Callable[[int], Array]) -> BoundNetwork:
        steps = _without_needless_copies(self._steps)
        blocks = {
            storage: Block(storage.nbytes, ALIGNMENT, first, last)
            for storage, (first, last) in _lifetimes(steps).items()
            if storage.in_arena
        }
        placement = plan_memory(list(blocks.values()))
        arena = arena_for(placement.nbytes)
        memory = {s: arena[offset:] for s, offset in zip(blocks, placement.offsets, strict=True)}
        return BoundNetwork(self._session, steps, memory)

    def _in_layout(self, x: DnnlTensor, layout: Handle) -> DnnlTensor:
        if self._session.same_layout(x.layout, layout):
            return x
        target = self._temporary(x.shape, layout)
        if x.storage.constant is None:
            self.copy(x, target)
        else:
            step = self._reorder(x, target)
            target.storage.constant = allocate(target.storage.nbytes)
            scratch = step.tensors[Arg.SCRATCHPAD].storage
            BoundNetwork(self._session, [step], {scratch: allocate(scratch.nbytes)}).run(())
        return target

    def _reorder(self, source: DnnlTensor, target: DnnlTensor) -> _Primitive:
        engine, attributes = self._session.engine, self._attributes(False, None)
        sides = (source.layout, engine, target.layout, engine)
        descriptor = self._descriptor("reorder", *sides, attributes)
        is_copy = self._session.same_layout(source.layout, target.layout)
        return self._step(descriptor, {Arg.SRC: source, Arg.DST: target}, is_copy)

    def _step(
        self, descriptor: Handle, tensors: dict[Arg, DnnlTensor], is_copy: bool = False
    ) -> _Primitive:
        scratch = self._temporary((), self._session.layout_of(descriptor, Arg.SCRATCHPAD))
        return _Primitive(descriptor, {**tensors, Arg.SCRATCHPAD: scratch}, is_copy)

    def _temporary(self, shape: Shape, layout: Handle) -> DnnlTensor:
        return DnnlTensor(shape, layout, Backing(self._session.nbytes(layout)))

    def _layout(self, how: str, shape: Shape, order: object) -> Handle:
        constructor = f"memory_desc_create_{how}"
        return self._session.make(
            "memory_desc", constructor, len(shape), dims(shape), FLOAT32, order
        )

    def _descriptor(self, kind: str, *arguments: object) -> Handle:
        return self._session.make("primitive_desc", f"{kind}_primitive_desc_create", *arguments)

    def _attributes(self, sums: bool, activation: Eltwise | None) -> Handle:
        session = self._session
        post_ops = session.make("post_ops", "post_ops_create")
        if sums:
            session.call("post_ops_append_sum", post_ops, c_float(1), 0, 0)
        if activation:
            session.call(
                "post_ops_append_eltwise", post_ops, activation.algorithm, *activation.parameters
            )
        attributes = session.make("primitive_attr", "primitive_attr_create")
        session.call("primitive_attr_set_post_ops", attributes, post_ops)
        # The library's own scratch memory would tie a primitive to the thread that made it.
        session.call("primitive_attr_set_scratchpad_mode", attributes, USER_SCRATCHPAD)
        return attributes


class BoundNetwork:
    """Primitives, bound to their memory. A run supplies only the buffers of the region's call."""

    def __init__(
        self, session: Engine, steps: Sequence[_Primitive], arena: Mapping[Backing, Array]
    ) -> None:
        self._session = session
        self._arena = arena
        self._arrays: list[Array] = []
        """Kept alive, since oneDNN holds only their addresses."""
        self._patches: list[tuple[Handle, int]] = []
        self._calls = [self._call(step) for step in steps]

    def run(self, buffers: Sequence[Array]) -> None:
        call = self._session.call
        for memory, position in self._patches:
            call("memory_set_data_handle", memory, Handle(address_of(buffers[position])))
        for arguments in self._calls:
            call("primitive_execute", *arguments)
        call("stream_wait", self._session.stream)

    def _call(self, step: _Primitive) -> tuple[object, ...]:
        primitive = self._session.make("primitive", "primitive_create", step.descriptor)
        rows = [ExecArg(arg, self._memory(tensor)) for arg, tensor in step.tensors.items()]
        return primitive, self._session.stream, len(rows), (ExecArg * len(rows))(*rows)

    def _memory(self, tensor: DnnlTensor) -> Handle:
        session, storage = self._session, tensor.storage.resolved()
        memory = session.make("memory", "memory_create", tensor.layout, session.engine, None)
        if storage.buffer is not None:
            self._patches.append((memory, storage.buffer))
        else:
            self._arrays.append(
                self._arena[storage] if storage.constant is None else storage.constant
            )
            session.call("memory_set_data_handle", memory, Handle(address_of(self._arrays[-1])))
        return memory


def _without_needless_copies(steps: Sequence[_Primitive]) -> list[_Primitive]:
    """Where a copy is the last use of a temporary, that is made in the copy's target instead."""
    spans = _lifetimes(steps)
    kept = []
    for position, step in enumerate(steps):
        source = step.tensors[Arg.SRC].storage
        if step.is_copy and source.in_arena and spans[source][1] == position:
            source.successor = step.tensors[Arg.DST].storage
        else:
            kept.append(step)
    return kept


def _lifetimes(steps: Sequence[_Primitive]) -> dict[Backing, tuple[int, int]]:
    return lifetimes([t.storage.resolved() for t in step.tensors.values()] for step in steps)
