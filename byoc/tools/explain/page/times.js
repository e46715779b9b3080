// A profile's times. Only kernels, copies and hooks are measured: any share of one is an estimate.

const { times } = facts;
const regionTimes = new Map(times?.regions.map((region) => [region.symbol, region]));
const regionSeconds = (time) => time.kernel_seconds + time.copy_seconds + time.hook_seconds;
const isSlowerThanHost = (group) => times?.slower_than_host.includes(group.region?.symbol);
const totalSeconds = times
  ? sum([...times.ops, ...times.overheads], (time) => time?.seconds ?? 0)
  : 0;

// { seconds, is_estimate }, or null for what did not run.
function timeOf(item) {
  if (!times) return null;
  if (item.step) return times.ops[item.index];
  const measured = regionTimes.get(item.region?.symbol);
  if (measured) return { seconds: regionSeconds(measured), is_estimate: false };
  return timeOfAll(item.children ?? []);
}

function timeOfAll(items) {
  const parts = items.map(timeOf).filter(Boolean);
  const is_estimate = parts.some((part) => part.is_estimate);
  return parts.length ? { seconds: sum(parts, (part) => part.seconds), is_estimate } : null;
}

const timeText = (time) => time && `${time.is_estimate ? "≈" : ""}${secondsText(time.seconds)}`;
const shareText = (seconds) =>
  `${secondsText(seconds)} (${percent(seconds / (totalSeconds || 1))})`;

// A speed comes from the profile's own count, which has its sizes and the trips of its loops.
const withSpeed = (text, operations, seconds) =>
  operations > 0 && seconds > 0 ? `${text}, ${operationsText(operations / seconds)}/s` : text;
