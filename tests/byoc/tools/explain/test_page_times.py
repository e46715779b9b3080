"""The page shows a profile's own figures, and marks every other one as an estimate."""

import json
from dataclasses import replace

import pytest

import byoc
from support.onnx_cases import parse_onnx
from support.pages import MODEL, explained, profiled


@pytest.fixture(scope="module")
def profile():
    """A real profile with round times: 1 ms a kernel, and only the first region loses."""
    real = profiled()
    steps = [replace(s, seconds=1e-3 if s.kind == "kernel" else 2e-6) for s in real.steps]
    regions = [
        replace(r, kernel_seconds=1e-3, copy_seconds=2e-5, hook_seconds=3e-5, host_seconds=1.0)
        for r in real.regions
    ]
    regions[0] = replace(regions[0], host_seconds=4e-4)
    return replace(real, steps=steps, regions=regions, seconds=0.025)


@pytest.fixture(scope="module")
def timed(profile):
    return explained(profile=profile)


def section(page, title):
    return page.locator("#panel section", has=page.locator(f"h3:has-text('{title}')"))


def test_a_region_that_loses_to_the_host_is_marked_and_listed_with_both_times(visit, timed):
    page = visit(timed)
    assert page.locator(".heading:has(.loss)").all_text_contents() == ["▼npu#1slower than host"]
    (entry,) = section(page, "Slower than the host: 1 region").locator(".entry").all()
    assert "1.05 ms, host 400 µs" in entry.inner_text()
    entry.click()
    shown = page.text_content("#panel")
    assert "copies20 µshooks30 µson the host400 µs, which is faster" in shown


def test_copies_and_hooks_are_listed(visit, timed):
    listed = section(visit(timed), "Copies and hooks")
    listed.locator("button:has-text('more…')").click()
    assert "copy, 800 B" in listed.inner_text()
    assert listed.locator("p:text-matches('^hook')").count() >= 4
    assert listed.locator(".entry").count() == len(timed.times.overheads) > 10


@pytest.mark.parametrize("way_back", [lambda p: p.go_back(), lambda p: p.click("#panel .back")])
def test_the_overview_is_as_it_was_left(visit, timed, way_back):
    page = visit(timed)
    listed = section(page, "Copies and hooks")
    listed.locator("button:has-text('more…')").click()
    (entry := listed.locator("button").last).scroll_into_view_if_needed()
    before = entry.bounding_box()
    entry.click()
    way_back(page)
    assert entry.bounding_box() == before


def test_speeds_are_at_the_profiles_sizes_and_trips(visit, timed):
    page = visit(timed)
    assert "x[50, 4]" in section(page, "Profile").text_content()
    assert "open size" not in page.inner_text("#panel")
    assert "25 ms a run" in page.inner_text("#summary")
    page.click(".step[title$='mix0']")
    assert "arithmetic1.6 kFLOP" in page.text_content("#panel")
    assert "1 ms, 1.6 MFLOP/s" in section(page, "Measured in").inner_text()
    page.click(".step[title$='inner']")
    assert "1 ms, 4.8 MFLOP/s" in section(page, "Measured in").inner_text()


def test_only_measured_times_are_unmarked_and_ranked(visit, timed, profile):
    page = visit(timed)
    ranked = section(page, "Slowest kernels")
    ranked.locator("button:has-text('more…')").click()
    ends = ranked.locator(".end").all_text_contents()
    assert [end[:4] for end in ends] == ["1 ms"] * sum(s.kind == "kernel" for s in profile.steps)
    assert "MatMul and 1 other op" in ranked.inner_text()
    assert page.text_content(".step[title$='mix0'] .end") == "1 ms"
    assert page.text_content(".step[title$='wide'] .end") == "≈888 µs"
    page.click(".step[title$='wide']")
    assert "an estimate" in page.inner_text("#panel")
    page.click(".step[title$='untaken']")
    assert "no kernel ran for it" in page.inner_text("#panel")


@pytest.mark.parametrize(
    ("targets", "ops", "note"),
    [
        (["json:ops=MatMul+Softmax"], 2, "This node was split into 2 ops"),
        ([], 1, "This node was rewritten"),  # the rest of it is in the host's Attention
    ],
)
def test_a_split_node_shows_what_the_file_says(visit, targets, ops, note):
    model = parse_onnx(
        """(float[1, 2, 3, 4] q, float[1, 5, 2, 4] k, float[1, 2, 5, 4] v)
        => (float[1, 2, 3, 4] y) {
            [turn] keys_as_columns = Transpose <perm = [0, 2, 3, 1]> (k)
            s = MatMul(q, keys_as_columns)
            p = Softmax(s)
            y = MatMul(p, v)
        }"""
    )
    page = visit(explained(model, targets))
    assert page.locator(".step:has-text('Transpose') .name").all_text_contents() == ["turn"] * ops
    page.keyboard.type("/keys_as_columns\n")
    written = section(page, "In the ONNX file").text_content()
    assert f"perm[0, 2, 3, 1]giveskeys_as_columns{note}" in written


def test_a_count_keeps_its_unit_after_a_click(visit):
    model = parse_onnx(
        """(float[4, 4] x, float[4] b) => (float[4, 4] y) {
            g = Gemm(x, x, b)
            y = Neg(g)
        }"""
    )
    page = visit(explained(model, ["json:ops=Relu"]))
    page.click("section:has(h3:text-is('Declined')) .entry:has-text('2 nodes')")
    assert page.text_content("#panel h3") == "2 ops, from 2 nodes"
    page = visit(explained(model, ["json:ops=MatMul+Add"]))
    page.click(".heading:has-text('json')")
    assert "2 ops, from 1 node" in page.inner_text("#panel")


def renamed(model, old, new):
    copy = type(model).FromString(model.SerializeToString())
    next(node for node in copy.graph.node if node.name == old).name = new
    return copy


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"model": parse_onnx("(float[4] z) => (float[4] y) { y = Neg(z) }")},
            r"another model: its inputs are \['x', 'flag', 'trips'\], and this one's are \['z'\]",
        ),
        ({"model": renamed(MODEL, "last", "end")}, "another model: it has times for Relu 'last'"),
        ({"targets": ["npu"]}, "another placement: MatMul 'mix0' ran on json, and here .* llvm"),
        ({"targets": ["npu", "json:ops=MatMul+Relu+Cos"]}, "other targets: it has 'json:ops="),
        ({"shapes": {"x": [7, 4]}}, r"other sizes: its input 'x' has the shape \[50, 4\]"),
    ],
)
def test_a_profile_of_another_build_is_refused_by_what_differs(profile, options, message):
    with pytest.raises(byoc.OptionError, match=message):
        explained(profile=profile, **options)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda saved: saved.pop("steps"), "missing required field `steps`"),
        (lambda saved: saved["steps"][0].update(seconds=-1), r"\$.steps\[0\].seconds"),
        (lambda saved: saved["regions"][0].update(nodes="x"), r"\$.regions\[0\].nodes"),
        (lambda saved: saved["steps"][-1].update(region="lost"), "is in none of its regions"),
    ],
)
def test_a_malformed_profile_is_refused(profile, tmp_path, damage, message):
    damage(saved := profile.to_dict())
    (path := tmp_path / "times.json").write_text(json.dumps(saved))
    with pytest.raises(byoc.OptionError, match=message):
        explained(profile=path)
