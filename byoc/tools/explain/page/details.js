// What the panel says of the selected step, region, input or output.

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

function timeRow({ seconds }, operations) {
  if (!totalSeconds) return null;
  const speed = seconds > 0 && operations > 0 ? `, ${operationsText(operations / seconds)}/s` : "";
  return ["time", `${secondsText(seconds)} (${percent(seconds / totalSeconds)})${speed}`];
}

const arithmeticRow = (count) => [
  "arithmetic",
  `${operationsText(count)} (${percent(count / (facts.operations || 1))})`,
];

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
    timeRow(leaf, step.operations),
  ]);
  const origin = (name, i) =>
    element("div.row", element("span.name", name), element("span.end", step.ops[i]));
  const result = (tensor) =>
    element(
      "div.entry",
      element("div.name", tensor.name),
      element("div.row.muted", tensor.type, element("span.end", bytesText(tensor.bytes))),
    );
  const attributes = Object.entries(step.attributes);
  return [
    element("section", element("h2", step.op), element("p.name.muted.entry", leaf.name), summary),
    section("Declined by", Object.entries(step.declined), refusal),
    section(
      "Matched together with",
      step.match.filter((i) => i !== leaf.index),
      (i) => leafEntry(steps[i]),
    ),
    section("In the ONNX file", step.ops.join() === step.op ? [] : step.nodes, origin, MOST_HITS),
    section("Attributes", attributes.length ? [attributes] : [], pairs),
    section("Inputs", step.inputs, tensorEntry),
    section("Outputs", step.outputs, result),
    section("Read by", leaf.readers, (reader) => leafEntry(reader, reader.target)),
  ];
}

function regionSections(group) {
  const { region } = group;
  const summary = pairs([
    ["runs on", [targetLabel(region.target), ` (${region.device})`]],
    ["nodes", `${region.nodes.length}: ${tally(region.ops)}`],
    arithmeticRow(region.operations),
    timeRow(group, region.operations),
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
    section("Ops", group.steps, (leaf) => leafEntry(leaf), 12),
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
    section("Comes from", source ? [source] : [], (each) => leafEntry(each)),
    section("Read by", leaf.readers, (reader) => leafEntry(reader, reader.target)),
  ];
}

function showItem(item, back) {
  showPanel(
    back,
    ...({ step: stepSections, region: regionSections }[item.kind] ?? portSections)(item),
  );
}
