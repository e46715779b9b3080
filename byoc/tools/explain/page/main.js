// Selection, search and the controls.

const MOST_UNFOLDED = 400; // steps, when the page opens
const search = byId("search");
let listHits = null; // shows the current hits again

function select(item) {
  view.selected = item;
  mark();
  const back = listHits ? button("back", listHits, "← Hits") : button("back", clear, "← Overview");
  showItem(item, back);
}

function goTo(item) {
  reveal(item);
  select(item);
}

function showHits(title, hits, removed = []) {
  Object.assign(view, { hits: new Set(hits), selected: null });
  listHits = () => showHitList(title, hits, removed);
  listHits();
  mark();
  drawStrip();
  if (hits.length) scrollTo(shownFor(hits[0]));
}

function clear() {
  Object.assign(view, { hits: new Set(), selected: null });
  [search.value, listHits] = ["", null];
  mark();
  drawStrip();
  showOverview();
}

function wordsOf({ step, name }) {
  if (!step) return [name];
  const tensors = [...step.inputs.filter((tensor) => tensor.is_constant), ...step.outputs];
  return [
    step.op,
    ...step.nodes,
    ...step.ops,
    step.rule ?? "",
    step.region ?? "",
    ...tensors.map((t) => t.name),
  ];
}

// Every word of the query must occur. A node with exactly that name comes first.
function find(query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  if (!words.length) return clear();
  const fits = (text) => words.every((word) => text.includes(word));
  const hits = leaves.filter((leaf) =>
    fits((leaf.text ??= wordsOf(leaf).join("\n").toLowerCase())),
  );
  const isExact = (leaf) => (leaf.step?.nodes ?? [leaf.name]).includes(query);
  hits.sort((a, b) => isExact(b) - isExact(a));
  const removed = Object.entries(facts.removed).filter(([name]) => fits(name.toLowerCase()));
  showHits(`“${query}”`, hits, removed);
}

function stepThroughHits(direction) {
  const hits = [...view.hits];
  const at = hits.indexOf(view.selected);
  if (hits.length) goTo(hits.at((at < 0 ? Math.min(direction, 0) : at + direction) % hits.length));
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme
    ? dataset.theme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = isDark ? "light" : "dark";
  drawStrip();
}

function onKey(event) {
  const isTyping = event.target === search;
  if (event.key === "Escape") clear();
  else if (event.key === "/" && !isTyping) search.select();
  else if (event.key === "Enter" && (isTyping || event.target === document.body))
    stepThroughHits(event.shiftKey ? -1 : 1);
  else return;
  event.preventDefault();
}

function onWheel(event) {
  if (!event.ctrlKey && !event.metaKey) return;
  event.preventDefault();
  const { left, top } = viewport.getBoundingClientRect();
  zoomTo(view.zoom * Math.exp(-event.deltaY / 400), event.clientX - left, event.clientY - top);
}

function onDrag(event) {
  if (event.buttons !== 1 || event.pointerType !== "mouse" || event.target.closest("button"))
    return;
  viewport.scrollBy(-event.movementX, -event.movementY);
}

function onStrip(event) {
  if (event.buttons !== 1 || !steps.length) return;
  const { left, width } = byId("strip").firstElementChild.getBoundingClientRect();
  const index = Math.floor(((event.clientX - left) / width) * steps.length);
  scrollTo(shownFor(steps[Math.max(0, Math.min(index, steps.length - 1))]));
}

const clicks = {
  theme: switchTheme,
  fold: () => setAllOpen(false),
  unfold: () => setAllOpen(true),
  "zoom-in": () => zoomTo(view.zoom * 1.25),
  "zoom-out": () => zoomTo(view.zoom / 1.25),
  "zoom-reset": () => zoomTo(1),
};
for (const [id, act] of Object.entries(clicks)) byId(id).addEventListener("click", act);
search.addEventListener("input", () => find(search.value));
document.addEventListener("keydown", onKey);
viewport.addEventListener("wheel", onWheel, { passive: false });
viewport.addEventListener("pointermove", onDrag);
viewport.addEventListener("scroll", showWindow);
for (const kind of ["pointerdown", "pointermove"]) byId("strip").addEventListener(kind, onStrip);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawStrip);
addEventListener("resize", () => (drawStrip(), showWindow()));

byId("summary").textContent = [
  counted(facts.nodes, "node"),
  counted(facts.regions.length, "region"),
  operationsText(facts.operations),
  facts.crossings.length &&
    `${bytesText(sum(facts.crossings, (each) => each.bytes))} between targets`,
  facts.copies.length && `${facts.copies.length} ${facts.copies.length > 1 ? "copies" : "copy"}`,
  totalSeconds && secondsText(totalSeconds),
]
  .filter(Boolean)
  .join(" · ");

// A small model opens whole. A large one opens as far as its first step.
const opened = steps.length <= MOST_UNFOLDED ? groups : ancestry(steps[0].parent);
for (const group of opened) setOpen(group, true);
view.zoom = Math.max(0.7, Math.min((viewport.clientWidth - 20) / boxOf(root).width, 1));
redraw();
viewport.scrollTo((viewport.scrollWidth - viewport.clientWidth) / 2, 0);
drawStrip();
showOverview();
