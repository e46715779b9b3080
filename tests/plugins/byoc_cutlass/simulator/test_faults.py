"""Each fault is a right kernel with one thing changed."""

import numpy as np
import pytest

from core_ir.errors import ByocError, RunError, UnsupportedError
from support.launching import launch, needs_simulator

pytestmark = needs_simulator

ROTATE = """
extern "C" __global__ void __launch_bounds__(256) rotate(float *x, int n, int by) {
  __shared__ float row[128];
  int i = threadIdx.x;
  if (i < n) row[i] = x[i];
  __syncthreads();
  float moved = row[(i + by) % n];
  __syncthreads();  // second
  row[i] = moved;
  __syncthreads();  // third
  if (i < n) x[i] = row[i];
}
"""
X = np.arange(100, dtype=np.float32)


def rotate(old="", new="", by=1, **description):
    assert old in ROTATE
    description = {"threads": 128, "scalars": [100, by]} | description
    return launch(ROTATE.replace(old, new, 1), "rotate", X, **description)[0]


def test_the_kernel_is_right_as_it_stands():
    np.testing.assert_array_equal(rotate(), np.roll(X, -1))


@pytest.mark.parametrize("by", [1, 64, 99])
def test_a_removed_barrier_is_a_race_whichever_thread_runs_first(by):
    with pytest.raises(RunError, match=r"kernel rotate, in thread \d+ .*shared.*: a race"):
        rotate("__syncthreads();\n  float", "float", by)


def test_a_write_must_wait_for_readers():
    with pytest.raises(RunError, match=r"a race: it writes shared memory .* read with no barrier"):
        rotate("__syncthreads();  // second", "")


@pytest.mark.parametrize(
    ("old", "new", "grid", "message"),
    [
        ("", "", 2, "it reads global memory that another block wrote"),
        ("x[i] = row[i]", "x[i / 2] = row[i]", 1, "it writes global memory that thread 0 wrote"),
    ],
)
def test_a_race_in_global_memory(old, new, grid, message):
    with pytest.raises(RunError, match=f"a race: {message}"):
        rotate(old, new, blocks=grid)


def test_volatile_stores_may_meet():
    assert rotate("x[i] = row[i]", "*(volatile float *)x = row[i]")[0] in X


def test_a_warp_s_barrier_orders_that_warp_alone():
    source = ROTATE.replace("__syncthreads", "__syncwarp")
    (rotated,) = launch(source, "rotate", X[:32], scalars=[32, 1])
    np.testing.assert_array_equal(rotated, np.roll(X[:32], -1))
    with pytest.raises(RunError, match="a race"):
        launch(source, "rotate", X, threads=128, scalars=[100, 1])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("if (i < n) row", "row", r"thread 100 .* reads 4 bytes at 400 in buffer 0, which has 400"),
        ("if (i < n) x", "x", r"out of bounds: it writes 4 bytes at 400 in buffer 0"),
        ("= x[i]", "= x[i - 1]", r"out of bounds: it reads 4 bytes at -4 in buffer 0"),
        ("row[128]", "row[127]", r"out of bounds: it writes 4 bytes at 508 in shared memory"),
    ],
)
def test_a_removed_bounds_guard(old, new, message):
    with pytest.raises(RunError, match=message):
        rotate(old, new)


def test_a_misaligned_access():
    with pytest.raises(
        RunError, match=r"misaligned: it writes 16 bytes .* 4 past a multiple of 16"
    ):
        rotate("if (i < n) x[i] = row[i]", "if (i == 1) *(float4 *)(x + i) = *(float4 *)row")


@pytest.mark.parametrize(
    ("barrier", "message"),
    [
        ("if (i < 16) __syncthreads();", "thread 16 has exited"),
        ("if (i < 64) __syncthreads();", "thread 64 has exited"),
        (
            'if (i < 64) asm volatile("bar.sync 0;"); else asm volatile("bar.sync 1;");',
            "thread 64 waits at another",
        ),
    ],
)
def test_a_divergent_barrier(barrier, message):
    with pytest.raises(RunError, match=f"a divergent barrier: it waits here, and {message}"):
        rotate("__syncthreads();  // third", barrier)


def test_a_shuffle_that_some_of_its_members_never_reach():
    with pytest.raises(RunError, match=r"shfl.*divergent: .* only 0000ffff come"):
        rotate("row[i] = moved", "row[i] = i < 16 ? __shfl_xor_sync(~0u, moved, 1) : moved")


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ({"threads": 512}, "its block has 512 threads, and the limit is 256"),
        ({"shared_bytes": 163 * 1024}, "it needs 167424 bytes of shared memory, and sm_80 has"),
        ({"shared_bytes": 101_000, "arch": "sm_86"}, ".* sm_86 has 101376"),
    ],
)
def test_a_launch_beyond_the_limits(description, message):
    with pytest.raises(ByocError, match=f"beyond the limits: {message}"):
        rotate(**description)


@pytest.mark.parametrize(
    ("scalars", "message"),
    [
        ([100, 1, 0], "takes 3 parameters, and has 4"),
        ([100, 2**32], "of 4 bytes, and has 4294967296"),
    ],
)
def test_parameters_that_the_kernel_does_not_take(scalars, message):
    with pytest.raises(RunError, match=message):
        rotate(scalars=scalars, scalar_limits=(2**40,) * len(scalars))


@pytest.mark.parametrize(
    ("statement", "name"),
    [
        ("atomicAdd(x, moved)", "atom.global.add.f32"),
        ('asm("cvt.rn.relu.f16.f32 %0, %1;" : "=h"(*(short *)x) : "f"(moved))', "cvt.rn.relu"),
    ],
)
def test_an_unknown_instruction_or_modifier_is_refused_by_name(statement, name):
    with pytest.raises(UnsupportedError, match=f"the simulator lacks the instruction {name}"):
        rotate("row[i] = moved", statement)


COPY = r"""
extern "C" __global__ void copy(float *x) {
  __shared__ __align__(16) float row[4];
  unsigned target = __cvta_generic_to_shared(row);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, 8;" :: "r"(target), "l"(x) : "memory");
  asm volatile("cp.async.commit_group; cp.async.wait_group PENDING;" ::: "memory");
  for (int i = 0; i < 4; ++i) x[i] = row[i];
}
"""


@pytest.mark.parametrize(("pending", "expected"), [("0", [1, 1, 0, 0]), ("1", [np.nan] * 4)])
def test_an_asynchronous_copy_lands_only_when_it_is_waited_for(pending, expected):
    (x,) = launch(COPY.replace("PENDING", pending), "copy", np.ones(4, np.float32), threads=1)
    np.testing.assert_array_equal(x, expected)
