// Folding, scrolling and zooming the sheet, and the strip above it.

const LEAST_ZOOM = 0.15; // unless the graph needs less to fit
const MOST_ZOOM = 2;
const viewport = byId("viewport");
const view = { zoom: 1, selected: null, hits: new Set() };

function setOpen(group, isOpen) {
  if (Boolean(group.isOpen) === isOpen) return;
  group.isOpen = isOpen;
  group.element = null;
  for (const outer of ancestry(group.parent)) outer.box = outer.element = null;
}

function redraw() {
  const [sheet, { width, height }] = [byId("sheet"), boxOf(root)];
  if (sheet.firstChild !== drawn(root)) sheet.replaceChildren(root.element);
  root.element.style.zoom = view.zoom;
  withStyle(sheet, { width: `${width * view.zoom}px`, height: `${(height + 50) * view.zoom}px` });
  byId("zoom-reset").textContent = `${Math.round(view.zoom * 100)}%`;
  mark();
  showWindow();
  saveViewSoon();
}

function mark() {
  const { selected, hits } = view;
  const isTraced = ({ flow, readers }) => flow.source === selected || readers.includes(selected);
  const [marked, shown] = [new Set([...hits].map(shownFor)), selected && shownFor(selected)];
  viewport.classList.toggle("has-hits", hits.size > 0 && !selected);
  for (const item of [...leaves, ...groups]) {
    if (!item.element) continue;
    item.element.classList.toggle("hit", marked.has(item));
    item.element.classList.toggle("selected", item === shown);
    for (const route of item.isOpen ? boxOf(item).routes : []) {
      route.element.classList.toggle("traced", route.links.some(isTraced));
    }
  }
}

// What stands for an item on the sheet: itself, or the outermost folded group around it.
const shownFor = (item) => ancestry(item).find((each) => !each.isOpen) ?? item;
const shownItems = (item) => [item, ...(item.isOpen ? item.children.flatMap(shownItems) : [])];
const topOf = (item) => cornerOf(item).y * view.zoom - viewport.scrollTop;

// Of an open group, only the heading counts.
function isInView(item) {
  const { width, height } = item.isOpen ? { width: 100, height: 24 } : boxOf(item);
  const left = cornerOf(item).x * view.zoom - viewport.scrollLeft;
  const spans = (from, size, room) => from >= 0 && from + size * view.zoom <= room;
  return (
    spans(left, width, viewport.clientWidth) && spans(topOf(item), height, viewport.clientHeight)
  );
}

function scrollTo(
  item,
  top = (viewport.clientHeight - Math.min(boxOf(item).height * view.zoom, 300)) / 2,
) {
  const { x, y } = cornerOf(item);
  const centre = (x + boxOf(item).width / 2) * view.zoom;
  viewport.scrollTo(centre - viewport.clientWidth / 2, y * view.zoom - top);
}

function bringIntoView(item) {
  if (!isInView(item)) scrollTo(item);
}

function toggle(group) {
  const top = Math.max(topOf(group), 8);
  select(group);
  setOpen(group, !group.isOpen);
  redraw();
  scrollTo(group, top);
}

function reveal(item) {
  for (const group of ancestry(item.parent)) setOpen(group, true);
  redraw();
  scrollTo(item);
}

// The innermost groups come first, and the browser gets a turn now and then.
let foldingTurn = 0;
async function setAllOpen(isOpen) {
  const [turn, anchor] = [++foldingTurn, view.selected ?? leafInView()];
  viewport.inert = true;
  let rested = performance.now();
  for (const [i, group] of groups.filter((each) => each !== root).entries()) {
    setOpen(group, isOpen);
    boxOf(group);
    if (performance.now() - rested < 50) continue;
    byId("unfold").textContent = `Unfolding ${Math.round((100 * i) / groups.length)}%`;
    await new Promise((resume) => setTimeout(resume));
    if (turn !== foldingTurn) return;
    rested = performance.now();
  }
  byId("unfold").textContent = "Unfold all";
  viewport.inert = false;
  redraw();
  scrollTo(shownFor(anchor));
}

function zoomThatFits() {
  const { width, height } = boxOf(root);
  return Math.min(viewport.offsetWidth / (width + 20), viewport.offsetHeight / (height + 70), 1);
}

const zoomToFit = () => zoomTo(zoomThatFits());

// A selection that is in view stays there.
function zoomTo(zoom) {
  const shown = view.selected && shownFor(view.selected);
  const isFollowed = shown && isInView(shown);
  zoomAt(zoom, viewport.clientWidth / 2, viewport.clientHeight / 2);
  if (isFollowed) bringIntoView(shown);
}

function zoomAt(zoom, x, y) {
  const before = view.zoom;
  const point = [viewport.scrollLeft + x - byId("sheet").offsetLeft, viewport.scrollTop + y];
  view.zoom = Math.max(Math.min(LEAST_ZOOM, zoomThatFits()), Math.min(zoom, MOST_ZOOM));
  redraw();
  viewport.scrollTo((point[0] * view.zoom) / before - x, (point[1] * view.zoom) / before - y);
}

// The leaf nearest to a height of the zoomed sheet.
function leafAt(height) {
  let [item, y] = [root, height / view.zoom];
  while (item.isOpen) {
    const { places } = boxOf(item);
    const distance = (i) =>
      Math.max(places[i].y - y, y - places[i].y - boxOf(item.children[i]).height);
    const nearest = places.reduce((best, _, i) => (distance(i) < distance(best) ? i : best), 0);
    [item, y] = [item.children[nearest], y - places[nearest].y];
  }
  const own = leavesOf(item);
  return own[
    Math.max(0, Math.min(Math.floor((y / boxOf(item).height) * own.length), own.length - 1))
  ];
}

const leafInView = () => leafAt(viewport.scrollTop + viewport.clientHeight / 2);

// The strip has a stripe for each step, and a window on those that are in view.
function drawStrip() {
  const canvas = byId("strip").firstElementChild;
  const width = (canvas.width = canvas.clientWidth * devicePixelRatio);
  const context = canvas.getContext("2d");
  const pitch = width / steps.length;
  context.globalCompositeOperation = "lighter"; // stripes that share a pixel blend
  for (const same of groupedBy(steps, (leaf) => leaf.target)) {
    const probe = document.body.appendChild(targetLabel(same[0].target));
    context.fillStyle = getComputedStyle(probe).color;
    probe.remove();
    for (const leaf of same) {
      const isHit = view.hits.has(leaf) || view.hits.has(regions.get(leaf.step.region));
      context.globalAlpha = view.hits.size && !isHit ? 0.2 : 1;
      const [left, right] = [leaf.index, leaf.index + 1].map((i) =>
        pitch > 2 ? Math.round(i * pitch) : i * pitch,
      );
      context.fillRect(left, 0, right - left, canvas.height);
    }
  }
}

function showWindow() {
  const canvas = byId("strip").firstElementChild;
  const index = (leaf) => leaf.index ?? leaf.readers[0]?.index ?? leaf.tensor.source ?? 0;
  const [first, last] = [0, viewport.clientHeight].map((y) =>
    index(leafAt(viewport.scrollTop + y)),
  );
  const pitch = canvas.clientWidth / Math.max(steps.length, 1);
  const [left, width] = [canvas.offsetLeft + first * pitch - 2, (last - first + 1) * pitch + 4];
  withStyle(byId("window"), { left: `${left}px`, width: `${Math.max(width, 0)}px` });
}
