"""How the page draws a model."""

import pytest

import byoc
from byoc import Rule
from core_ir.pattern import const, op, value
from support import branches
from support.backends import backend, only
from support.explaining import chain, explain, graph
from support.onnx_cases import parse_onnx

DENSE = Rule("dense", op("Relu", op("MatMul", value("x"), const("w"))))
LAYERS = chain("MatMul", "Relu", "MatMul", "Erf", "MatMul", "Relu")

FAULTS_OF_THE_DRAWING = """() => {
  const sheet = document.getElementById("sheet");
  const boxes = [...sheet.querySelectorAll(".step, .port, .folded")].map((box) => [
    box.textContent, box.getBoundingClientRect(),
  ]);
  const within = (x, y, r, slack) =>
    x > r.left + slack && x < r.right - slack && y > r.top + slack && y < r.bottom - slack;
  const faults = [];
  boxes.forEach(([name, a], i) => boxes.slice(0, i).forEach(([other, b]) => {
    const meet = a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
    if (meet) faults.push(`${name} covers ${other}`);
  }));
  const lines = [...sheet.querySelectorAll("path:not(.tip)")].map((path) =>
    Array.from({ length: 21 }, (_, i) => path.getPointAtLength((path.getTotalLength() * i) / 20))
      .map((point) => point.matrixTransform(path.getScreenCTM())));
  const joins = (point, ends) => ends.some(({ x, y }) => Math.hypot(x - point.x, y - point.y) < 2);
  const [starts, ends] = [lines.map((line) => line[0]), lines.map((line) => line.at(-1))];
  for (const line of lines) {
    for (const [name, box] of boxes) {
      if (line.some(({ x, y }) => within(x, y, box, 1.5))) faults.push(`an edge crosses ${name}`);
    }
    for (const [point, others] of [[line[0], ends], [line.at(-1), starts]]) {
      const isHeld = boxes.some(([, box]) => within(point.x, point.y, box, -1.5));
      if (!isHeld && !joins(point, others)) faults.push(`an edge ends at ${point.x}, ${point.y}`);
    }
  }
  return faults;
}"""


def ops(page, selector=".step"):
    return page.locator(f"{selector} b").all_text_contents()


def style(page, selector, name):
    return page.locator(selector).first.evaluate(f"(found) => getComputedStyle(found).{name}")


def test_a_model_is_drawn_folded_searched_and_inspected(visit):
    page = visit(explain(LAYERS, backend("npu", DENSE)))
    assert ops(page) == ["MatMul", "Relu", "MatMul", "Erf", "MatMul", "Relu"]
    assert ops(page, ".step.tone-host") == ["MatMul", "Erf"]
    assert style(page, ".step.tone-0", "borderColor") != style(
        page, ".tone-host.step", "borderColor"
    )
    assert "With Erf and MatMul, 3 regions become 1" in page.inner_text("#panel")

    page.click(".step:has-text('Erf')")
    assert "found Erf where it wants Relu" in page.inner_text("#panel")

    page.click(".heading:has-text('host')")
    assert ops(page) == ["MatMul", "Relu", "MatMul", "Relu"]
    assert "Region #2" in page.inner_text("#panel")

    page.keyboard.type("/erf")
    assert "host" in page.text_content(".folded.hit")
    page.keyboard.press("Enter")
    assert ops(page, ".selected") == ["Erf"]

    page.keyboard.press("Escape")
    page.click("#fold")
    assert (ops(page), page.locator(".folded").count()) == ([], 3)


def test_each_transposition_is_listed_and_says_why_it_was_added(visit):
    model = """const @w: float32[5, 3, 1, 1] = 0.5
        func main(%x: float32[1, 3, 4, 4]) {
            %y = Conv(%x, @w, strides=[1, 1], dilations=[1, 1], pads=[0, 0, 0, 0])
            return %y
        }"""
    facts = explain(model, backend("npu", only("Conv"), channels_last=True))
    page, (smaller, larger) = visit(facts), facts.transpositions
    entries = page.locator("section:has(h3:text-is('Transposed')) button")
    assert entries.locator("p").all_text_contents() == [larger.reason, smaller.reason]

    entries.first.click()
    assert ops(page, ".selected") == ["Transpose"]
    assert larger.reason in page.inner_text("#panel")
    assert smaller.reason not in page.inner_text("#panel")

    page.keyboard.type('/"takes it channels first"')
    page.keyboard.press("Enter")
    assert smaller.reason in page.inner_text("#panel")


def test_it_follows_the_systems_theme_and_the_switch(visit):
    page = visit(explain(LAYERS))
    light = style(page, "body", "backgroundColor")
    page.emulate_media(color_scheme="dark")
    assert style(page, "body", "backgroundColor") != light
    page.click("#theme")
    assert style(page, "body", "backgroundColor") == light


def test_times_show_and_the_parts_of_a_node_share_its_time(visit):
    model = graph("%g = Gemm(%x, @w, @b); %y = Neg(%g)")
    page = visit(explain(model, backend("npu", only("MatMul"))), {"g": 0.146, "y": 0.002})
    assert page.locator(".step .end").all_text_contents() == ["≈129 ms", "≈17 ms", "≈2 ms"]
    assert "148 ms" in page.inner_text("#summary")


def test_a_region_inside_control_flow_says_so(visit):
    titles = visit(explain(branches.MODEL)).locator(".heading").all_text_contents()
    assert titles[:2] == ["▼host#1", "▼host#2 in a branch"]


def test_names_stay_text(visit, tmp_path):
    name = "</script><!--<img src=x onerror=alert(1)>&amp;$title\u2028"
    model = parse_onnx("(float[4] x) => (float[4] y) { n = Neg(x) \n y = Abs(n) }")
    model.graph.node[0].name, model.graph.node[1].name = name, "__proto__"
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    (path := tmp_path / "<i>&amp;.onnx").write_bytes(model.SerializeToString())
    page = visit(explain(path, backend("npu", Rule.each_op(lambda _: byoc.Reject(name)))))
    page.click(".step")
    assert page.text_content("#panel").count(name) == 4
    assert page.inner_text("h1") == path.name
    assert page.locator("img, i").count() == 0


def tangle(size):
    """Every value is read again far away, and the targets change often."""
    nodes = [
        f"%n{i} = {'Mul' if i % 7 == 0 else 'Add'}(%n{i - 1 - (i % 3 == 2)}, %n{i * 5 // 6})"
        for i in range(1, size + 1)
    ]
    return graph(";".join(nodes), f"%n{size}, %n3, %n0, @b", "%n0: float32[4], %idle: float32[1]")


@pytest.mark.parametrize(
    ("model", "taken"),
    [(tangle(40), "Add"), (tangle(70), "Neg"), (branches.MODEL, "Add"), (graph("", "%x"), "Add")],
    ids=["regions", "parts", "branches", "empty"],
)
def test_no_box_is_covered_and_every_edge_arrives(visit, model, taken):
    page = visit(explain(model, backend("npu", only(taken))))
    assert page.locator("path").count() > 0
    assert page.evaluate(FAULTS_OF_THE_DRAWING) == []
    page.click("#fold")
    assert page.evaluate(FAULTS_OF_THE_DRAWING) == []


def test_a_node_with_hundreds_of_operands_gets_a_few_lines(visit):
    nodes = [f"%n{i} = LeakyRelu(%x, alpha={i}.5)" for i in range(420)]
    operands = ", ".join(f"%n{i}" for i in range(420))
    model = graph(";".join([*nodes, f"%y = Concat({operands}, axis=0)"]))
    page = visit(explain(model, backend("npu", only("LeakyRelu"))))
    page.fill("#search", "concat")
    page.keyboard.press("Enter")
    assert page.locator(".unfolded.tone-host path:not(.tip)").count() == 2


@pytest.mark.parametrize("size", [600, pytest.param(5000, marks=pytest.mark.slow)])
def test_a_large_model_draws_only_what_is_asked_for(visit, size):
    page = visit(
        explain(chain(*["Neg", "Abs", "Exp", "Erf"] * (size // 4)), backend("npu", only("Erf")))
    )
    assert page.locator(".item").count() < 200
    page.fill("#search", f"n{size - 7}")
    page.keyboard.press("Enter")
    assert page.text_content(".selected .name") == f"n{size - 7}"
    assert 80 < page.locator(".selected").bounding_box()["y"] < 760
    assert page.locator(".item").count() < 200
    page.click("#unfold")
    page.locator(".folded").first.wait_for(state="detached")
    assert page.locator(".step").count() == size


@pytest.mark.parametrize(
    ("seconds", "message"),
    [
        ({"n1": float("nan")}, "the time of 'n1' must be a number of seconds"),
        ({"other": 1.0}, "the times are of another model"),
        ([1.0], "must map the names of nodes"),
    ],
)
def test_bad_times_are_refused_and_nothing_is_written(tmp_path, seconds, message):
    with pytest.raises(byoc.OptionError, match=message):
        explain(LAYERS).save_html(tmp_path / "page.html", seconds)
    assert list(tmp_path.iterdir()) == []


def test_the_page_carries_the_licence_of_its_layout_library(tmp_path):
    explain(LAYERS).save_html(tmp_path / "page.html")
    assert "Copyright (c) 2012-2014 Chris Pettitt" in (tmp_path / "page.html").read_text()
