// The reader's place, kept in the browser's history so that Back, a reload and a link return to it.
// The address has what is selected and listed. The history's own state has the folds and the scroll.

// A place is { selected, query, list, isListing }: the last says that the panel shows the hits.
const NOWHERE = { selected: null, query: "", list: "", isListing: false };

const namesakesOf = (leaf) =>
  leaves.filter(({ kind, name }) => kind === leaf.kind && name === leaf.name);

function fieldsOf(item) {
  if (item.region) return { region: item.number };
  if (item.children) return { part: groups.indexOf(item) };
  const earlier = namesakesOf(item).indexOf(item);
  return { [item.step ? "node" : item.kind]: item.name, op: earlier && earlier + 1 };
}

function addressOf({ selected, query, list, isListing }) {
  const fields = { ...(selected && fieldsOf(selected)), q: query, list };
  if (selected && isListing) fields.panel = "hits";
  const given = Object.entries(fields).filter(([key, value]) => value || key === "part");
  return `#${new URLSearchParams(given)}`.replaceAll("%2F", "/");
}

function itemAt(fields) {
  if (fields.has("region")) return [...regions.values()][fields.get("region") - 1];
  if (fields.has("part")) return groups.slice(0, -1)[Number(fields.get("part"))];
  const first = leaves.find((leaf) => leaf.name === fields.get(leaf.step ? "node" : leaf.kind));
  if (first) return namesakesOf(first)[(fields.get("op") ?? 1) - 1] ?? first;
  return leavesNamed([fields.get("node")])[0];
}

// A node that is not in the graph is searched for, which tells whether it was simplified away.
function placeInAddress() {
  const fields = new URLSearchParams(location.hash.slice(1));
  const selected = itemAt(fields) ?? null;
  const query = fields.get("q") ?? (selected ? "" : (fields.get("node") ?? ""));
  const isListing = !selected || fields.get("panel") === "hits";
  return { selected, query, list: fields.get("list") ?? "", isListing };
}

function saveView() {
  const open = groups.flatMap((group, i) => (group.isOpen ? [i] : []));
  const { scrollLeft: left, scrollTop: top } = viewport;
  history.replaceState({ groups: groups.length, open, zoom: view.zoom, left, top }, "");
}

// Browsers limit how often a page may write its history.
let saving;
function saveViewSoon() {
  clearTimeout(saving);
  saving = setTimeout(saveView, 150);
}

// Whether there was a view to return to. The file may have been written again since.
function restoreView() {
  clearTimeout(saving);
  const saved = history.state;
  if (saved?.groups !== groups.length) return false;
  const open = new Set(saved.open);
  groups.forEach((group, i) => setOpen(group, open.has(i)));
  view.zoom = saved.zoom;
  redraw();
  viewport.scrollTo(saved.left, saved.top);
  return true;
}

// Call this before the view moves. A place that only refines the last one takes its entry.
function record(place, isRefinement) {
  const address = addressOf(place);
  if (isRefinement || address === (location.hash || "#")) history.replaceState(null, "", address);
  else {
    saveView();
    history.pushState(null, "", address);
  }
  saveViewSoon();
}
