"""The reader can move around the page, and never loses the place."""

import pytest

from support.backends import backend, only
from support.explaining import explain, graph
from support.pages import explained

IS_IN_VIEW = """(found) => {
  const box = found.getBoundingClientRect();
  const view = document.getElementById("viewport").getBoundingClientRect();
  return box.top >= view.top && box.bottom <= view.bottom
    && box.left >= view.left && box.right <= view.right;
}"""
LEAST_CONTRAST = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (colours) => {
    for (canvas.fillStyle of colours) canvas.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((c) => c / 255)
      .map((c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (e) => e ? [...behind(e.parentElement), getComputedStyle(e).backgroundColor] : [];
  const hasText = (e) => [...e.childNodes].some((n) => n.nodeType === 3 && n.data.trim());
  return Math.min(...[...document.querySelectorAll(":is(header, main, aside) *")]
    .filter(hasText).map((e) => {
      const [ink, ground] = [luminance([getComputedStyle(e).color]), luminance(behind(e))];
      return Math.max(ink / ground, ground / ink);
    }));
}"""


@pytest.fixture(scope="module")
def explanation():
    return explained()


@pytest.fixture
def page(visit, explanation):
    return visit(explanation)


def is_in_view(page, selector=".selected"):
    return page.locator(selector).evaluate(IS_IN_VIEW)


def selected(page):
    return page.text_content(".selected .name")


def hits(page):
    return page.locator("#panel .entry .name").all_text_contents()


def test_keys_zoom_and_the_graph_fits_the_window(page):
    zooms = []
    for key in "+0-":
        page.keyboard.press(key)
        zooms.append(page.inner_text("#zoom-reset"))
    assert zooms == ["125%", "100%", "80%"]
    assert not is_in_view(page, ".root")
    page.keyboard.press("f")
    assert is_in_view(page, ".root")
    page.keyboard.press("0")
    page.click("#fit")
    assert is_in_view(page, ".root")


def test_tab_goes_from_the_search_to_its_hits_and_the_graph_is_one_stop(page):
    page.keyboard.type("/last\n")
    for _ in range(2):
        page.keyboard.press("Tab")
        assert page.locator("#panel :focus").count() == 1
    assert is_in_view(page)
    page.focus("#viewport")
    page.keyboard.press("Tab")
    assert page.locator(":focus").get_attribute("id") == "fold"


def test_the_arrows_walk_and_fold_the_graph(page):
    page.click(".step[title$='wide']")
    page.keyboard.press("ArrowDown")
    assert selected(page) == "last"
    page.keyboard.press("ArrowLeft")
    assert "MatMul, Relu" in page.text_content(".folded.selected")
    for key in ("ArrowRight", "ArrowDown"):
        page.keyboard.press(key)
    assert selected(page) == "wide"


def test_the_selection_stays_in_view_through_folding_and_a_search_in_vain(page):
    page.keyboard.type("/join4\n")
    page.click("#fold")
    assert is_in_view(page, ".folded.selected")
    page.click("#unfold")
    assert selected(page) == "join4"
    assert is_in_view(page)
    page.fill("#search", "first")
    assert not is_in_view(page)
    page.keyboard.type("zz")
    assert selected(page) == "join4"
    assert is_in_view(page)
    page.click(".unfolded.region:has(.selected) > .heading")
    assert is_in_view(page, ".folded.selected")


def test_back_forward_and_a_reload_return_to_the_place(page):
    page.click(".step[title$='mix0']")
    page.keyboard.type("/inner\n")
    assert page.url.endswith("#node=inner&q=inner")
    page.click("#zoom-in")
    page.click("#fold")
    before = page.locator(".selected").bounding_box()
    page.reload()
    assert page.locator(".folded.selected").bounding_box() == before
    assert (page.input_value("#search"), page.inner_text("#panel h2")) == ("inner", "MatMul")
    page.go_back()
    assert hits(page) == ["inner"]
    page.go_back()
    assert (selected(page), page.input_value("#search")) == ("mix0", "")
    assert is_in_view(page)
    page.go_forward()
    assert hits(page) == ["inner"]


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("#node=last", "← OverviewRelulast"),
        ("#region=4", "Region #4"),
        ("#input=flag", "Model input"),
        ("#list=target.0", "On npu"),
        ("#node=absent", "Nothing in the graph"),
        ("#region=99&list=__proto__.x&part=y", "Implement next"),
    ],
)
def test_an_address_leads_to_its_place(visit, explanation, address, shown):
    page = visit(explanation, address=address)
    assert shown in page.text_content("#panel")
    if page.locator("#panel h2").count():
        assert is_in_view(page, ".selected:not(.unfolded), .selected > .heading")


def test_search_finds_a_region_a_reason_and_a_quoted_name(page, explanation):
    page.fill("#search", "#4")
    assert hits(page) == [explanation.regions[3].symbol]
    for query in ("'curve3'", "Erf 'curve3'", '"curve3"'):
        page.fill("#search", query)
        assert hits(page) == ["curve3"]
    declined = next(each for each in explanation.rejected if each.target == "json")
    page.fill("#search", f"json: {declined.reason}")
    assert set(declined.nodes) <= set(hits(page)) - {"mix0"}
    assert "mix0" not in hits(page)


def test_advice_comes_before_open_sizes_and_long_rows_can_be_read(visit):
    long = "_".join(["a_very_long_name"] * 8)
    params = ", ".join(f"%x{i}: float32[size_of_the_input_{i}]" for i in range(60))
    model = graph(f"%a = Neg(%x0); %{long} = Erf(%a); %y = Neg(%{long})", params=params)
    page = visit(explain(model, backend("npu", only("Neg"))))
    for title in ("h3:text-is('Implement next')", "summary", "h3:text-is('Declined')"):
        assert page.locator(title).bounding_box()["y"] < 700
    page.click("summary:text-is('60 open sizes count as 1')")
    assert "size_of_the_input_59" in page.inner_text("#panel")
    page.fill("#search", "erf")
    assert long in hits(page)
    assert page.locator("#panel *").evaluate_all(
        "(all) => all.every((each) => each.scrollWidth <= each.clientWidth + 8)"
    )
    assert page.get_attribute(".step:has-text('Erf')", "title") == f"Erf\n{long}"


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_names_open_large_enough_and_all_text_has_contrast(page, theme):
    page.emulate_media(color_scheme=theme)
    size = "(name) => parseFloat(getComputedStyle(name).fontSize) * name.currentCSSZoom"
    assert page.locator(".step .name").first.evaluate(size) >= 12
    assert page.evaluate(LEAST_CONTRAST) >= 4.5
    page.click("#fold")
    assert page.evaluate(LEAST_CONTRAST) >= 4.5
