from itertools import combinations, groupby

from hypothesis import given, settings
from hypothesis import strategies as st

from byoc.placement.merge import merge
from core_ir.graph import MAIN, Function, IRModule, Node, Value
from core_ir.types import DType, TensorType
from support.passes import assert_becomes, assert_untouched, main

X = "%x: float32[2]"


def test_neighbours_and_independent_nodes_of_one_target_come_together():
    lines = {
        "a": "%a: float32[2] = Neg(%x) on npu",
        "h": "%h: float32[2] = Tanh(%x) on host",
        "b": "%b: float32[2] = Abs(%x) on npu",
        "y": "%y: float32[2] = Add(%a, %h) on npu",
    }
    before, after = (
        main(X, "\n".join(map(lines.get, order)), "%y, %b") for order in ("ahby", "haby")
    )
    assert_becomes(merge, before, after)


def test_neighbours_that_are_also_joined_through_the_host_stay_apart():
    nodes = """
    %a: float32[2] = Neg(%x) on npu
    %h: float32[2] = Tanh(%a) on host
    %y: float32[2] = Add(%a, %h) on npu
    """
    assert_untouched(merge, main(X, nodes))


def module_of(rows):
    """Each row is a target and the positions of its operands, where 0 is the input."""
    values, nodes = [Value("x", TensorType(DType.FLOAT32, ()))], []
    for target, operands in rows:
        inputs = tuple(values[position % len(values)] for position in operands)
        values.append(Value("v", values[0].type))
        nodes.append(Node("Sum", inputs, (values[-1],), target=target))
    return IRModule({MAIN: Function(MAIN, (values[0],), tuple(nodes), (values[-1],))})


def runs_of(function):
    return [list(run) for _, run in groupby(function.nodes, key=lambda node: node.target)]


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(st.sampled_from("abcd"), st.lists(st.integers(0, 30), min_size=1, max_size=3)),
        max_size=24,
    )
)
def test_the_order_is_valid_and_no_two_runs_could_be_joined(rows):
    module = module_of(rows)
    merged = merge(module).main
    assert sorted(map(id, merged.nodes)) == sorted(map(id, module.main.nodes))
    runs = runs_of(merged)
    run_of, ancestors = {merged.params[0]: None}, [set() for _ in runs]
    for i, run in enumerate(runs):
        for node in run:
            for source in {run_of[operand] for operand in node.operands} - {None, i}:
                ancestors[i] |= {source} | ancestors[source]
            run_of[node.output] = i
    for first, second in combinations(range(len(runs)), 2):
        if runs[first][0].target == runs[second][0].target:
            assert any(first in ancestors[between] for between in ancestors[second])


def test_long_chains_ladders_and_alternations():
    count = 6000
    chain = [("a", [i]) for i in range(count)]
    alternating = [("ab"[i % 2], [i]) for i in range(count)]
    ladder = [
        row for i in range(0, count, 3) for row in (("a", [i]), ("b", [i]), ("a", [i + 1, i + 2]))
    ]
    regions = [len(runs_of(merge(module_of(rows)).main)) for rows in (chain, alternating, ladder)]
    assert regions == [1, count, 2 * count // 3]
