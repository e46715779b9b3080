// What the panel says of the selected step, region, part, input or output.

function tensorEntry(tensor) {
  const source = sourceOf(tensor);
  const from = source?.step
    ? ["from ", source.step.op, " on ", targetLabel(source.target)]
    : tensor.is_constant
      ? "constant"
      : "input";
  const lines = [
    element("div.name", tensor.name),
    element("div.row.muted", tensor.type, element("span.end", from)),
  ];
  return source ? button("entry", () => goTo(source), lines) : element("div.entry", lines);
}

function timeRow(item) {
  const time = timeOf(item);
  if (!time) return times && ["time", "no kernel ran for it"];
  return [
    "time",
    time.is_estimate ? `≈${shareText(time.seconds)}, an estimate` : shareText(time.seconds),
  ];
}

function regionTimeRows(group) {
  const time = regionTimes.get(group.region.symbol);
  if (!time) return [timeRow(group)];
  const { kernel_seconds, copy_seconds, hook_seconds, host_seconds, operations } = time;
  const verdict = isSlowerThanHost(group) && element("span.note", ", which is faster");
  return [
    timeRow(group),
    ["kernels", withSpeed(secondsText(kernel_seconds), operations, kernel_seconds)],
    copy_seconds > 0 && ["copies", secondsText(copy_seconds)],
    hook_seconds > 0 && ["hooks", secondsText(hook_seconds)],
    host_seconds !== null && ["on the host", [secondsText(host_seconds), verdict]],
  ];
}

const arithmeticRow = (count) => [
  "arithmetic",
  `${operationsText(count)} (${percent(count / (facts.operations || 1))})`,
];

// The compiler starts the names of its own tensors with an underscore.
const isInterim = ({ name }) =>
  name.startsWith("_") && ![...writtenNodes.values()].some(({ outputs }) => outputs.includes(name));

// A node as the file has it, whatever the compiler made of it.
function writtenEntry(name, leaf) {
  const { op, attributes, outputs: results } = writtenNodes.get(name) ?? {};
  const parts = leavesNamed([name]);
  const split = `This node was split into ${counted(parts.length, "op")}.`;
  const rewritten =
    results?.length > 0 &&
    leaf.step.outputs.every(isInterim) &&
    "This node was rewritten: this op's result is no tensor of the file.";
  const note = parts.length > 1 ? `${split} This is op ${parts.indexOf(leaf) + 1}.` : rewritten;
  return element(
    "div",
    element("div.row", element("span.name", name), element("span.end", op)),
    pairs([
      ...Object.entries(attributes ?? {}),
      ...(results ?? []).map((result) => ["gives", element("span.name", result)]),
    ]),
    note && element("p.note", note),
    parts.filter((part) => part !== leaf).map((part) => itemEntry(part)),
  );
}

function stepSections(leaf) {
  const { step } = leaf;
  const region = regions.get(step.region);
  const refusal = ([target, reason]) =>
    element(
      "div.entry",
      targetLabel(target),
      element("p", reason),
      Object.hasOwn(step.near_misses, target) &&
        element("p.note", `Near miss: ${step.near_misses[target]}`),
    );
  const summary = pairs([
    ["runs on", targetLabel(step.target)],
    region && ["region", button("name", () => goTo(region), `#${region.number} ${step.region}`)],
    step.rule && ["rule", step.rule],
    step.inside.length > 0 && ["inside", step.inside.join(", ")],
    arithmeticRow(step.operations),
    timeRow(leaf),
  ]);
  const cause = transpositions.get(leaf.index)?.reason;
  const added =
    !step.nodes.length &&
    element("p.note", `The compiler added this op${cause ? `: ${cause}` : ""}.`);
  const result = (tensor) =>
    element(
      "div.entry",
      element("div.name", tensor.name),
      element("div.row.muted", tensor.type, element("span.end", bytesText(tensor.bytes))),
    );
  const attributes = Object.entries(step.attributes);
  return [
    element(
      "section",
      element("h2", step.op),
      element("p.name.muted.entry", leaf.name),
      summary,
      added,
    ),
    section("Declined by", Object.entries(step.declined), refusal),
    section(
      "Matched together with",
      step.match.filter((i) => i !== leaf.index),
      (i) => itemEntry(steps[i]),
    ),
    section("In the ONNX file", step.nodes, (name) => writtenEntry(name, leaf)),
    section(
      "Measured in",
      kernels.filter((kernel) => kernel.steps.includes(leaf.index)),
      kernelEntry,
    ),
    section("Attributes, as offered", attributes.length ? [attributes] : [], pairs),
    section("Inputs", step.inputs, tensorEntry),
    section("Outputs", step.outputs, result),
    section("Read by", leaf.readers, (reader) => itemEntry(reader, reader.target)),
  ];
}

function regionSections(group) {
  const { region } = group;
  const summary = pairs([
    ["runs on", [targetLabel(region.target), ` (${region.device})`]],
    ["holds", `${counted(group.steps.length, "op")}, from ${counted(region.nodes.length, "node")}`],
    ["nodes", tally(region.ops)],
    arithmeticRow(region.operations),
    ...regionTimeRows(group),
    ["reads", bytesText(region.bytes_in)],
    ["gives", bytesText(region.bytes_out)],
  ]);
  const apart = (split) => {
    const other = regions.get(split.first === region.symbol ? split.second : split.first);
    return button(
      "entry",
      () => goTo(other),
      element("b", `#${other.number}`),
      element("p.muted", split.reason),
    );
  };
  return [
    element(
      "section",
      element("h2", `Region #${group.number}`),
      element("p.name.muted.entry", region.symbol),
      summary,
    ),
    section(
      "Not merged with",
      facts.splits.filter((s) => [s.first, s.second].includes(region.symbol)),
      apart,
    ),
    section("Ops", group.steps, (leaf) => itemEntry(leaf), 12),
  ];
}

function partSections(group) {
  const summary = pairs([["holds", counted(group.steps.length, "op")], timeRow(group)]);
  return [
    element("section", element("h2", rangeOf(group)), summary),
    section("Ops", group.steps, (leaf) => itemEntry(leaf), 12),
  ];
}

function portSections(leaf) {
  const source = leaf.kind === "output" && sourceOf(leaf.tensor);
  const summary = pairs([
    ["type", leaf.tensor.type],
    ["size", bytesText(leaf.tensor.bytes)],
  ]);
  return [
    element(
      "section",
      element("h2", `Model ${leaf.kind}`),
      element("p.name.muted.entry", leaf.name),
      summary,
    ),
    section("Comes from", source ? [source] : [], (each) => itemEntry(each)),
    section("Read by", leaf.readers, (reader) => itemEntry(reader, reader.target)),
  ];
}

function showItem(item, back) {
  const sections = { step: stepSections, region: regionSections, part: partSections }[item.kind];
  showPanel(contents(back, ...(sections ?? portSections)(item)));
}
