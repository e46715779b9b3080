// The panel, with the overview or a list of hits.

const MOST_ENTRIES = 6;
const MOST_HITS = 100;

// What the panel can show, with how far that was scrolled.
const contents = (back, ...sections) => ({ parts: [back, ...sections].filter(Boolean), top: 0 });
let inPanel = contents();

// The focus would be lost with the button that held it.
function showPanel(next) {
  const panel = byId("panel");
  const hadFocus = panel.contains(document.activeElement);
  inPanel.top = panel.scrollTop;
  inPanel = next;
  panel.replaceChildren(...next.parts);
  panel.scrollTop = next.top;
  if (hadFocus) panel.focus();
}

// The overview and each list are drawn once, so the reader returns to them as they were left.
const keptContents = new Map();
function showKept(key, draw) {
  if (!keptContents.has(key)) keptContents.set(key, draw());
  showPanel(keptContents.get(key));
}

// A long list shows its head, and draws more on request.
function section(title, items, draw, most = MOST_ENTRIES) {
  if (!items.length) return null;
  const rest = (from, count) => {
    const left = items.length - from - count;
    const showMore = () => {
      const entries = rest(from + count, MOST_HITS);
      more.replaceWith(...entries);
      entries[0].focus();
    };
    const more = left > 0 && button("entry.muted", showMore, `${left} more…`);
    return [...items.slice(from, from + count).map(draw), more].filter(Boolean);
  };
  return element("section", element("h3", title), rest(0, most));
}

const pairs = (rows) =>
  element(
    "dl",
    rows.filter(Boolean).flatMap(([term, value]) => [element("dt", term), element("dd", value)]),
  );
const heading = (target, text, end) =>
  element("div.row", targetLabel(target), element("span", text), element("span.end", end));

// An entry of the overview that leads to the list of the ops behind it.
const listEntry = (kind, entry, ...lines) =>
  button(
    `entry.${toneOf(entry.target)}`,
    () => showHits({ list: listName(kind, entry), selected: null }),
    ...lines,
  );

function meter(label, share) {
  const bar = withStyle(element("div"), { width: `${share * 100}%` });
  return element(
    "div.meter",
    element("span", label),
    element("div.track", bar),
    element("span", percent(share)),
  );
}

function shareEntry(share) {
  const { target, role, device } = share;
  const what = [role !== "target" && role, device !== "cpu" && `on ${device}`]
    .filter(Boolean)
    .join(" ");
  const time = timeOfAll([...regions.values()].filter((group) => group.target === target));
  return listEntry(
    "target",
    share,
    heading(target, element("span.muted", what), counted(share.regions, "region")),
    meter("nodes", share.node_share),
    meter("arithmetic", share.operation_share),
    totalSeconds > 0 &&
      meter(time?.is_estimate ? "≈ time" : "time", (time?.seconds ?? 0) / totalSeconds),
  );
}

function suggestionEntry(suggestion) {
  const { target, ops, nodes, summary, caveat } = suggestion;
  return listEntry(
    "suggestion",
    suggestion,
    heading(target, element("b", ops.join(", ")), counted(nodes.length, "node")),
    element("p", summary),
    caveat && element("p.note", caveat),
  );
}

const reasonEntry = (kind) => (entry) =>
  listEntry(
    kind,
    entry,
    heading(entry.target, tally(entry.ops), counted(entry.nodes.length, "node")),
    element("p.muted", entry.reason),
  );

function splitsEntry(same) {
  const [{ target, reason }] = same;
  const lines = [heading(target, "", counted(same.length, "split")), element("p.muted", reason)];
  return listEntry("split", same, lines);
}

function transpositionEntry({ value, target, bytes, reason, step }) {
  const lines = [
    heading(target, element("span.name", value), bytesText(bytes)),
    element("p.muted", reason),
  ];
  return button(`entry.${toneOf(target)}`, () => goTo(steps[step]), lines);
}

function kernelEntry(kernel) {
  const [main, ...others] = kernel.steps.map((i) => steps[i]);
  const time = withSpeed(secondsText(kernel.seconds), kernel.operations, kernel.seconds);
  const lines = [
    heading(
      main.target,
      main.step.op + (others.length ? ` and ${counted(others.length, "other op")}` : ""),
      time,
    ),
    element("div.name.muted", main.name),
    kernel.count > 1 && element("p.muted", `over ${counted(kernel.count, "call")}`),
  ];
  return others.length
    ? listEntry("kernel", kernel, lines)
    : button("entry", () => goTo(main), lines);
}

function lossEntry(symbol) {
  const [group, time] = [regions.get(symbol), regionTimes.get(symbol)];
  const both = `${secondsText(regionSeconds(time))}, host ${secondsText(time.host_seconds)}`;
  const lines = [
    heading(group.target, `#${group.number} ${tally(group.region.ops)}`, both),
    element("div.name.muted", group.steps[0].name),
  ];
  return button("entry", () => goTo(group), lines);
}

function overheadEntry({ kind, name, region, count, seconds, bytes }) {
  const group = regions.get(region);
  const about = [kind, bytes > 0 && bytesText(bytes), count > 1 && counted(count, "time")];
  const lines = [
    element("div.row", element("span.name", name), element("span.end", secondsText(seconds))),
    element("p.muted", [...about, group && `for #${group.number}`].filter(Boolean).join(", ")),
  ];
  return group ? button("entry", () => goTo(group), lines) : element("div.entry", lines);
}

function crossingsEntry(same) {
  const amount = `${counted(same.length, "tensor")}, ${bytesText(sum(same, (each) => each.bytes))}`;
  return element("div.entry", heading(same[0].source, ["→ ", targetLabel(same[0].target)], amount));
}

function itemEntry(item, end = timeText(timeOf(item))) {
  const what = item.region ? `Region #${item.number}` : (item.step?.op ?? item.kind);
  const row = element(
    "div.row",
    element(`span.target.${toneOf(item.target)}`, what),
    element("span.name", item.region?.symbol ?? item.name),
    end && element("span.end", end),
  );
  return button("entry", () => goTo(item), row);
}

function profileSection({ seconds, threads, runs, inputs: shapes }) {
  const run = `${secondsText(seconds)}, the median of ${runs} on ${counted(threads, "thread")}`;
  const sizes = Object.entries(shapes).map(([name, shape]) => [name, `[${shape.join(", ")}]`]);
  return element("section", element("h3", "Profile"), pairs([["a run", run], ...sizes]));
}

function openSizesSection() {
  const count = facts.open_sizes.length;
  const title = `${counted(count, "open size")} ${count > 1 ? "count" : "counts"} as 1`;
  const names = facts.open_sizes.map((name) => element("div.name", name));
  return count > 0 && element("section", element("details", element("summary.note", title), names));
}

function legend() {
  const line = (kind) => element(`span.sample.${kind}`);
  const rows = [
    ["node", "one of the ONNX file"],
    ["op", "what backends are offered: a node, a part of one, or several"],
    [element("span.flag"), "a target declined this op"],
    [line("fused"), "matched by one rule"],
    facts.copies.length > 0 && [line("copied"), "copied between devices"],
    times && [line("timed"), "time, beside the slowest op's"],
    times && ["≈", "not measured: a kernel's time, shared among its ops by their arithmetic"],
  ];
  return element("section.muted", element("h3", "Key"), pairs(rows));
}

function overview() {
  const losses = times?.slower_than_host ?? [];
  const overheads = (times?.overheads ?? []).toSorted((a, b) => b.seconds - a.seconds);
  const overhead = shareText(sum(overheads, (each) => each.seconds));
  return contents(
    null,
    section("Targets", facts.targets, shareEntry),
    section("Implement next", facts.suggestions, suggestionEntry, 3),
    section("Notes", facts.warnings, (text) => element("p.entry.note", text)),
    openSizesSection(),
    times?.run && profileSection(times.run),
    section(`Slower than the host: ${counted(losses.length, "region")}`, losses, lossEntry, 5),
    section("Slowest kernels", kernels, kernelEntry, 5),
    section(["Copies and hooks: ", element("span.figure", overhead)], overheads, overheadEntry, 5),
    section("Declined", facts.rejected, reasonEntry("declined")),
    section("Near misses", facts.near_misses, reasonEntry("near")),
    section("Why regions did not merge", splitsByReason, splitsEntry),
    section("Transposed", [...transpositions.values()], transpositionEntry, 3),
    section(
      "Between targets",
      groupedBy(facts.crossings, (c) => `${c.source} ${c.target}`),
      crossingsEntry,
    ),
    legend(),
  );
}

function hitList({ title, hits, nodes, removed = [] }) {
  const gone = ([name, op]) =>
    element("div.entry.row", element("span.target", op), element("span.name", name));
  const counts = groupedBy(hits, (item) => item.kind).map((same) =>
    counted(same.length, same[0].step ? "op" : same[0].kind),
  );
  if (nodes) counts.push(`from ${counted(nodes, "node")}`);
  const advice = hits.length ? "Press Enter to visit each in turn." : "Nothing in the graph.";
  return contents(
    button("back", clear, "← Overview"),
    element("section", element("b", title), element("p.muted", advice)),
    section(counts.join(", "), hits, (item) => itemEntry(item), MOST_HITS),
    section("Folded or simplified away", removed, gone),
  );
}
