import itertools
import random
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from json_runtime.memory.planner import Block, peak_bytes, plan_memory, restack, stacking_of

blocks = st.builds(
    lambda nbytes, alignment, first, length: Block(nbytes, alignment, first, first + length),
    st.integers(0, 1000),
    st.sampled_from([1, 4, 64, 256]),
    st.integers(0, 20),
    st.integers(0, 12),
)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(blocks, max_size=25), st.integers(0, 1000))
def test_blocks_that_are_alive_together_never_overlap(blocks, change):
    plan = plan_memory(blocks)
    assert_sound(blocks, plan)
    resized = [replace(block, nbytes=block.nbytes ^ change) for block in blocks]
    assert_sound(resized, restack(resized, stacking_of(blocks, plan)))


def assert_sound(blocks, plan):
    placed = list(zip(blocks, plan.offsets, strict=True))
    assert all(at % b.alignment == 0 and at + b.nbytes <= plan.nbytes for b, at in placed)
    for (a, a_at), (b, b_at) in itertools.combinations(placed, 2):
        if a.nbytes and b.nbytes and a.first <= b.last and b.first <= a.last:
            assert a_at + a.nbytes <= b_at or b_at + b.nbytes <= a_at


def test_the_peak_is_the_largest_sum_of_live_bytes():
    assert peak_bytes([Block(64, 64, 0, 1), Block(128, 64, 1, 2), Block(100, 64, 2, 2)]) == 256
    assert peak_bytes([]) == 0


def test_networks_of_mixed_sizes_come_close_to_the_peak():
    rng = random.Random(0)
    for _ in range(20):
        lifetimes = [rng.choice([1, 1, 1, 1, 2, 3, 8]) for _ in range(80)]
        network = [Block(64 * rng.randint(1, 99), 64, i, i + n) for i, n in enumerate(lifetimes)]
        assert plan_memory(network).nbytes <= 1.05 * peak_bytes(network)


def test_a_plan_for_sizes_that_all_grew_alike_is_as_tight():
    rng = random.Random(0)
    small = [Block(64 * rng.randint(1, 99), 64, i, i + rng.randint(1, 5)) for i in range(80)]
    large = [replace(block, nbytes=block.nbytes * 7) for block in small]
    plan = plan_memory(small)
    assert restack(large, stacking_of(small, plan)).nbytes == plan.nbytes * 7


def test_a_long_chain_takes_two_blocks():
    assert plan_memory([Block(64, 64, i, i + 1) for i in range(10_000)]).nbytes == 128


def test_many_blocks_alive_at_once_leave_no_gap():
    assert plan_memory([Block(64, 64, i, 5000) for i in range(5000)]).nbytes == 64 * 5000
