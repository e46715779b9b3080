// Folding, scrolling and zooming the sheet, and the strip above it.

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
}

function mark() {
  const { selected, hits } = view;
  const isTraced = ({ flow, readers }) => flow.source === selected || readers.includes(selected);
  viewport.classList.toggle("has-hits", hits.size > 0 && !selected);
  for (const item of [...leaves, ...groups]) {
    if (!item.element) continue;
    item.element.classList.toggle(
      "hit",
      !item.isOpen && leavesOf(item).some((leaf) => hits.has(leaf)),
    );
    item.element.classList.toggle("selected", item === selected && !item.isOpen);
    for (const route of item.isOpen ? boxOf(item).routes : []) {
      route.element.classList.toggle("traced", route.links.some(isTraced));
    }
  }
}

// What stands for an item on the sheet: itself, or the outermost folded group around it.
const shownFor = (item) => ancestry(item).find((each) => !each.isOpen) ?? item;

function scrollTo(
  item,
  top = (viewport.clientHeight - Math.min(boxOf(item).height * view.zoom, 300)) / 2,
) {
  const { x, y } = cornerOf(item);
  const centre = (x + boxOf(item).width / 2) * view.zoom;
  viewport.scrollTo(centre - viewport.clientWidth / 2, y * view.zoom - top);
}

function toggle(group) {
  const top = Math.max(cornerOf(group).y * view.zoom - viewport.scrollTop, 8);
  setOpen(group, !group.isOpen);
  redraw();
  scrollTo(group, top);
  if (group.region) select(group);
  (group.element.querySelector(".heading") ?? group.element).focus({ preventScroll: true });
}

function reveal(item) {
  for (const group of ancestry(item.parent)) setOpen(group, true);
  redraw();
  scrollTo(item);
}

// The innermost groups come first, and the browser gets a turn now and then.
let foldingTurn = 0;
async function setAllOpen(isOpen) {
  const [turn, anchor] = [++foldingTurn, leafAt(viewport.scrollTop + viewport.clientHeight / 2)];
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

function zoomTo(zoom, x = viewport.clientWidth / 2, y = viewport.clientHeight / 2) {
  const before = view.zoom;
  const point = [viewport.scrollLeft + x - byId("sheet").offsetLeft, viewport.scrollTop + y];
  view.zoom = Math.max(0.15, Math.min(zoom, 2));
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
      const isHit = view.hits.has(leaf);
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
