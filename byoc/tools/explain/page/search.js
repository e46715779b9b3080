// Lists of hits: what a query finds, and the ops behind each entry of the overview.
// A list is { title, hits }, with the ONNX `nodes` that it stands for or the `removed` ones.

function leavesNamed(names) {
  const wanted = new Set(names);
  return steps.filter((leaf) => leaf.step.nodes.some((name) => wanted.has(name)));
}

const ofNodes = (title, names) => ({ title, hits: leavesNamed(names), nodes: new Set(names).size });
const ofReason = ({ target, reason, nodes }) => ofNodes(`${target}: ${reason}`, nodes);

// The host's splits mirror those of the other targets.
const splitsOfTargets = facts.splits.filter(({ target }) => tones.get(target) !== "host");
const splitsByReason = groupedBy(
  splitsOfTargets.length ? splitsOfTargets : facts.splits,
  ({ target, reason }) => `${target} ${reason}`,
);
const kernels = (times?.kernels ?? []).toSorted((a, b) => b.seconds - a.seconds);
const transpositions = new Map(
  facts.transpositions.toSorted((a, b) => b.bytes - a.bytes).map((each) => [each.step, each]),
);

// For each kind of entry: the entries, and the list behind one. "declined.2" names such a list.
const LISTS = new Map(
  Object.entries({
    target: [
      facts.targets,
      ({ target }) => ({ title: `On ${target}`, hits: steps.filter((s) => s.target === target) }),
    ],
    suggestion: [
      facts.suggestions,
      ({ target, ops, nodes }) =>
        ofNodes(`What ${target} would gain with ${ops.join(", ")}`, nodes),
    ],
    declined: [facts.rejected, ofReason],
    near: [facts.near_misses, ofReason],
    split: [
      splitsByReason,
      (same) => ofReason({ ...same[0], nodes: same.flatMap((split) => split.between) }),
    ],
    kernel: [
      kernels,
      (kernel) => ({
        title: `One kernel, of ${secondsText(kernel.seconds)}`,
        hits: kernel.steps.map((i) => steps[i]),
      }),
    ],
  }),
);

const listName = (kind, entry) => `${kind}.${LISTS.get(kind)[0].indexOf(entry)}`;

function listNamed(name) {
  const [kind, index] = name.split(".");
  const [entries, listOf] = LISTS.get(kind) ?? [[]];
  const entry = entries[Number(index)];
  return entry ? listOf(entry) : null;
}

// The names that an item goes by, in the file and in the compiler.
function namesOf({ step, region, name }) {
  if (region) return [region.symbol];
  if (!step) return [name];
  const tensors = [...step.inputs.filter((tensor) => tensor.is_constant), ...step.outputs];
  const written = step.nodes.flatMap((node) => writtenNodes.get(node)?.outputs ?? []);
  return [...step.nodes, ...tensors.map((tensor) => tensor.name), ...written];
}

const lowerLines = (lines) => lines.join("\n").toLowerCase();

function wordsOf(item) {
  const { op, ops = [], rule, region } = item.step ?? {};
  return (item.words ??= lowerLines([...namesOf(item), op, ...ops, rule, region]));
}

// Why an op was declined or added, or why a region did not merge with the one before it.
function reasonsOf({ step, region, index }) {
  const splits = region ? facts.splits.filter(({ second }) => second === region.symbol) : [];
  const pairs = step
    ? [step.declined, step.near_misses].flatMap(Object.entries)
    : splits.map(({ target, reason }) => [target, reason]);
  const added = step && transpositions.get(index)?.reason;
  return lowerLines([...pairs.map((pair) => pair.join(": ")), added]);
}

// Every word must occur, and words in quotes together. What has exactly such a name comes first.
// Reasons mention other ops, so they count only if nothing else fits.
function listFound(query) {
  const quoted = /(?<!\S)(['"])(.+?)(?:\1[,:]?(?!\S)|$)|\S+/g;
  const words = [...query.matchAll(quoted)].map((match) => match[2] ?? match[0]);
  const fits = (text) => words.every((word) => text.includes(word.toLowerCase()));
  const isExact = (item) => namesOf(item).some((name) => name === query || words.includes(name));
  const number = Number(query.match(/^\s*(?:region\s*)?#(\d+)\s*$/i)?.[1]);
  const numbered = [...regions.values()].filter((group) => group.number === number);
  const items = [...leaves, ...regions.values()];
  const named = items.filter((item) => fits(wordsOf(item)));
  const hits = named.length ? named : items.filter((item) => fits(wordsOf(item) + reasonsOf(item)));
  const exact = new Set(hits.filter(isExact));
  return {
    title: `“${query}”`,
    hits: [...new Set([...numbered, ...exact, ...hits])],
    removed: Object.entries(facts.removed).filter((pair) => fits(lowerLines(pair))),
  };
}
