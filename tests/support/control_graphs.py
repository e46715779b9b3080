"""Random nests of `if` and `while`, in the IR's text, that hand values on in every way.

Results are picked from all that is in scope, so a body may return a parameter, a constant or one
value twice, and a loop may permute what it carries. Few kernels are distinct, so builds are quick.
"""

import itertools
import random

import numpy as np

FLAGS = ("p", "q")


def control_graph(seed, *, is_open):
    """`main` takes two vectors and two flags. Their length is open, or else 3."""
    return _Writer(random.Random(seed), "n" if is_open else "3").main()


def feeds_for(length):
    x, y = np.arange(length, dtype="f") + 1, np.arange(length, dtype="f") * 10 - 7
    for flags in itertools.product([False, True], repeat=2):
        yield {"x": x, "y": y} | dict(zip(FLAGS, map(np.array, flags), strict=True))


class _Writer:
    def __init__(self, rng, length):
        self.rng, self.length, self.numbers = rng, length, itertools.count()
        self.vector = f"float32[{length}]"
        self.constants = ["@w"] if length == "3" else []
        self.stacks = []

    def name(self):
        return f"%v{next(self.numbers)}"

    def pick(self, values, count):
        return self.rng.choices([*values, *values[-2:], *self.constants], k=count)

    def typed(self, vectors):
        return [f"{name}: {self.vector}" for name in vectors]

    def main(self):
        values = ["%x", "%y"]
        params = [*self.typed(values), "%p: bool[]", "%q: bool[]"]
        lines = self.nodes(values, depth=0)
        results = [*values[-2:], *self.pick(values, 1), *self.stacks]
        body = "\n".join([*lines, f"return {', '.join(results)}"])
        return f"const @w: float32[3] = [5, 6, 7]\nfunc main({', '.join(params)}) {{\n{body}\n}}"

    def nodes(self, values, depth):
        kinds = [self.arithmetic] + [self.branch, self.loop] * (depth < 2)
        count = self.rng.randint(0 if depth else 3, 4)
        return [self.rng.choice(kinds)(values, depth) for _ in range(count)]

    def arithmetic(self, values, depth):
        a, b = self.rng.choices(values, k=2)
        values.append(self.name())
        return f"{values[-1]} = {self.rng.choice([f'Neg({a})', f'Add({a}, {b})'])}"

    def branch(self, values, depth):
        operands, count = self.pick(values, 3), self.rng.randint(1, 3)
        bodies = []
        for label in ("then", "otherwise"):
            inner = [self.name() for _ in operands]
            head = f"body {label}({', '.join(self.typed(inner))}, %p: bool[], %q: bool[]) {{"
            lines = self.nodes(inner, depth + 1)
            bodies += [head, *lines, f"return {', '.join(self.pick(inner, count))}", "}"]
        values += (outputs := [self.name() for _ in range(count)])
        node = f"if(%{self.rng.choice(FLAGS)}, {', '.join(operands)}, %p, %q, binds=[])"
        return "\n".join([f"{', '.join(self.typed(outputs))} = {node}", *bodies])

    def loop(self, values, depth):
        count, trips = self.rng.randint(1, 3), self.rng.choice([0, 1, 2, 3, 4])
        operands = self.pick(values, count + 1)
        inner = [self.name() for _ in operands]
        left, fewer, more, stack, unused = (self.name() for _ in range(5))
        head = (
            f"body trip({left}: int64[], {', '.join(self.typed(inner))}, %p: bool[], %q: bool[]) {{"
        )
        lines = self.nodes(inner, depth + 1)
        lines += [f"{fewer} = Sub({left}, int64(1))", f"{more} = Greater({fewer}, int64(0))"]
        results = [more, fewer, *self.pick(inner, count + 1)]
        values += (carried := [self.name() for _ in range(count)])
        self.stacks += [stack] * (depth == 0)
        outputs = [f"{unused}: int64[]", *self.typed(carried)]
        outputs.append(f"{stack}: float32[{trips}, {self.length}]")
        start = f"bool({'true' if trips else 'false'}), int64({trips})"
        node = f"while({start}, {', '.join(operands)}, %p, %q, carried={count + 1}, binds=[])"
        ending = f"return {', '.join(results)}"
        return "\n".join([f"{', '.join(outputs)} = {node}", head, *lines, ending, "}"])
