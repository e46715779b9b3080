"""Reading RNN, GRU and LSTM: the cells that take one step, and the loop over the steps.

The inputs of all steps are multiplied by their weights at once. Only the product with the state is
left to the steps, which are the body of a `while` unless they are few.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from core_ir.builder import Builder
from core_ir.control import while_node
from core_ir.dim import Dim
from core_ir.graph import Function, Value
from core_ir.ops._checks import require, require_choice, require_kind, require_shape
from core_ir.ops._common import converted, counting, cut, integer, reshaped, widened_float
from core_ir.spelling import Results, Use, flag, reads
from core_ir.types import DType, Shape, TensorType

Activation = Callable[[Builder, Value], Value]

_PARAMETERS: dict[str, dict[str, float]] = {
    **{name: {} for name in ("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus")},
    "LeakyRelu": {"alpha": 0.01},
    "ThresholdedRelu": {"alpha": 1.0},
    "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "Affine": {"alpha": 1.0, "beta": 0.0},
    "ScaledTanh": {"alpha": 1.0, "beta": 1.0},
}
_BY_LOWER_CASE = {name.lower(): name for name in _PARAMETERS}
STEPS_PER_TRIP = 8
"""A trip of a loop costs the executor more than a small step does. Fewer steps than two trips take
need no loop, and hence suit every executor and exported C."""
_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
Step = Callable[[Builder, Value, Sequence[Value]], list[Value]]
"""Gives the next states and then the output, from the number of the step and the states."""


class Cell:
    """One step of the plain RNN, for one direction. GRU's and LSTM's derive from it.

    `r` is [hidden, gates * hidden], and `bias` is W's and then R's.
    """

    gates: ClassVar = 1
    states: ClassVar = 1
    default_activations: ClassVar[tuple[str, ...]] = ("Tanh",)

    def __init__(
        self,
        b: Builder,
        r: Value,
        bias: Value | None,
        peepholes: Value | None,
        activations: Sequence[Activation],
        clip: float | None = None,
        **flags: int,
    ) -> None:
        self.r, self.activations, self.clip, self.flags = r, activations, clip, flags
        self.biases = _pieces(b, bias, 2) if bias else ()
        self.peepholes = _pieces(b, peepholes, 3) if peepholes else ()

    def with_bias(self, b: Builder, projected: Value) -> Value:
        """Add all the biases that can be added before the steps."""
        return b.add("Add", projected, b.add("Add", *self.biases)) if self.biases else projected

    def step(self, b: Builder, x: Value, *states: Value) -> list[Value]:
        """The next states. `x` is the input's share of the gates."""
        return [self._gate(b, 0, b.add("Add", x, b.add("MatMul", states[0], self.r)))]

    def _gate(self, b: Builder, activation: int, x: Value) -> Value:
        """Clip `x` if the op asks for that, and apply the activation of this number."""
        if self.clip is not None:
            x = b.add("Clip", x, b.scalar(-self.clip, x.dtype), b.scalar(self.clip, x.dtype))
        return self.activations[activation](b, x)


class _Gru(Cell):
    gates: ClassVar = 3
    default_activations: ClassVar = ("Sigmoid", "Tanh")

    def with_bias(self, b: Builder, projected: Value) -> Value:
        if self.biases and self.flags["linear_before_reset"]:
            return b.add("Add", projected, self.biases[0])
        return super().with_bias(b, projected)

    def step(self, b: Builder, x: Value, *states: Value) -> list[Value]:
        (h,), (*x_gates, x_candidate) = states, _pieces(b, x, 3)
        hidden, resets_late = h.shape[1], self.flags["linear_before_reset"]
        recurrent = b.add("MatMul", h, self.r if resets_late else cut(b, self.r, 1, 0, 2 * hidden))
        if resets_late and self.biases:
            recurrent = b.add("Add", recurrent, self.biases[1])
        h_parts = _pieces(b, recurrent, 3 if resets_late else 2)
        update, reset = (
            self._gate(b, 0, b.add("Add", *pair)) for pair in zip(x_gates, h_parts, strict=False)
        )
        if resets_late:
            recalled = b.add("Mul", reset, h_parts[2])
        else:
            r_candidate = cut(b, self.r, 1, 2 * hidden, 3 * hidden)
            recalled = b.add("MatMul", b.add("Mul", reset, h), r_candidate)
        candidate = self._gate(b, 1, b.add("Add", x_candidate, recalled))
        return [_blend(b, _complement(b, update), candidate, update, h)]


class _Lstm(Cell):
    gates: ClassVar = 4
    states: ClassVar = 2
    default_activations: ClassVar = ("Sigmoid", "Tanh", "Tanh")

    def step(self, b: Builder, x: Value, *states: Value) -> list[Value]:
        h, c = states
        *sums, candidate = _pieces(b, b.add("Add", x, b.add("MatMul", h, self.r)), 4)

        def gate(number: int, cell: Value) -> Value:
            """The input, output or forget gate, which is ONNX's order, with its peephole."""
            total = sums[number]
            if self.peepholes:
                total = b.add("Add", total, b.add("Mul", self.peepholes[number], cell))
            return self._gate(b, 0, total)

        admit = gate(0, c)
        keep = _complement(b, admit) if self.flags["input_forget"] else gate(2, c)
        c = _blend(b, keep, c, admit, self._gate(b, 1, candidate))
        return [b.add("Mul", gate(1, c), self.activations[2](b, c)), c]


CELLS: Mapping[str, type[Cell]] = {"RNN": Cell, "GRU": _Gru, "LSTM": _Lstm}


def activations_of(
    kind: type[Cell],
    directions: int,
    names: Sequence[str],
    alphas: Sequence[float],
    betas: Sequence[float],
) -> list[list[Activation]]:
    """The activation functions of each direction. Only one that uses an alpha or beta takes one."""
    each = len(kind.default_activations)
    names = names or kind.default_activations * directions
    counts = {each * directions, 2} if kind is Cell else {each * directions}  # RNN's default has 2
    require(len(names) in counts, f"it needs {each * directions} activations, not {len(names)}")
    given = {"alpha": iter(alphas), "beta": iter(betas)}
    functions: list[Activation] = []
    for name in (_BY_LOWER_CASE.get(name.lower(), name) for name in names):
        require_choice("an activation", name, _PARAMETERS)
        values = {key: next(given[key], default) for key, default in _PARAMETERS[name].items()}
        functions.append(partial(_activate, name, values))
    return [functions[number * each :][:each] for number in range(directions)]


def _activate(name: str, values: Mapping[str, float], b: Builder, x: Value) -> Value:
    if name not in ("Affine", "ScaledTanh"):
        return b.add(name, x, **values)
    alpha, beta = (b.scalar(values[key], x.dtype) for key in ("alpha", "beta"))
    if name == "Affine":
        return b.add("Add", b.add("Mul", x, alpha), beta)
    return b.add("Mul", b.add("Tanh", b.add("Mul", x, beta)), alpha)


def _pieces(b: Builder, x: Value, count: int) -> Sequence[Value]:
    """Split the last axis into equal parts."""
    return b.node(
        "Split", [x], {"axis": x.rank - 1, "split": (x.shape[-1] // count,) * count}
    ).outputs


def _complement(b: Builder, gate: Value) -> Value:
    return b.add("Sub", b.scalar(1, gate.dtype), gate)


def _blend(b: Builder, gate: Value, x: Value, other_gate: Value, other: Value) -> Value:
    """`gate * x + other_gate * other`."""
    return b.add("Add", b.add("Mul", gate, x), b.add("Mul", other_gate, other))


@reads(*CELLS)
def _read_recurrent(
    use: Use,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    *,
    direction: str,
    layout: int = 0,
    hidden_size: int | None = None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    **options: Any,
) -> Results:
    """MatMuls and activations, for each direction. They are in a loop unless the length is fixed
    and under 16. A target can also [take it whole](onnx.md#taking-a-function-whole)."""
    require_kind("f", x, w, r, bias, initial_h, initial_c, peepholes)
    require_choice("direction", direction, _DIRECTIONS)
    require(x.rank == r.rank == 3, f"X and R need three axes, but are {x.type} and {r.type}")
    b, kind, count = use.builder, CELLS[use.op], len(_DIRECTIONS[direction])
    is_batch_first = flag("layout", layout)

    def time_first(value: Value) -> Value:
        return b.add("Transpose", value, perm=(1, 0, 2)) if is_batch_first else value

    inputs = time_first(widened_float(b, x))
    length, batch, width = inputs.shape
    hidden = r.shape[2] if hidden_size is None else hidden_size
    functions = activations_of(kind, count, activations, activation_alpha, activation_beta)
    live = None
    if lengths:
        lengths = reshaped(b, converted(b, lengths, DType.INT64), (batch, 1))
        live = b.add("Less", counting(b, length, 3), lengths)

    def one_direction(number: int, is_reversed: bool) -> list[Value]:
        def own(name: str, given: Value | None, *shape: Dim) -> Value | None:
            return given and _share(b, name, given, number, (count, *shape))

        def in_order(rows: Value) -> Value:
            return cut(b, rows, 0, length - 1, -1, -1) if is_reversed else rows

        gates = kind.gates * hidden
        weights = [_share(b, "W", w, number, (count, gates, width))]
        weights.append(_share(b, "R", r, number, (count, gates, hidden)))
        w_t, r_t = (b.add("Transpose", matrix, perm=(1, 0)) for matrix in weights)
        extras = own("B", bias, 2 * gates), own("P", peepholes, 3 * hidden)
        cell = kind(b, r_t, *extras, functions[number], **options)
        projected = in_order(cell.with_bias(b, b.add("MatMul", inputs, w_t)))
        states = [
            own(name, given and time_first(given), batch, hidden)
            or b.add("ConstantOfShape", shape=(batch, hidden), value=0.0, dtype=inputs.dtype)
            for name, given in [("initial_h", initial_h), ("initial_c", initial_c)][: kind.states]
        ]
        step = _step(cell, projected, live and in_order(live))
        *states, outputs = _scan(use, step, states, length)
        if lengths:  # as in onnxruntime, an empty sequence has no state
            states = [_or_zero(b, b.add("Greater", lengths, integer(b, 0)), s) for s in states]
        return [in_order(outputs), *states]

    def joined(parts: Sequence[Value]) -> Value:
        axis = parts[0].rank - 2
        parts = [b.add("Unsqueeze", part, axes=(axis,)) for part in parts]
        whole = b.add("Concat", *parts, axis=axis) if count > 1 else parts[0]
        if is_batch_first:
            whole = b.add("Transpose", whole, perm=(2, 0, 1, 3) if axis else (1, 0, 2))
        return converted(b, whole, x.dtype)

    results = [one_direction(*pair) for pair in enumerate(_DIRECTIONS[direction])]
    return [joined(parts) for parts in zip(*results, strict=True)]


def _share(b: Builder, name: str, x: Value, direction: int, shape: Shape) -> Value:
    """One direction's part of an operand, which must have this shape."""
    require_shape(x, shape, name)
    part = cut(b, reshaped(b, x, shape), 0, direction, direction + 1)
    return widened_float(b, reshaped(b, part, shape[1:]))


def _step(cell: Cell, projected: Value, live: Value | None) -> Step:
    """A cell's step, which holds the states and gives zeros once a sequence is not `live`."""

    def step(b: Builder, number: Value, states: Sequence[Value]) -> list[Value]:
        following = cell.step(b, b.add("Gather", projected, number), *states)
        if live is None:
            return [*following, following[0]]
        is_live = b.add("Gather", live, number)
        held = [b.add("Where", is_live, *pair) for pair in zip(following, states, strict=True)]
        return [*held, _or_zero(b, is_live, following[0])]

    return step


def _or_zero(b: Builder, condition: Value, x: Value) -> Value:
    return b.add("Where", condition, x, b.scalar(0, x.dtype))


def _scan(use: Use, step: Step, states: Sequence[Value], length: Dim) -> Sequence[Value]:
    """Take all the steps. Returns the last states, and then the outputs of all steps."""
    b, carried, outputs = use.builder, [integer(use.builder, 0), *states], []
    trips, rest = length // STEPS_PER_TRIP, length % STEPS_PER_TRIP
    if trips == 1 and isinstance(length, int):
        trips, rest = 0, length
    if trips != 0 or rest == 0:
        *carried, rows = _loop(use, step, carried, trips, STEPS_PER_TRIP, length - rest)
        outputs.append(rows)
    if rest != 0:
        if isinstance(rest, int):
            *carried, rows = _unrolled(b, step, carried, rest)
        else:
            *carried, rows = _loop(use, step, carried, rest, 1, length)
        outputs.append(rows)
    return [*carried[1:], b.add("Concat", *outputs, axis=0)]


def _unrolled(b: Builder, step: Step, carried: Sequence[Value], count: int) -> list[Value]:
    """Take `count` steps with no loop. Returns the next values of `carried`, then the outputs.

    `carried` is the number of the first step, and the states.
    """
    (number, *states), rows = carried, []
    for _ in range(count):
        *states, output = step(b, number, states)
        rows.append(b.add("Unsqueeze", output, axes=(0,)))
        number = b.add("Add", number, integer(b, 1))
    return [number, *states, b.add("Concat", *rows, axis=0)]


def _loop(
    use: Use, step: Step, carried: Sequence[Value], trips: Dim, per_trip: int, end: Dim
) -> list[Value]:
    """As `_unrolled`, but in a `while` that runs up to the step numbered `end`."""
    b, limit = use.builder, integer(use.builder, end)
    labels = ["_step", *["_state"] * (len(carried) - 1)]

    def body_for(types: Sequence[TensorType]) -> Function:
        inner, params = Builder(b.origins), list(map(Value, labels, types))
        results = _unrolled(inner, step, params, per_trip)
        return inner.function("steps", params, [inner.add("Less", results[0], limit), *results])

    loop = while_node(
        b.add("Less", carried[0], limit),
        carried,
        body_for,
        lambda _: trips,
        [*labels, "_outputs"],
        lambda position, _: use.new_size(position),
    )
    b.nodes.append(replace(loop, origins=b.origins))
    *finals, stack = loop.outputs
    return [*finals, reshaped(b, stack, (trips * per_trip, *stack.shape[2:]))]
