// Going from place to place, and the controls.

const MOST_UNFOLDED = 400; // steps, when the page opens
const ZOOM_STEP = 1.25;
const search = byId("search");
let place = NOWHERE;

// Show a place in the panel and mark it in the graph, which stays where it is.
function show(next) {
  place = next;
  const { selected, query, list } = place;
  const listed = query.trim() ? listFound(query) : listNamed(list);
  Object.assign(view, { selected, hits: new Set(listed?.hits) });
  if (search.value !== query) search.value = query;
  if (listed && (place.isListing || !selected))
    showKept(`${list} ${query}`, () => hitList(listed));
  else if (!selected) showKept("overview", overview);
  else if (listed)
    showItem(
      selected,
      button("back", () => go({ isListing: true }), "← Hits"),
    );
  else showItem(selected, button("back", clear, "← Overview"));
  mark();
  drawStrip();
}

function go(change, isRefinement = false) {
  const next = { ...place, ...change };
  record(next, isRefinement);
  show(next);
}

const clear = () => go(NOWHERE);
const select = (item, isRefinement) => go({ selected: item, isListing: false }, isRefinement);

function goTo(item) {
  select(item);
  reveal(item);
}

// With no hit to show, the graph returns to the selection.
function showHits(change, isRefinement) {
  go({ query: "", list: "", isListing: true, ...change }, isRefinement);
  const [first = view.selected] = view.hits;
  if (first) bringIntoView(shownFor(first));
}

function stepThroughHits(direction) {
  const hits = [...view.hits];
  const at = place.isListing ? -1 : hits.indexOf(view.selected);
  if (hits.length) goTo(hits.at((at < 0 ? Math.min(direction, 0) : at + direction) % hits.length));
}

function returnToAddress() {
  show(placeInAddress());
  if (restoreView()) return;
  const [first] = view.hits;
  if (view.selected) reveal(view.selected);
  else if (first) scrollTo(shownFor(first));
}

// The graph is one tab stop. As in a tree view, the arrows walk over what is shown, and fold it.
let walkedTo = null;
function walk(direction) {
  const order = shownItems(root).slice(1);
  const at = view.selected && order.indexOf(shownFor(view.selected));
  const next = at === null ? shownFor(leafInView()) : order[at + direction];
  if (!next) return;
  select(next, view.selected !== null && view.selected === walkedTo);
  bringIntoView((walkedTo = next));
}

function foldAtSelection(isOpen) {
  const item = view.selected && shownFor(view.selected);
  const group = isOpen || item?.isOpen ? item : item?.parent;
  if (group?.children && group !== root && Boolean(group.isOpen) !== isOpen) toggle(group);
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme
    ? dataset.theme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = isDark ? "light" : "dark";
  drawStrip();
}

const clicks = {
  theme: switchTheme,
  fold: () => setAllOpen(false),
  unfold: () => setAllOpen(true),
  fit: zoomToFit,
  "zoom-in": () => zoomTo(view.zoom * ZOOM_STEP),
  "zoom-out": () => zoomTo(view.zoom / ZOOM_STEP),
  "zoom-reset": () => zoomTo(1),
};
const nextHit = (event) => stepThroughHits(event.shiftKey ? -1 : 1);
const KEYS_IN_SEARCH = { Escape: clear, Enter: nextHit };
const KEYS_ON_BUTTONS = {
  Escape: clear,
  "/": () => search.select(),
  "+": clicks["zoom-in"],
  "=": clicks["zoom-in"],
  "-": clicks["zoom-out"],
  0: clicks["zoom-reset"],
  f: clicks.fit,
};
const KEYS = { ...KEYS_ON_BUTTONS, Enter: nextHit };
const KEYS_IN_GRAPH = {
  ...KEYS,
  Enter: (event) => (view.hits.size ? nextHit(event) : byId("panel").focus()),
  ArrowDown: () => walk(1),
  ArrowUp: () => walk(-1),
  ArrowRight: () => foldAtSelection(true),
  ArrowLeft: () => foldAtSelection(false),
};

function keysOf(target) {
  if (target === search) return KEYS_IN_SEARCH;
  if (target === viewport) return KEYS_IN_GRAPH;
  return target.matches("button, summary") ? KEYS_ON_BUTTONS : KEYS;
}

function onKey(event) {
  const act = keysOf(event.target)[event.key];
  if (!act || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  act(event);
}

function onWheel(event) {
  if (!event.ctrlKey && !event.metaKey) return;
  event.preventDefault();
  const { left, top } = viewport.getBoundingClientRect();
  zoomAt(view.zoom * Math.exp(-event.deltaY / 400), event.clientX - left, event.clientY - top);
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

for (const [id, act] of Object.entries(clicks)) byId(id).addEventListener("click", () => act());
search.addEventListener("input", () =>
  showHits({ query: search.value }, place.isListing && place.query !== ""),
);
document.addEventListener("keydown", onKey);
viewport.addEventListener("click", () => viewport.focus({ preventScroll: true }));
viewport.addEventListener("wheel", onWheel, { passive: false });
viewport.addEventListener("pointermove", onDrag);
viewport.addEventListener("scroll", () => (showWindow(), saveViewSoon()));
for (const kind of ["pointerdown", "pointermove"]) byId("strip").addEventListener(kind, onStrip);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawStrip);
addEventListener("resize", () => (drawStrip(), showWindow()));
addEventListener("popstate", returnToAddress);
addEventListener("beforeunload", saveView);
history.scrollRestoration = "manual";

byId("summary").title = byId("summary").textContent = [
  counted(facts.nodes, "node"),
  counted(facts.regions.length, "region"),
  operationsText(facts.operations),
  facts.crossings.length &&
    `${bytesText(sum(facts.crossings, (each) => each.bytes))} between targets`,
  facts.copies.length && `${facts.copies.length} ${facts.copies.length > 1 ? "copies" : "copy"}`,
  times && (times.run ? `${secondsText(times.run.seconds)} a run` : timeText(timeOf(root))),
]
  .filter(Boolean)
  .join(" · ");

// A small model opens whole. A large one opens as far as its first step.
const opened = steps.length <= MOST_UNFOLDED ? groups : ancestry(steps[0].parent);
for (const group of opened) setOpen(group, true);
redraw();
scrollTo(shownFor(steps[0] ?? root), Infinity);
returnToAddress();
