// Turns the data into lanes. A lane has rows, and a row has items that do not overlap, in order of time.
// Times are in nanoseconds, and lengths are in CSS pixels.

const data = JSON.parse(document.getElementById("data").textContent);

const ROW_HEIGHT = 18;
const STRIP_HEIGHT = 15;
const LANE_PADDING = 3;
// A service may have hundreds of calls under way. The rows after the first few then become thin.
const FULL_ROWS = 3;
const THIN_ROWS_HEIGHT = 54;
const THINNEST_ROW = 2;

const UNITS = [
  [1e9, "s"],
  [1e6, "ms"],
  [1e3, "µs"],
  [1, "ns"],
];

/** Writes a time with enough digits to show a difference of `step`, as in "1.25 ms" or "2 h 5 min 3 s". */
function formatTime(time, step = time / 1000) {
  if (time === 0) return "0";
  const [unit, symbol] = UNITS.find(([size]) => time >= size) ?? UNITS.at(-1);
  const digits = Math.max(0, Math.ceil(Math.log10(unit / Math.max(step, 1)) - 1e-9));
  const value = Number((time / unit).toFixed(digits));
  if (unit < 1e9 || value < 120) return `${value.toFixed(digits)} ${symbol}`;
  const parts = [
    [Math.floor(value / 3600), "h"],
    [Math.floor(value / 60) % 60, "min"],
    [(value % 60).toFixed(digits), "s"],
  ];
  return parts
    .filter(([count]) => count > 0)
    .map((part) => part.join(" "))
    .join(" ");
}

/** The index of the first item that ends at `time` or later. */
function firstEndingFrom(items, time) {
  let [low, high] = [0, items.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (items[middle].end < time) low = middle + 1;
    else high = middle;
  }
  return low;
}

/** Puts each item into the first row that is free at its start. */
function pack(items) {
  items.sort((a, b) => a.start - b.start || b.end - a.end);
  const [rows, freeFrom] = [[], []];
  // No row is free before this time, so a burst of overlapping items needs no search.
  let soonest = Infinity;
  for (const item of items) {
    let index = item.start < soonest ? -1 : freeFrom.findIndex((time) => time <= item.start);
    if (index < 0) {
      if (item.start >= soonest) soonest = freeFrom.reduce((a, b) => Math.min(a, b));
      index = rows.push([]) - 1;
    }
    rows[index].push(item);
    // An item that takes no time still needs a place of its own.
    freeFrom[index] = Math.max(item.end, item.start + 1);
    soonest = Math.min(soonest, freeFrom[index]);
  }
  return rows;
}

function readLanes() {
  const lanes = data.lanes.map((name) => ({
    name: name.replace(/^the /, ""),
    groups: [],
    faults: [],
    calls: [],
    marks: [],
  }));
  for (const [index, start, length, texts, wait] of data.calls) {
    const [kind, label, source, outcome] = texts.map((text) => data.texts[text]);
    const [lane, end, waited, late] = [lanes[index], start + length, wait?.[0], data.lanes[wait?.[1]]];
    lane.calls.push({ lane, kind, start, end, label, source, outcome, waited, late });
  }
  for (const { lane, start, end, group, rank, size, coordinator } of data.memberships) {
    const label = rank === null ? `group ${group}` : `group ${group}: rank ${rank} of ${size}`;
    lanes[lane].groups.push({
      lane: lanes[lane],
      kind: "group",
      start,
      end,
      label,
      group,
      formedBy: data.lanes[coordinator],
    });
  }
  for (const { lanes: struck, start, end, kind, text } of data.faults) {
    for (const lane of struck)
      lanes[lane].faults.push({ lane: lanes[lane], kind: "fault", start, end, label: kind, text });
  }
  for (const { lane, start, kind, text } of data.marks) {
    lanes[lane].marks.push({ lane: lanes[lane], kind: "mark", start, end: start, label: kind, text });
  }
  return lanes;
}

/** Gives each lane its rows and its place. The first row is for groups, and the marks are drawn over it. */
function arrange(lanes) {
  let top = 0;
  for (const lane of lanes) {
    [lane.top, lane.rows] = [top, []];
    top += LANE_PADDING;
    const addRows = (rows, heightOf) =>
      rows.forEach((items, index) => {
        const [height, troubles] = [
          heightOf(index),
          items.filter(({ kind }) => kind === "error" || kind === "unfinished"),
        ];
        lane.rows.push({ top, height, items, troubles });
        top += height;
      });
    addRows(lane.groups.length ? pack(lane.groups) : [[]], () => STRIP_HEIGHT);
    addRows(pack(lane.faults), () => STRIP_HEIGHT);
    const calls = pack(lane.calls);
    const share = Math.floor(THIN_ROWS_HEIGHT / (calls.length - FULL_ROWS));
    const thin = Math.min(ROW_HEIGHT, Math.max(THINNEST_ROW, share));
    addRows(calls, (index) => (index < FULL_ROWS ? ROW_HEIGHT : thin));
    top += LANE_PADDING;
    lane.height = top - lane.top;
  }
  return top;
}

const lanes = readLanes();
const lanesHeight = arrange(lanes);
