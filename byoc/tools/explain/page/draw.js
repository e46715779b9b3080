// Drawing the tree. An item keeps its element until it or a child folds.

const slowest = steps.reduce((most, leaf) => Math.max(most, timeOf(leaf)?.seconds ?? 0), 0);

function drawn(item) {
  if (!item.element) {
    const draw = { step: drawStep, input: drawPort, output: drawPort }[item.kind];
    item.element = (draw ?? (item.isOpen ? drawUnfolded : drawFolded))(item);
    item.element.classList.add("item", toneOf(item.target));
    const { width, height } = boxOf(item);
    withStyle(item.element, { width: `${width}px`, height: `${height}px` });
  }
  return item.element;
}

// The graph is one tab stop, so none of its boxes is. A box's title has what the box cuts short.
const box = (classes, title, onClick, ...children) =>
  Object.assign(button(classes, onClick, ...children), { tabIndex: -1, title });

const timeLabel = (item) => timeOf(item) && element("span.end", timeText(timeOf(item)));

function drawStep(leaf) {
  const { op, nodes, declined } = leaf.step;
  const more = nodes.length > 1 ? ` +${nodes.length - 1}` : "";
  const flag = Object.keys(declined).length > 0 && element("span.flag");
  const seconds = timeOf(leaf)?.seconds;
  return box(
    "step",
    [op, ...nodes].join("\n"),
    () => select(leaf),
    element("div.row", element("b.clipped", op), flag, timeLabel(leaf)),
    element("div.name.clipped", tail(leaf.name, 28 - more.length) + more),
    seconds > 0 && withStyle(element("div.heat"), { width: `${(seconds / slowest) * 100}%` }),
  );
}

function drawPort(leaf) {
  const lines = [
    element("div.name.clipped", leaf.name),
    element("div.muted.clipped", leaf.tensor.type),
  ];
  return box("port", `${leaf.name}\n${leaf.tensor.type}`, () => select(leaf), lines);
}

function titleOf(group) {
  const arrow = element("span.arrow", group.isOpen ? "▼" : "▶");
  if (group.region) {
    const body = group.steps[0].step.inside.at(-1)?.match(/body|branch/)[0];
    const label = `#${group.number}${{ body: " in a loop", branch: " in a branch" }[body] ?? ""}`;
    const loss = isSlowerThanHost(group) && element("span.note.loss", "slower than host");
    return [arrow, targetLabel(group.target), element("span.muted.clipped", label), loss];
  }
  return [arrow, element("span.target.clipped", rangeOf(group))];
}

function rangeOf(group) {
  if (!group.steps.length) return "inputs and outputs";
  const ends = [group.steps[0], group.steps.at(-1)];
  const numbers = ends.map((leaf) => regions.get(leaf?.step.region)?.number);
  const isOfRegions = !group.target && numbers.every(Boolean);
  const positions = ends.map((leaf) => leaf?.index + 1);
  return isOfRegions ? `regions ${numbers.join("–")}` : `ops ${positions.join("–")}`;
}

function drawFolded(group) {
  const ops = group.steps.map((leaf) => leaf.step.op);
  const names = group.steps.map((leaf) => leaf.name);
  const size = timeLabel(group) || element("span.end", counted(ops.length, "op"));
  const contents = tally(ops.length ? ops : group.leaves.map((leaf) => leaf.kind));
  const scope = (names.length > 1 && commonScope(names)) || names[0];
  return box(
    "folded",
    `${contents}\n${scope ?? ""}`,
    () => toggle(group),
    element("div.row", titleOf(group), size),
    element("div.muted.clipped", contents),
    group.target ? element("div.name.muted.clipped", tail(scope, 33)) : mixture(group),
  );
}

function mixture(group) {
  const share = (same) =>
    withStyle(element(`span.${toneOf(same[0].target)}`), { flex: same.length });
  return element("div.mixture", groupedBy(group.steps, (leaf) => leaf.target).map(share));
}

function drawUnfolded(group) {
  const { places, routes } = boxOf(group);
  const heading = group.parent && box("heading", "Fold", () => toggle(group), titleOf(group));
  const children = group.children.map((child, i) =>
    withStyle(drawn(child), { left: `${places[i].x}px`, top: `${places[i].y}px` }),
  );
  const edges = svgElement("svg", {});
  for (const route of routes) edges.append(...drawRoute(route, routes));
  return element(`div.unfolded.${group.kind}`, edges, heading, children);
}

function svgElement(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

// A route is marked in the one group that holds both of its ends.
function kindsOf({ flow: { source }, from, to, readers }) {
  const device = (leaf) => deviceOf.get(leaf.target) ?? "cpu";
  const isElsewhere = (reader) => source.target && reader.target && reader.target !== source.target;
  return [
    readers.every((reader) => source.step?.match.includes(reader.index)) && "fused",
    from && to && readers.some(isElsewhere) && "crossing",
    from && to && readers.some((reader) => device(reader) !== device(source)) && "copied",
  ].filter(Boolean);
}

function drawRoute(route, routes) {
  const kinds = new Set(route.links.flatMap(kindsOf));
  const [[x, y], { to }] = [route.end, route.links[0]];
  route.element = svgElement("path", { d: pathOf(route), class: [...kinds].join(" ") });
  const parts = [route.element];
  if (to && !to.isOpen && !kinds.has("fused")) {
    parts.push(svgElement("path", { d: `M${x},${y}l-3.5,-6h7z`, class: "tip" }));
  }
  const hasRoom = () =>
    routes.every(
      (other) => other === route || other.to !== route.to || Math.abs(other.end[0] - x) > 60,
    );
  if ((kinds.has("crossing") || kinds.has("copied")) && hasRoom()) {
    const side = (route.way.at(-1)?.x ?? route.start[0]) > x + 1 ? -1 : 1; // away from the curve
    const where = { x: x + 8 * side, y: y - 7, "text-anchor": side < 0 ? "end" : "start" };
    parts.push(
      svgElement("text", where, bytesText(sum(route.links, ({ flow }) => flow.tensor.bytes))),
    );
  }
  return parts;
}
