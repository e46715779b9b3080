"""Each pass of the host/device split, on a device so small that its output can be read."""

from contextlib import contextmanager
from textwrap import dedent

import pytest

from core_ir.dim import Symbol
from core_ir.errors import OptionError, PluginError, UnsupportedError
from core_ir.expr import as_expr
from core_ir.loops import device
from core_ir.loops.analysis import sizes_in
from core_ir.loops.builder import LoopBuilder
from core_ir.loops.ir import Allocate, Buffer, Combine, Kernel, Load, Store
from core_ir.loops.text import kernel_text
from core_ir.types import DType

SMALL = device.Geometry(warp=4, threads=8, shared_bytes=64)
x, y, tile = (Buffer(name, DType.FLOAT32) for name in ("x", "y", "tile"))
n = Symbol("n").dim


class Loops(LoopBuilder):
    @property
    def kernel(self):
        return Kernel((y, x), sizes_in(self.body), self.body)

    def copy(self, target, source, extent, offset=lambda i: i):
        with self.tasks(extent) as i:
            self.emit(Store(target, i, load(source, offset(i))))

    @contextmanager
    def with_tile(self):
        with self.tasks(2):
            self.emit(Allocate(tile, 8))
            yield


def load(buffer, offset):
    return Load(buffer.dtype, buffer, offset)


def copy(extent):
    loops = Loops()
    loops.copy(y, x, extent)
    return loops.kernel


def row_sums(rows, length):
    loops = Loops()
    with loops.tasks(rows) as row:
        total = loops.variable(as_expr(0, x.dtype))
        with loops.tasks(length) as i:
            loops.assign(total, total + load(x, row * length + i))
        loops.emit(Combine(total, "add"))
        loops.emit(Store(y, row, total))
    return loops.kernel


def bound(kernel):
    return device.bind_loops(kernel, SMALL)


def lowered(kernel):
    (result,) = device.to_host_and_device({"k": kernel}, SMALL).device.values()
    return result


def assert_reads(kernel, body):
    assert dedent(kernel_text("k", kernel).partition("\n")[2]).strip() == dedent(body).strip()


def outline(kernel):
    """Its serial loops, barriers and stores, by their first words."""
    lines = [line.strip() for line in kernel_text("k", kernel).splitlines()]
    kept = (line for line in lines if line.startswith(("for ", "barrier", "tile[", "y[")))
    return " ".join(line.replace("[", " ").split()[0] for line in kept)


def test_an_element_goes_to_a_thread_with_a_guard_only_if_needed():
    assert_reads(
        bound(copy(n)),
        """
        grid block < ((n + 7) // 8), thread < 8, teams of 1:
          if (8*block + thread) < n:
            index i0 = 8*block + thread
            y[i0] = x[i0]
        """,
    )
    assert "if" not in kernel_text("k", bound(copy(16)))


def test_a_short_row_goes_to_a_warp_whose_first_thread_stores():
    assert_reads(
        bound(row_sums(3, 7)),
        """
        grid block < 2, thread < 8, teams of 4:
          if (2*block + (thread // 4)) < 3:
            index i0 = 2*block + (thread // 4)
            var v1 = 0.0
            parallel i2_turn < 2:
              if (4*i2_turn + thread - 4*(thread // 4)) < 7:
                index i2 = 4*i2_turn + thread - 4*(thread // 4)
                v1 = v1 + x[7*i0 + i2]
            combine v1 by add
            if (thread - 4*(thread // 4)) == 0:
              y[i0] = v1
        """,
    )


@pytest.mark.parametrize(
    ("rows", "length", "team"), [(99, 8, 4), (99, 9, 8), (n, 9, 8), (n, n, 4), (1, n, 8)]
)
def test_the_size_of_a_team(rows, length, team):
    assert bound(row_sums(rows, length)).body[0].team == team


def test_a_warp_reduces_without_memory():
    text = kernel_text("k", lowered(row_sums(3, 7)))
    assert "      v1 = v1 + exchange(v1, 2)\n      v1 = v1 + exchange(v1, 1)\n" in text
    assert not any(word in text for word in ("combine", "shared", "barrier"))


def test_a_block_reduces_by_warps_and_then_between_them():
    assert_reads(
        lowered(row_sums(n, 16)),
        """
        grid block < n, thread < 8, teams of 8, sharing 8 bytes:
          index i0 = block
          var v1 = 0.0
          parallel i2_turn < 2:
            index i2 = 8*i2_turn + thread
            v1 = v1 + x[16*i0 + i2]
          v1 = v1 + exchange(v1, 2)
          v1 = v1 + exchange(v1, 1)
          shared totals0: float32[2] at 0
          if (thread - 4*(thread // 4)) == 0:
            totals0[(thread // 4)] = v1
          barrier
          v1 = totals0[thread - 2*(thread // 2)]
          v1 = v1 + exchange(v1, 1)
          if thread == 0:
            y[i0] = v1
        """,
    )


def sharing(*allocations):
    loops = Loops()
    with loops.tasks(1):
        for allocation in allocations:
            loops.emit(allocation)
        loops.copy(y, x, 8)
    return device.merge_shared(bound(loops.kernel), SMALL)


def test_shared_buffers_are_aligned_in_one_allocation():
    flags, wide = Buffer("flags", DType.BOOL), Buffer("wide", DType.INT64)
    text = kernel_text("k", sharing(Allocate(flags, 3), Allocate(tile, 2), Allocate(wide, 1)))
    assert "sharing 24 bytes" in text
    assert [line.strip() for line in text.splitlines() if "shared" in line] == [
        "shared flags: bool[3] at 0",
        "shared tile: float32[2] at 4",
        "shared wide: int64[1] at 16",
    ]


def test_too_much_shared_memory_is_refused():
    with pytest.raises(UnsupportedError, match="68 bytes of shared memory, and may have 64"):
        sharing(Allocate(tile, 17))


def test_a_barrier_parts_a_write_from_any_other_use_but_not_two_reads():
    loops = Loops()
    with loops.with_tile():
        for target, source in [(tile, x), (y, tile), (y, tile), (tile, x), (tile, x)]:
            loops.copy(target, source, 8, lambda i: 7 - i)
    kernel = lowered(loops.kernel)
    assert outline(kernel) == "tile barrier y y barrier tile barrier tile"
    assert outline(device.insert_barriers(kernel)) == outline(kernel)


def test_a_loop_waits_for_its_last_iteration_to_finish_reading():
    loops = Loops()
    with loops.with_tile(), loops.loop(n):
        loops.copy(tile, x, 8)
        loops.copy(y, tile, 8, lambda i: 7 - i)
    assert outline(lowered(loops.kernel)) == "for barrier tile barrier y"


def test_a_barrier_that_data_could_skip_is_refused():
    loops = Loops()
    with loops.with_tile(), loops.when(load(x, 0) > 0):
        loops.copy(tile, x, 8)
        loops.copy(y, tile, 8, lambda i: 7 - i)
    with pytest.raises(UnsupportedError, match="tile needs a barrier in code that only some"):
        lowered(loops.kernel)


@pytest.mark.parametrize(("target", "message"), [(y, "writes y"), (tile, "reads x")])
def test_host_code_may_not_touch_device_memory(target, message):
    loops = Loops()
    loops.emit(Allocate(tile, 4))
    with loops.loop(4) as i:
        loops.emit(Store(target, i, load(x, i)))
    with pytest.raises(PluginError, match=f"host code of k {message}, which is in the device's"):
        lowered(loops.kernel)


def test_without_shuffles_a_row_is_a_block_that_reduces_in_shared_memory():
    geometry = device.Geometry(warp=1, threads=8, shared_bytes=64)
    (kernel,) = device.to_host_and_device({"k": row_sums(3, 4)}, geometry).device.values()
    assert_reads(
        kernel,
        """
        grid block < 3, thread < 4, teams of 4, sharing 32 bytes:
          index i0 = block
          var v1 = 0.0
          parallel i2_turn < 1:
            index i2 = 4*i2_turn + thread
            v1 = v1 + x[4*i0 + i2]
          shared totals0: float32[4] at 0
          shared totals1: float32[4] at 16
          totals0[thread] = v1
          barrier
          v1 = v1 + totals0[thread - 4*((thread + 2) // 4) + 2]
          totals1[thread] = v1
          barrier
          v1 = v1 + totals1[thread - 4*((thread + 1) // 4) + 1]
          if thread == 0:
            y[i0] = v1
        """,
    )


def test_device_code_may_not_touch_host_memory():
    loops = Loops()
    loops.emit(Allocate(tile, 4))
    loops.copy(y, tile, 4)
    with pytest.raises(PluginError, match="device code of k uses tile, which is the host's"):
        lowered(loops.kernel)


def test_the_host_launches_each_grid_that_does_something():
    loops = Loops()
    loops.copy(y, x, n)
    loops.copy(y, x, 0)
    with loops.tasks(5) as i:
        loops.let(load(x, i))
    modules = device.to_host_and_device({"a": loops.kernel, "b": row_sums(3, 16)}, SMALL)
    assert_reads(modules.host["a"], "launch a_grid0 on ((n + 7) // 8) blocks of 8")
    assert_reads(modules.host["b"], "launch b_grid0 on 3 blocks of 8, sharing 8 bytes")
    assert list(modules.device) == ["a_grid0", "b_grid0"]
    text = kernel_text("a_grid0", modules.device["a_grid0"])
    assert text.startswith("kernel a_grid0(y: float32, x: float32, n):\n  grid ")


@pytest.mark.parametrize(("warp", "threads"), [(3, 9), (8, 4), (4, 32), (1, 6)])
def test_a_geometry_that_shuffles_cannot_serve_is_refused(warp, threads):
    with pytest.raises(OptionError, match="powers of two"):
        device.Geometry(warp, threads)
