// The facts, and how they are put into words and elements. Text is never parsed as markup.

const facts = JSON.parse(document.getElementById("facts").textContent);
const byId = (id) => document.getElementById(id);
const sum = (items, amount) => items.reduce((total, item) => total + amount(item), 0);
const writtenNodes = new Map(Object.entries(facts.written));

// element("div.row.muted", child, "text", ...). Children that are false or null are left out.
function element(spelling, ...children) {
  const [tag, ...classes] = spelling.split(".");
  const made = document.createElement(tag);
  made.className = classes.join(" ");
  made.append(...children.flat().filter(Boolean));
  return made;
}

function button(classes, onClick, ...children) {
  const made = element(`button.${classes}`, ...children);
  made.addEventListener("click", onClick);
  return made;
}

function withStyle(made, style) {
  Object.assign(made.style, style);
  return made;
}

const TONES = 6;
const tones = new Map(
  facts.targets.map(({ target, role }, i) => [target, role === "target" ? i % TONES : role]),
);
const toneOf = (target) => `tone-${tones.get(target) ?? "none"}`;
const targetLabel = (target) => element(`span.target.${toneOf(target)}`, target ?? "executor");

function scaled(amount, units) {
  let step = 0;
  for (; amount >= 999.5 && step < units.length - 1; step++) amount /= 1000;
  return `${Number(amount.toPrecision(3))} ${units[step]}`;
}

const bytesText = (bytes) => scaled(bytes, ["B", "kB", "MB", "GB", "TB"]);
const operationsText = (count) => scaled(count, ["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"]);
const secondsText = (time) => scaled(Math.round(time * 1e9), ["ns", "µs", "ms", "s"]);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// Only nothing is 0%, and only all is 100%.
function percent(share) {
  if (share > 0 && share < 0.001) return "<0.1%";
  if (share > 0.999 && share < 1 - 1e-12) return ">99.9%";
  return `${Number((share * 100).toFixed(1))}%`;
}

function groupedBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return [...groups.values()].sort((a, b) => b.length - a.length);
}

function tally(ops) {
  const spelled = (same) => (same.length > 1 ? `${same[0]} ×${same.length}` : same[0]);
  return groupedBy(ops, (op) => op)
    .map(spelled)
    .join(", ");
}

// Names differ at their ends.
const tail = (name, length) => (name.length > length ? `…${name.slice(1 - length)}` : name);

function commonScope(names) {
  let scope = names[0]?.split("/").slice(0, -1) ?? [];
  for (const name of names) {
    const parts = name.split("/");
    const differing = scope.findIndex((part, i) => part !== parts[i]);
    if (differing >= 0) scope = scope.slice(0, differing);
  }
  return scope.join("/");
}
