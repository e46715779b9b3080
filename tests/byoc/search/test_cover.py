import math

from hypothesis import given, settings
from hypothesis import strategies as st

from byoc.search.pieces import Edge, cheapest_cover

EDGES = st.lists(st.builds(Edge, st.integers(1, 63), st.just("t"), st.integers(0, 9)), max_size=14)


def least_cost(left, edges):
    fitting = [edge for edge in edges if edge.piece & left == edge.piece]
    costs = (e.cost + least_cost(left - e.piece, fitting[i + 1 :]) for i, e in enumerate(fitting))
    return min(costs, default=math.inf) if left else 0


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.integers(0, 63), EDGES)
def test_no_cover_is_cheaper(whole, edges):
    cover = cheapest_cover(whole, edges)
    if cover is None:
        assert least_cost(whole, edges) == math.inf
    else:
        assert sum(edge.piece for edge in cover) == whole
        assert sum(edge.cost for edge in cover) == least_cost(whole, edges)


def test_pieces_with_gaps_cannot_make_it_take_exponential_time():
    """Each subset of the pairs is a state."""
    singles = [Edge(1 << i, "host", 1) for i in range(200)]
    pairs = [Edge(1 << i | 1 << i + 100, "npu", 0.5) for i in range(100)]
    assert cheapest_cover((1 << 200) - 1, singles + pairs) == pairs
