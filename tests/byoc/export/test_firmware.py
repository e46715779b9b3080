"""What firmware needs around an exported model: scales, a section, hooks and a CMake file."""

import numpy as np
import pytest

import byoc
from byoc.codegen.c import Call, Library, to_c_calls
from core_ir.evaluate import evaluate
from support.backends import only, registered
from support.byte_layers import random_layers
from support.c import STRICT
from support.library import needs_tools, output_of
from support.onnx_cases import parse_onnx
from support.quantised import Qdq, residual_network


def export(model, folder, *targets, **options):
    return byoc.export_c(model, folder, targets, name="net", **options).metadata


def printed_by(folder, source, *flags):
    (folder / "main.c").write_text(f'#include <stdio.h>\n#include "net.h"\n{source}\n')
    output_of("cc", *STRICT, *flags, *folder.glob("*.c"), "-lm", "-o", folder / "run")
    return output_of(folder / "run").split()


def scales_in(tensors):
    return [(x["scale"], x["zero_point"]) if "scale" in x else None for x in tensors]


def test_the_header_and_the_json_have_the_scales(tmp_path):
    metadata = export(residual_network()[0], tmp_path)
    wanted = [(float(np.float32(0.02)), -5), (1 / 256, -128)]
    assert scales_in(metadata["inputs"] + metadata["outputs"]) == wanted
    main = """int main(void) {
        printf("%.17g %d ", NET_INPUT0_SCALE, NET_INPUT0_ZERO_POINT);
        printf("%.17g %d", NET_OUTPUT0_SCALE, NET_OUTPUT0_ZERO_POINT);
    }"""
    assert list(map(float, printed_by(tmp_path, main))) == [*wanted[0], *wanted[1]]


def test_each_tensor_has_its_own_scale_or_none(tmp_path):
    m = Qdq()
    a, b, c, d = (m.input(2, 2, scale=2.0**-n, zero=n) for n in range(1, 5))
    twice = m.feed(m.levels(2, 2))
    low, high = (m.add("DequantizeLinear", twice, m.constant(scale)) for scale in (1, 2))
    outputs = (
        m.add("Transpose", m.quantise(m.add("Sub", a, b), 0.5, 7)),
        m.quantise(m.add("Concat", c, b, axis=0), 4, 8),
        m.quantise(m.add("Elu", d), 8, 9),
        m.add("Mul", low, m.add("Mul", high, m.feed(np.ones(2, "float32")))),
    )
    metadata = export(m.model(*outputs), tmp_path)
    assert scales_in(metadata["inputs"]) == [*((2.0**-n, n) for n in range(1, 5)), None, None]
    assert scales_in(metadata["outputs"]) == [(0.5, 7), (4, 8), (8, 9), None]


def test_both_factors_of_a_product_have_a_scale(tmp_path):
    m = Qdq()
    a, b = m.input(2, 2, scale=0.5, zero=1), m.input(2, 2, scale=0.25, zero=2)
    c = m.input(2, 2, scale=0.125, zero=0)
    model = m.model(*(m.quantise(m.add("MatMul", a, factor)) for factor in (b, c)))
    assert scales_in(export(model, tmp_path)["inputs"]) == [(0.5, 1), (0.25, 2), (0.125, 0)]


def test_ops_that_pick_among_the_integers_keep_their_scale(tmp_path):
    model = parse_onnx(
        """(int8[1,2,4] x, int64[1] i) => (int8[1,2,1] left, int8[1,2,1] right, int64[1,2,2] at) {
            first = Gather(x, i)
            real = DequantizeLinear(first, half, one)
            steps = QuantizeLinear(real, quarter, one)
            tops, at = MaxPool <kernel_shape = [2], strides = [2]> (steps)
            left, right = Split <axis = 2, num_outputs = 2> (tops)
        }""",
        half=np.float32(0.5),
        quarter=np.float32(0.25),
        one=np.int8(1),
    )
    metadata = export(model, tmp_path)
    assert scales_in(metadata["inputs"]) == [(0.5, 1), None]
    assert scales_in(metadata["outputs"]) == [(0.25, 1), (0.25, 1), None]


def test_hooks_are_called_around_each_layer_that_runs(tmp_path):
    model = parse_onnx(
        """(float[2,2] x, int64 i) => (float[2] y) {
            [first] a = MatMul(x, x)  [second] b = Gather(a, i)  [third] y = MatMul(a, b)
        }"""
    )
    assert export(model, tmp_path)["layers"] == [["first"], ["second"], ["third"]]
    main = """
        void net_before_layer(int layer) { printf("<%d ", layer); }
        void net_after_layer(int layer) { printf("%d> ", layer); }
        int main(void) {
            static float x[4], y[2], workspace[NET_WORKSPACE_BYTES];
            for (int64_t i = 1; i <= 2; i++) printf("=%d ", net_run(x, &i, y, workspace));
            return NET_LAYERS != 3;
        }"""
    assert printed_by(tmp_path, main) == ["=0", "=1"]
    hooked = " ".join(printed_by(tmp_path, main, "-DNET_LAYER_HOOKS"))
    assert hooked == "<0 0> <1 1> <2 2> =0 <0 0> <1 1> =1"


def test_the_weights_go_in_the_section_that_is_named(tmp_path):
    metadata = export(residual_network()[0], tmp_path)
    flag = '-DNET_WEIGHTS_SECTION=".qspi"'
    output_of("cc", *STRICT, flag, "-c", "net_constants.c", cwd=tmp_path)
    rows = map(str.split, output_of("size", "-A", "net_constants.o", cwd=tmp_path).splitlines())
    sizes = {row[0]: row[1] for row in rows if len(row) == 3}
    assert int(sizes[".qspi"]) >= metadata["constant_bytes"]
    assert ".rodata" not in sizes


@needs_tools("cmake")
def test_cmake_builds_the_folder_with_a_plugins_headers_and_flags(tmp_path):
    (tmp_path / "fill.h").write_text("void fill(float *y);\n")
    (tmp_path / "fill.c").write_text("#include <fill.h>\nvoid fill(float *y) { *y = VALUE; }\n")

    class Filling(byoc.Backend):
        name = "filling"

        def rules(self):
            return [only("Neg")]

        def codegen(self, module):
            header, source = tmp_path / "fill.h", tmp_path / "fill.c"
            library = Library(
                headers=[header],
                sources=[source],
                flags=["-D", "ONE=1", "-D", "VALUE=ONE + 3"],
                link_flags=["-L", str(tmp_path / "a model"), "-u", "main", f"-L{tmp_path}/a model"],
            )
            return to_c_calls(module, library, Neg=lambda node, x: Call("fill", node.output))

    model = parse_onnx("(float[1] x) => (float[1] y) { a = Neg(x)  y = Sqrt(a) }")
    with registered(Filling):
        export(model, tmp_path / "a model", "filling")
    (tmp_path / "CMakeLists.txt").write_text("""
        cmake_minimum_required(VERSION 3.13)
        project(firmware C)
        include("a model/net.cmake")
        add_executable(run "a model/example/main.c")
        target_link_libraries(run net)""")
    output_of("cmake", "-S", tmp_path, "-B", tmp_path / "build")
    output_of("cmake", "--build", tmp_path / "build")
    assert output_of(tmp_path / "build/run").split() == ["2"]


@needs_tools("riscv64-linux-gnu-gcc", "qemu-riscv64")
@pytest.mark.parametrize("rounding", ["onnx", "tflite"])
def test_risc_v_gives_the_same_bytes(tmp_path, rounding):
    module, feeds = random_layers(7, rounding)
    inputs = [tensor["name"] for tensor in export(module, tmp_path)["inputs"]]
    for name in inputs:
        feeds[name].tofile(tmp_path / name)
    sources = *tmp_path.glob("*.c"), "example/main.c"
    output_of("riscv64-linux-gnu-gcc", *STRICT, "-O2", "-static", *sources, "-lm", cwd=tmp_path)
    rows = output_of("qemu-riscv64", "a.out", *inputs, cwd=tmp_path).splitlines()
    wanted = [y.ravel().tolist() for y in evaluate(module, feeds)]
    assert [list(map(int, row.split())) for row in rows] == wanted
