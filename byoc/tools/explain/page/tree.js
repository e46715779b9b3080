// The graph as a tree of groups that fold: regions, and parts of whatever is too long.
// No group has many children, so no single layout is slow, however large the model is.

const MOST_CHILDREN = 48;

const steps = facts.steps.map((step, index) => ({
  kind: "step",
  index,
  step,
  target: step.target,
  name: step.nodes[0] ?? step.outputs[0]?.name ?? "",
  readers: [],
}));
const portOf = (kind) => (tensor) => ({ kind, tensor, name: tensor.name, readers: [] });
const inputs = facts.inputs.map(portOf("input"));
const outputs = facts.outputs.map(portOf("output"));
const leaves = [...inputs, ...steps, ...outputs];
const inputsByName = new Map(inputs.map((input) => [input.name, input]));
const deviceOf = new Map(facts.targets.map(({ target, device }) => [target, device]));

function sourceOf(tensor) {
  if (tensor.source !== null) return steps[tensor.source];
  return tensor.is_constant ? undefined : inputsByName.get(tensor.name);
}

// A flow is one tensor, on its way from a leaf to all that read it.
const flows = new Map();
for (const reader of [...steps, ...outputs]) {
  for (const tensor of reader.step?.inputs ?? [reader.tensor]) {
    const source = sourceOf(tensor);
    if (!source) continue;
    const key = JSON.stringify([tensor.source, tensor.name]);
    if (!flows.has(key)) flows.set(key, { id: flows.size, tensor, source, readers: new Set() });
    flows.get(key).readers.add(reader);
    if (!source.readers.includes(reader)) source.readers.push(reader);
  }
}

const leavesOf = (item) => item.leaves ?? [item];
const groups = [];

function groupOf(kind, items, more) {
  const children = inParts(items, more?.target);
  const group = { kind, children, leaves: children.flatMap(leavesOf), links: new Map(), ...more };
  group.steps = group.leaves.filter((leaf) => leaf.step);
  for (const child of children) child.parent = group;
  groups.push(group);
  return group;
}

// Cut where the fewest tensors pass and, among such places, between the outermost scopes of names.
function inParts(items, target) {
  if (items.length <= MOST_CHILDREN) return items;
  const passing = tensorsPassing(items);
  const depth = (at) =>
    commonScope([leavesOf(items[at - 1]).at(-1).name, leavesOf(items[at])[0].name]);
  const cost = (at) => passing[at] * 1000 + depth(at).length;
  const parts = [];
  for (let start = 0; start < items.length; ) {
    let end = items.length;
    if (end - start > MOST_CHILDREN) {
      end = start + MOST_CHILDREN / 4;
      const last = Math.min(start + MOST_CHILDREN, items.length - MOST_CHILDREN / 4);
      for (let at = end; at <= last; at++) if (cost(at) <= cost(end)) end = at;
    }
    parts.push(groupOf("part", items.slice(start, end), { target }));
    start = end;
  }
  return inParts(parts, target);
}

// For each position, how many leaves before it are read at it or after it.
function tensorsPassing(items) {
  const position = new Map(items.flatMap((item, i) => leavesOf(item).map((leaf) => [leaf, i])));
  const passing = new Array(items.length + 1).fill(0);
  for (const [leaf, from] of position) {
    passing[from + 1]++;
    passing[
      leaf.readers.reduce((to, reader) => Math.max(to, position.get(reader) ?? 0), from) + 1
    ]--;
  }
  passing.forEach((change, i) => (passing[i] = change + (passing[i - 1] ?? 0)));
  return passing;
}

const stepsByRegion = new Map(
  groupedBy(steps, (leaf) => leaf.step.region).map((same) => [same[0].step.region, same]),
);
const regions = new Map(
  facts.regions.map((region, i) => [
    region.symbol,
    groupOf("region", stepsByRegion.get(region.symbol), {
      region,
      target: region.target,
      number: i + 1,
    }),
  ]),
);

// An input stands just before its first reader, and an output just after its source.
function topLevel() {
  const itemOf = (leaf) => regions.get(leaf.step?.region) ?? leaf;
  const items = new Set(inputs.filter((input) => !input.readers[0]?.step));
  for (const item of new Set(steps.map(itemOf))) {
    const own = leavesOf(item);
    const read = own.flatMap((leaf) => leaf.step.inputs.map(sourceOf));
    const results = own.flatMap((leaf) => leaf.readers).filter((leaf) => leaf.kind === "output");
    for (const each of [...read.filter((leaf) => leaf?.kind === "input"), item, ...results])
      items.add(each);
  }
  return [...new Set([...items, ...outputs])];
}

const root = groupOf("root", topLevel(), { isOpen: true });

function ancestry(item) {
  const line = [];
  for (; item; item = item.parent) line.unshift(item);
  return line;
}

// A link is the stretch of a flow inside one group. A missing end is the group's own border.
function link(group, flow, from, to, reader) {
  const key = [flow.id, group.children.indexOf(from), group.children.indexOf(to)].join();
  if (!group.links.has(key)) group.links.set(key, { flow, from, to, readers: [] });
  group.links.get(key).readers.push(reader);
}

for (const flow of flows.values()) {
  const up = ancestry(flow.source);
  for (const reader of flow.readers) {
    const down = ancestry(reader);
    const fork = up.findIndex((item, i) => item !== down[i]);
    link(up[fork - 1], flow, up[fork], down[fork], reader);
    for (const item of up.slice(fork + 1)) link(item.parent, flow, item, null, reader);
    for (const item of down.slice(fork + 1)) link(item.parent, flow, null, item, reader);
  }
}
