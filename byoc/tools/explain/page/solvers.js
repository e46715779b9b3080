// Two ways to place boxes in rows. A problem has the boxes' `sizes` and `kinds`, the `edges` between
// their numbers, and the `entries` and `exits`, which are points on the upper and the lower border.
// An edge `leaves` and `enters` its boxes this far from their middles.
// A solution has `nodes`, which are centres with sizes, and the points that each edge has `passed`.

const MARGIN = { side: 18, top: 34, bottom: 14 };
const GAP = { layers: 22, stack: 42, across: 20, lanes: 12 };
const PORTS_IN_A_ROW = 4;

// Ops, by dagre.
function layered({ sizes, edges, entries, exits }) {
  const graph = new dagre.graphlib.Graph();
  graph.setGraph({ ranksep: GAP.layers, nodesep: GAP.across, edgesep: GAP.lanes });
  sizes.forEach(([width, height], i) => graph.setNode(`${i}`, { width, height }));
  for (const { from, to } of edges) graph.setEdge(`${from}`, `${to}`, { weight: 1 });

  // An anchor holds the points of a border in one row, beyond all the boxes.
  const isBorder = new Set([...entries, ...exits].map(String));
  const anchor = (name, points, boxes, oriented) => {
    if (!points.length) return;
    graph.setNode(name, { width: 1, height: 0 });
    for (const point of points)
      graph.setEdge(...oriented(name, `${point}`), { weight: edges.length });
    for (const box of boxes.filter((each) => !isBorder.has(each))) {
      graph.setEdge(...oriented(name, box), { weight: 0, minlen: 2 });
    }
  };
  const [sources, sinks] = [graph.sources(), graph.sinks()];
  anchor("above", entries, sources, (name, other) => [name, other]);
  anchor("below", exits, sinks, (name, other) => [other, name]);
  dagre.layout(graph);

  const nodes = sizes.map((_, i) => graph.node(`${i}`));
  const isRow = new Set(nodes.map(({ y }) => y));
  const passed = edges.map(({ from, to }) =>
    graph
      .edge(`${from}`, `${to}`)
      .points.slice(1, -1)
      .filter(({ y }) => isRow.has(y)),
  );
  return { nodes, passed };
}

// Groups, down one axis in the order in which they run. Dagre would let them drift sideways.
// Edges with the same `lane` share one line beside the rows that they pass.
function stacked({ sizes, kinds, edges, entries, exits }) {
  const rows = [entries];
  kinds.forEach((kind, i) => {
    const isPort = kind === "input" || kind === "output";
    if (isPort && kind === kinds[i - 1] && rows.at(-1).length < PORTS_IN_A_ROW) rows.at(-1).push(i);
    else rows.push([i]);
  });
  rows.push(exits);

  const nodes = [];
  let top = 0;
  const bands = rows.map((members, row) => {
    const height = Math.max(0, ...members.map((i) => sizes[i][1]));
    const half = (sum(members, (i) => sizes[i][0] + GAP.across) - GAP.across) / 2;
    let left = -half;
    for (const i of members) {
      const [width] = sizes[i];
      nodes[i] = { x: left + width / 2, y: top + height / 2, width, height: sizes[i][1], row };
      left += width + GAP.across;
    }
    const band = { y: top + height / 2, reach: { "-1": half, 1: half } };
    top += height + (row === 0 ? GAP.layers : GAP.stack);
    return band;
  });

  const between = ({ from, to }) => bands.slice(nodes[from].row + 1, nodes[to].row);
  const longest = groupedBy(edges, ({ lane }) => lane)
    .map((same) => same.reduce((a, b) => (nodes[b.to].row > nodes[a.to].row ? b : a)))
    .filter((edge) => between(edge).length)
    .sort((a, b) => between(a).length - between(b).length);
  const lanes = new Map();
  for (const edge of longest) {
    const crossed = between(edge);
    const beside = (side) =>
      side * (Math.max(...crossed.map(({ reach }) => reach[side])) + GAP.across);
    const ends = [nodes[edge.from].x + edge.leaves, nodes[edge.to].x + edge.enters];
    const detour = (side) => sum(ends, (x) => Math.abs(beside(side) - x));
    const side = detour(1) < detour(-1) ? 1 : -1;
    lanes.set(edge.lane, beside(side));
    for (const { reach } of crossed)
      reach[side] = side * lanes.get(edge.lane) + GAP.lanes - GAP.across;
  }
  const passed = edges.map((edge) =>
    between(edge).map(({ y }) => ({ x: lanes.get(edge.lane), y })),
  );
  return { nodes, passed };
}

// A solution within its margins. Each point becomes a spot, with the `top` and `bottom` of its row.
function framed({ nodes, passed }) {
  const rows = new Map();
  for (const { y, height } of nodes) rows.set(y, Math.max(rows.get(y) ?? 0, height));
  const [all, boxes] = [[...nodes, ...passed.flat()], nodes.filter(({ height }) => height)];
  const least = (items, of) => items.reduce((found, item) => Math.min(found, of(item)), Infinity);
  const left = least(all, ({ x, width = 0 }) => x - width / 2) - MARGIN.side;
  const right = -least(all, ({ x, width = 0 }) => -x - width / 2) + MARGIN.side;
  const top = least(boxes, ({ y, height }) => y - height / 2) - MARGIN.top;
  const bottom = -least(boxes, ({ y, height }) => -y - height / 2) + MARGIN.bottom;
  const clamped = (y) => Math.max(0, Math.min(y, bottom) - top);
  const spot = ({ x, y }) => {
    const half = rows.get(y) / 2;
    return { x: x - left, y: y - top, top: clamped(y - half), bottom: clamped(y + half) };
  };
  const ways = passed.map((points) => points.map(spot));
  return { width: right - left, height: bottom - top, spots: nodes.map(spot), ways };
}
