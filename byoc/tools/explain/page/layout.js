// Where the children of one group go, and the routes between them.

const SIZES = { step: [228, 44], input: [208, 42], output: [208, 42], folded: [272, 66] };
const MOST_ON_A_BORDER = 12;
const MOST_FLOWS = 100;
const solved = new Map(); // by the problem, since a network repeats its layers

// A box is { width, height }. That of an open group also has `places`, `routes`, `entries` and
// `exits`: the last two say where each flow meets its border.
function boxOf(item) {
  if (!item.isOpen) {
    const [width, height] = SIZES[item.kind] ?? SIZES.folded;
    return { width, height };
  }
  return (item.box ??= arranged(item));
}

function arranged(group) {
  const boxes = group.children.map(boxOf);
  const { problem, bundles, entries, exits } = problemOf(group, boxes);
  const key = JSON.stringify(problem);
  const solve = problem.kinds.every((kind) => kind === "step") ? layered : stacked;
  if (!solved.has(key)) solved.set(key, framed(solve(problem)));
  const { width, height, spots, ways } = solved.get(key);

  const places = boxes.map((box, i) => ({
    x: spots[i].x - box.width / 2,
    y: spots[i].y - box.height / 2,
  }));
  const routes = bundles.map((links, i) => {
    const { from, to, leaves, enters } = problem.edges[i];
    const start = [spots[from].x + leaves, links[0].from ? places[from].y + boxes[from].height : 0];
    const end = [spots[to].x + enters, links[0].to ? places[to].y : height];
    return { links, from: spots[from], to: spots[to], start, end, way: ways[i] };
  });
  spreadArrivals(routes);
  const across = (border) => new Map([...border].map(([flow, i]) => [flow, spots[i].x]));
  return { width, height, places, routes, entries: across(entries), exits: across(exits) };
}

// A problem for the solvers, with the links that each of its edges stands for. Where there are too
// many flows to tell apart, they share a point on the border, and those of one child share a lane.
function problemOf(group, boxes) {
  const links = [...group.links.values()];
  const sizes = boxes.map(({ width, height }) => [width, height]);
  const border = (crossing) => {
    const flows = [...new Set(crossing.map(({ flow }) => flow))];
    const point = () => sizes.push([1, 0]) - 1;
    const shared = flows.length > MOST_ON_A_BORDER ? point() : null;
    return new Map(flows.map((flow) => [flow, shared ?? point()]));
  };
  const entries = border(links.filter(({ from }) => !from));
  const exits = border(links.filter(({ to }) => !to));
  const isCrowded = new Set(links.map(({ flow }) => flow)).size > MOST_FLOWS;
  const lanes = new Map(); // numbered afresh, so that equal problems look alike
  const edges = new Map();
  for (const link of links) {
    const { flow } = link;
    const from = link.from ? group.children.indexOf(link.from) : entries.get(flow);
    const to = link.to ? group.children.indexOf(link.to) : exits.get(flow);
    const offset = (box, side) => (box?.[side] ? box[side].get(flow) - box.width / 2 : 0);
    const owner = isCrowded || !link.from ? from : flow;
    if (!lanes.has(owner)) lanes.set(owner, lanes.size);
    const [leaves, enters] = [offset(boxes[from], "exits"), offset(boxes[to], "entries")];
    const key = JSON.stringify({ from, to, lane: lanes.get(owner), leaves, enters });
    if (!edges.has(key)) edges.set(key, []);
    edges.get(key).push(link);
  }
  const problem = {
    sizes,
    kinds: group.children.map((child) => child.kind),
    edges: [...edges.keys()].map((key) => JSON.parse(key)),
    entries: [...new Set(entries.values())],
    exits: [...new Set(exits.values())],
  };
  return { problem, bundles: [...edges.values()], entries, exits };
}

// Edges that meet a plain box arrive side by side, in the order in which they come.
function spreadArrivals(routes) {
  const plain = routes.filter(({ links: [{ to }] }) => to && !to.isOpen);
  for (const arrivals of groupedBy(plain, ({ to }) => to)) {
    const origin = (route) => route.way.at(-1)?.x ?? route.start[0];
    arrivals.sort((a, b) => origin(a) - origin(b));
    const pitch = Math.min(28, 150 / arrivals.length);
    const straight = arrivals.findIndex((route) => Math.abs(origin(route) - route.end[0]) < 1);
    const middle = arrivals.length < 4 && straight >= 0 ? straight : (arrivals.length - 1) / 2;
    arrivals.forEach((route, i) => (route.end[0] += (i - middle) * pitch));
  }
}

// Straight through each row, and bent only between rows, where there is no box.
function pathOf({ start, end, from, to, way }) {
  let [x, y] = [start[0], from.bottom];
  let path = `M${start}V${y}`;
  const underTip = end[1] === to.top ? 4 : 0;
  for (const next of [...way, { x: end[0], top: Math.max(to.top - underTip, y), bottom: end[1] }]) {
    const middle = (y + next.top) / 2;
    path += `C${x},${middle} ${next.x},${middle} ${next.x},${next.top}V${next.bottom}`;
    [x, y] = [next.x, next.bottom];
  }
  return path;
}

// The item's top left corner on the sheet, before any zoom. All its groups must be open.
function cornerOf(item) {
  const corner = { x: 0, y: 0 };
  for (; item.parent; item = item.parent) {
    const place = boxOf(item.parent).places[item.parent.children.indexOf(item)];
    corner.x += place.x;
    corner.y += place.y;
  }
  return corner;
}
