// The panel, with the overview or a list of hits.

const MOST_ENTRIES = 6;
const MOST_HITS = 100;

function showPanel(back, ...sections) {
  byId("panel").replaceChildren(...[back, ...sections].filter(Boolean));
  byId("panel").scrollTop = 0;
}

// A long list shows its head, and draws more on request.
function section(title, items, draw, most = MOST_ENTRIES) {
  if (!items.length) return null;
  const rest = (from, count) => {
    const left = items.length - from - count;
    const more =
      left > 0 &&
      button(
        "entry.muted",
        () => more.replaceWith(...rest(from + count, MOST_HITS)),
        `${left} more…`,
      );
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
  element("div.row", targetLabel(target), element("span.clipped", text), element("span.end", end));
const leavesNamed = (names) => {
  const wanted = new Set(names);
  return steps.filter((leaf) => leaf.step.nodes.some((name) => wanted.has(name)));
};

function meter(label, share) {
  const bar = withStyle(element("div"), { width: `${share * 100}%` });
  return element(
    "div.meter",
    element("span", label),
    element("div.track", bar),
    element("span", percent(share)),
  );
}

function shareEntry({ target, role, device, regions: count, node_share, operation_share }) {
  const own = steps.filter((leaf) => leaf.target === target);
  const what = [role !== "target" && role, device !== "cpu" && `on ${device}`]
    .filter(Boolean)
    .join(" ");
  return button(
    `entry.${toneOf(target)}`,
    () => showHits(`On ${target}`, own),
    heading(target, element("span.muted", what), counted(count, "region")),
    meter("nodes", node_share),
    meter("arithmetic", operation_share),
    totalSeconds > 0 && meter("time", sum(own, (leaf) => leaf.seconds) / totalSeconds),
  );
}

function suggestionEntry({ target, ops, nodes, summary, caveat }) {
  const op = ops.join(", ");
  return button(
    "entry",
    () => showHits(`What ${target} would gain with ${op}`, leavesNamed(nodes)),
    heading(target, element("b", op), counted(nodes.length, "node")),
    element("p", summary),
    caveat && element("p.note", caveat),
  );
}

function reasonEntry({ target, reason, ops, nodes }) {
  const lines = [
    heading(target, tally(ops), counted(nodes.length, "node")),
    element("p.muted", reason),
  ];
  return button("entry", () => showHits(`${target}: ${reason}`, leavesNamed(nodes)), lines);
}

function splitsEntry(same) {
  const [{ target, reason }] = same;
  const lines = [heading(target, "", counted(same.length, "time")), element("p.muted", reason)];
  return button(
    "entry",
    () => showHits(`${target}: ${reason}`, leavesNamed(same.flatMap((s) => s.between))),
    lines,
  );
}

function crossingsEntry(same) {
  const amount = `${counted(same.length, "tensor")}, ${bytesText(sum(same, (each) => each.bytes))}`;
  return element("div.entry", heading(same[0].source, ["→ ", targetLabel(same[0].target)], amount));
}

function leafEntry(leaf, end = facts.seconds && leaf.step && secondsText(leaf.seconds)) {
  const op = element(`span.target.${toneOf(leaf.target)}`, leaf.step?.op ?? leaf.kind);
  const row = element(
    "div.row",
    op,
    element("span.name.clipped", tail(leaf.name, end ? 32 : 40)),
    end && element("span.end", end),
  );
  return button("entry", () => goTo(leaf), row);
}

function legend() {
  const line = (kind) => element(`span.sample.${kind}`);
  const rows = [
    [element("span.flag"), "a target declined this op"],
    [line("fused"), "matched by one rule"],
    facts.copies.length > 0 && [line("copied"), "copied between devices"],
    facts.seconds && [line("timed"), "time, which the ops of one kernel share by their arithmetic"],
  ];
  return element("section.muted", element("h3", "Key"), pairs(rows));
}

function showOverview() {
  const open = facts.open_sizes.length
    ? [`Open sizes count as 1: ${facts.open_sizes.join(", ")}`]
    : [];
  const splits = facts.splits.filter(({ target }) => tones.get(target) !== "host"); // which mirror the others
  const timed = steps.filter((leaf) => leaf.seconds > 0).sort((a, b) => b.seconds - a.seconds);
  showPanel(
    null,
    section("Targets", facts.targets, shareEntry),
    section("Notes", [...facts.warnings, ...open], (text) => element("p.entry.note", text)),
    section("Implement next", facts.suggestions, suggestionEntry, 3),
    section("Slowest", timed, (leaf) => leafEntry(leaf), 5),
    section("Declined", facts.rejected, reasonEntry),
    section("Near misses", facts.near_misses, reasonEntry),
    section(
      "Why regions did not merge",
      groupedBy(splits.length ? splits : facts.splits, (s) => `${s.target} ${s.reason}`),
      splitsEntry,
    ),
    section(
      "Between targets",
      groupedBy(facts.crossings, (c) => `${c.source} ${c.target}`),
      crossingsEntry,
    ),
    legend(),
  );
}

function showHitList(title, hits, removed) {
  const gone = ([name, op]) =>
    element("div.entry.row", element("span.target", op), element("span.name", name));
  showPanel(
    button("back", clear, "← Overview"),
    element(
      "section",
      element("b", title),
      element(
        "p.muted",
        hits.length ? "Press Enter to visit each in turn." : "Nothing in the graph.",
      ),
    ),
    section(counted(hits.length, "hit"), hits, (leaf) => leafEntry(leaf), MOST_HITS),
    section("Folded or simplified away", removed, gone),
  );
}
