"""A region as a list of oneDNN primitives: recorded once at load, and replayed by each run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from ctypes import c_float
from dataclasses import dataclass

from byoc_dnnl.library import (
    ANY_FORMAT,
    FLOAT32,
    USER_SCRATCHPAD,
    Arg,
    Eltwise,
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
    """A tensor's memory: a constant, a buffer of the region's call, or else part of the arena."""

    nbytes: int
    constant: Array | None = None
    buffer: int | None = None
    successor: Backing | None = None
    """The backing that it has become part of, to save a copy."""

    @property
    def in_arena(self) -> bool:
        return self.constant is None and self.buffer is None

    def resolved(self) -> Backing:
        backing = self
        while backing.successor:
            backing = backing.successor
        return backing


@dataclass(frozen=True)
class DnnlTensor:
    shape: Shape
    layout: Handle
    backing: Backing
    dtype = DType.FLOAT32.numpy


@dataclass(frozen=True)
class _Primitive:
    descriptor: Handle
    tensors: Mapping[Arg, DnnlTensor]
    is_copy: bool = False
    """Whether it only moves bytes, from one layout to the same."""


class Network:
    """Records primitives. A tensor keeps its producer's layout until a reader wants another."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._primitives: list[_Primitive] = []

    def any_layout(self, shape: Shape) -> Handle:
        """A layout that leaves the choice to the primitive."""
        return self._layout("with_tag", shape, ANY_FORMAT)

    def plain_layout(self, shape: Shape, strides: Shape | None = None) -> Handle:
        """The row-major layout, or that with these `strides`."""
        return self._layout("with_strides", shape, strides and dims(strides))

    def constant(self, array: Array) -> DnnlTensor:
        layout = self.plain_layout(array.shape or (1,))
        return DnnlTensor(array.shape, layout, Backing(array.nbytes, constant=array))

    def buffer(self, position: int, shape: Shape) -> DnnlTensor:
        layout = self.plain_layout(shape or (1,))
        return DnnlTensor(shape, layout, Backing(self._engine.nbytes(layout), buffer=position))

    def reshaped(self, x: DnnlTensor, shape: Shape, strides: Shape | None = None) -> DnnlTensor:
        """The row-major elements of `x`, read under another shape."""
        plain = self._in_layout(x, self.plain_layout(x.shape or (1,)))
        return DnnlTensor(shape, self.plain_layout(shape, strides), plain.backing)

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
        engine = self._engine
        attributes = self._attributes(residual is not None, activation)
        descriptor = self._descriptor(kind, engine.handle, *arguments, attributes)
        tensors = {
            arg: self._in_layout(operand, engine.layout_of(descriptor, arg))
            for arg, operand in operands.items()
            if operand is not None
        }
        result = self._temporary(shape, engine.layout_of(descriptor, Arg.DST))
        if residual is not None:
            self.copy(residual, result)  # the sum is onto what the result already holds
        self._primitives.append(self._primitive(descriptor, {**tensors, Arg.DST: result}))
        return result

    def copy(self, source: DnnlTensor, target: DnnlTensor) -> None:
        self._primitives.append(self._reorder(source, target))

    def finish(self, arena_for: Callable[[int], Array]) -> BoundNetwork:
        """Plan the temporaries' memory, in an arena from `arena_for`, and bind the primitives."""
        primitives = _without_needless_copies(self._primitives)
        blocks = {
            backing: Block(backing.nbytes, ALIGNMENT, first, last)
            for backing, (first, last) in _lifetimes(primitives).items()
            if backing.in_arena
        }
        arena_layout = plan_memory(list(blocks.values()))
        arena = arena_for(arena_layout.nbytes)
        memory = {s: arena[offset:] for s, offset in zip(blocks, arena_layout.offsets, strict=True)}
        return BoundNetwork(self._engine, primitives, memory)

    def _in_layout(self, x: DnnlTensor, layout: Handle) -> DnnlTensor:
        """`x` in a layout, by a reorder if it has another. That of a constant runs now."""
        if self._engine.same_layout(x.layout, layout):
            return x
        target = self._temporary(x.shape, layout)
        if x.backing.constant is None:
            self.copy(x, target)
        else:
            primitive = self._reorder(x, target)
            target.backing.constant = allocate(target.backing.nbytes)
            scratch = primitive.tensors[Arg.SCRATCHPAD].backing
            BoundNetwork(self._engine, [primitive], {scratch: allocate(scratch.nbytes)}).run(())
        return target

    def _reorder(self, source: DnnlTensor, target: DnnlTensor) -> _Primitive:
        handle, attributes = self._engine.handle, self._attributes(False, None)
        sides = (source.layout, handle, target.layout, handle)
        descriptor = self._descriptor("reorder", *sides, attributes)
        is_copy = self._engine.same_layout(source.layout, target.layout)
        return self._primitive(descriptor, {Arg.SRC: source, Arg.DST: target}, is_copy)

    def _primitive(
        self, descriptor: Handle, tensors: dict[Arg, DnnlTensor], is_copy: bool = False
    ) -> _Primitive:
        scratch = self._temporary((), self._engine.layout_of(descriptor, Arg.SCRATCHPAD))
        return _Primitive(descriptor, {**tensors, Arg.SCRATCHPAD: scratch}, is_copy)

    def _temporary(self, shape: Shape, layout: Handle) -> DnnlTensor:
        return DnnlTensor(shape, layout, Backing(self._engine.nbytes(layout)))

    def _layout(self, how: str, shape: Shape, order: object) -> Handle:
        constructor = f"memory_desc_create_{how}"
        return self._engine.make(
            "memory_desc", constructor, len(shape), dims(shape), FLOAT32, order
        )

    def _descriptor(self, kind: str, *arguments: object) -> Handle:
        return self._engine.make("primitive_desc", f"{kind}_primitive_desc_create", *arguments)

    def _attributes(self, sums: bool, activation: Eltwise | None) -> Handle:
        engine = self._engine
        post_ops = engine.make("post_ops", "post_ops_create")
        if sums:
            engine.call("post_ops_append_sum", post_ops, c_float(1), 0, 0)
        if activation:
            engine.call(
                "post_ops_append_eltwise", post_ops, activation.algorithm, *activation.parameters
            )
        attributes = engine.make("primitive_attr", "primitive_attr_create")
        engine.call("primitive_attr_set_post_ops", attributes, post_ops)
        # The library's own scratch memory would tie a primitive to the thread that made it.
        engine.call("primitive_attr_set_scratchpad_mode", attributes, USER_SCRATCHPAD)
        return attributes


class BoundNetwork:
    """Primitives, bound to their memory. A run supplies only the buffers of the region's call."""

    def __init__(
        self, engine: Engine, primitives: Sequence[_Primitive], arena: Mapping[Backing, Array]
    ) -> None:
        self._engine = engine
        self._arena = arena
        self._arrays: list[Array] = []
        """Kept alive, since oneDNN holds only their addresses."""
        self._patches: list[tuple[Handle, int]] = []
        self._calls = [self._call(primitive) for primitive in primitives]

    def run(self, buffers: Sequence[Array]) -> None:
        call = self._engine.call
        for memory, position in self._patches:
            call("memory_set_data_handle", memory, Handle(address_of(buffers[position])))
        for arguments in self._calls:
            call("primitive_execute", *arguments)
        call("stream_wait", self._engine.stream)

    def _call(self, primitive: _Primitive) -> tuple[object, ...]:
        handle = self._engine.make("primitive", "primitive_create", primitive.descriptor)
        rows = [ExecArg(arg, self._memory(tensor)) for arg, tensor in primitive.tensors.items()]
        return handle, self._engine.stream, len(rows), (ExecArg * len(rows))(*rows)

    def _memory(self, tensor: DnnlTensor) -> Handle:
        engine, backing = self._engine, tensor.backing.resolved()
        memory = engine.make("memory", "memory_create", tensor.layout, engine.handle, None)
        if backing.buffer is not None:
            self._patches.append((memory, backing.buffer))
        else:
            self._arrays.append(
                self._arena[backing] if backing.constant is None else backing.constant
            )
            engine.call("memory_set_data_handle", memory, Handle(address_of(self._arrays[-1])))
        return memory


def _without_needless_copies(primitives: Sequence[_Primitive]) -> list[_Primitive]:
    """Drop each copy that is a temporary's last use, and make that in the copy's target instead."""
    spans = _lifetimes(primitives)
    kept = []
    for position, primitive in enumerate(primitives):
        source = primitive.tensors[Arg.SRC].backing
        if primitive.is_copy and source.in_arena and spans[source][1] == position:
            source.successor = primitive.tensors[Arg.DST].backing
        else:
            kept.append(primitive)
    return kept


def _lifetimes(primitives: Sequence[_Primitive]) -> dict[Backing, tuple[int, int]]:
    return lifetimes(
        [t.backing.resolved() for t in primitive.tensors.values()] for primitive in primitives
    )
