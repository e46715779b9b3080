from core_ir.dim import Symbol, evaluate, symbol
from core_ir.expr import as_expr
from core_ir.loops.analysis import statements_run
from core_ir.loops.builder import LoopBuilder
from core_ir.loops.ir import Fail

N = symbol("n")


def test_it_counts_the_branch_that_the_sizes_take():
    b = LoopBuilder()
    is_few = b.let(as_expr(N) <= 2)
    with b.when(is_few), b.loop(N) as row, b.when(as_expr(row) > 0):
        b.emit(Fail("few"))
    with b.when(~is_few), b.loop(100):
        b.emit(Fail("many"))
    counts = [evaluate(statements_run(b.body), {Symbol("n"): n}) for n in range(5)]
    assert counts == [1, 2, 3, 101, 101]


def test_a_loop_up_to_an_open_index_has_no_bound():
    b = LoopBuilder()
    with b.loop(N) as row, b.loop(row):
        b.emit(Fail("triangle"))
    assert statements_run(b.body) is None
