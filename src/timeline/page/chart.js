// Draws the part of the lanes that shows. The work depends on the pixels, not on the number of calls.

const chart = document.getElementById("chart");
const canvas = chart.querySelector("canvas");
const pen = canvas.getContext("2d");

const NAMES_WIDTH = 92;
const MARGIN = 12;
const OVERVIEW_HEIGHT = 8;
const AXIS_HEIGHT = 30;
const NARROWEST_BAR = 2;
const FONT = "11px system-ui, sans-serif";
const BADGE_FONT = "bold 8px system-ui, sans-serif";
const MARK_SIGNS = { started: "▶\uFE0E", finished: "■", failed: "✕", panicked: "!", stuck: "?" };
const CALL_SIGNS = { error: "✕", unfinished: "…" };
const FAULT_COLOURS = {
  down: "down",
  frozen: "frozen",
  slow: "frozen",
  "cut off": "network",
  "bad link": "network",
  failed: "error",
};

const duration = Math.max(data.duration, 1000);
/** The times that show, the selected item, and the chosen event of the story. */
const view = { start: 0, span: duration, item: null, event: null };

// The chart's size and the theme's colours, which `draw` reads afresh for each frame.
let width, height, colours;

const plotWidth = () => Math.max(1, width - NAMES_WIDTH - 2 * MARGIN);
const xOf = (time) => NAMES_WIDTH + MARGIN + ((time - view.start) / view.span) * plotWidth();
const timeAt = (x) => view.start + ((x - NAMES_WIDTH - MARGIN) / plotWidth()) * view.span;
const yOf = (top) => AXIS_HEIGHT + top - chart.scrollTop;
const shows = ({ top, height: own }) => yOf(top + own) > AXIS_HEIGHT && yOf(top) < height;
const colour = (name) => (colours[name] ??= getComputedStyle(chart).getPropertyValue(`--${name}`));

/** The left and right edges of an item, cut off just outside the plot. */
function edges({ start, end }) {
  const clamp = (x) => Math.min(Math.max(x, NAMES_WIDTH - 4), width + 4);
  return [clamp(xOf(start)), clamp(Math.max(xOf(end), xOf(start) + NARROWEST_BAR))];
}

function fill(name, x, y, w, h) {
  pen.fillStyle = colour(name);
  pen.fillRect(x, y, w, h);
}

function outline(name, dashes, x, y, w, h) {
  pen.strokeStyle = colour(name);
  pen.setLineDash(dashes);
  pen.strokeRect(x, y, w, h);
  pen.setLineDash([]);
}

function write(name, text, x, y, align = "left") {
  [pen.fillStyle, pen.textAlign] = [colour(name), align];
  pen.fillText(text, x, y + 0.5);
}

/** Writes as much of a label as fits between two edges. */
function writeWithin(name, text, left, right, y) {
  const x = Math.max(left, NAMES_WIDTH) + 4;
  const room = right - x - 3;
  if (room < 24) return;
  const fitting = Math.floor((text.length * room) / pen.measureText(text).width);
  write(name, fitting >= text.length ? text : `${text.slice(0, Math.max(0, fitting - 2))}…`, x, y);
}

/** Draws a sign on a disc, so that it can be read on any background. */
function drawBadge(name, sign, x, y) {
  for (const [paint, radius] of [
    ["paper", 7],
    [name, 6],
  ]) {
    pen.beginPath();
    pen.arc(x, y, radius, 0, 2 * Math.PI);
    pen.fillStyle = colour(paint);
    pen.fill();
  }
  pen.font = BADGE_FONT;
  write("paper", sign, x, y, "center");
  pen.font = FONT;
}

function drawBar(item, y, h) {
  const [left, right] = edges(item);
  // A wide bar leaves a gap before the next bar.
  const [w, middle] = [right - left - (right - left > 4 ? 1 : 0), y + (h - 1) / 2];
  const labelEnd = item.kind in CALL_SIGNS ? right - 6 : right;
  const label = (name, text, indent = 0) =>
    h >= STRIP_HEIGHT && writeWithin(name, text, left + indent, labelEnd, middle);
  if (item.kind === "group") {
    fill(`group-${item.group % 4}`, left, y, w, h - 1);
    label("ink", item.label, 5);
  } else if (item.kind === "fault") {
    fill(FAULT_COLOURS[item.label], left, y, w, h - 1);
    label("on-bar", item.label);
  } else if (item.kind === "unfinished") {
    fill("paper", left, y, w, h - 1);
    outline("ink", [3, 2], left + 0.5, y + 0.5, w - 1, h - 2);
    label("ink", item.label);
  } else if (item.kind === "omitted") {
    fill("line", left, y, w, h - 1);
    label("ink", item.label);
  } else {
    fill(item.kind, left, y, w, h - 1);
    if (item.kind === "call" && item.waited) {
      // A narrow bar is drawn wider than it is, and its waiting grows with it.
      const length = Math.max(xOf(item.end) - xOf(item.start), NARROWEST_BAR);
      const edge = xOf(item.start) + (length * item.waited) / (item.end - item.start);
      fill("waiting", left, y, Math.min(Math.max(edge - left, 0), w), h - 1);
    }
    // The badge at the end of a failed call may be out of view.
    label("on-bar", item.kind === "error" ? `${CALL_SIGNS.error} ${item.label}` : item.label, 3);
  }
}

/** Calls `paint` with each item that shows, except for those that end within `gap` pixels of the last such item. */
function forShowing(items, gap, paint) {
  const last = timeAt(width);
  for (let index = firstEndingFrom(items, timeAt(NAMES_WIDTH)); items[index]?.start <= last;) {
    paint(items[index]);
    index = Math.max(index + 1, firstEndingFrom(items, timeAt(xOf(items[index].end) + gap)));
  }
}

/** Failed and unfinished calls are drawn again after all others, so that a crowd of calls cannot hide them. */
function drawRows(lane) {
  const rows = lane.rows.filter(shows);
  for (const { top, height: h, items, troubles } of rows) {
    for (const layer of [items, troubles]) forShowing(layer, 1, (item) => drawBar(item, yOf(top), h));
  }
  for (const { top, height: h, troubles } of rows) {
    forShowing(troubles, 6, ({ kind, end }) =>
      drawBadge(kind === "error" ? "error" : "ink", CALL_SIGNS[kind], xOf(end), yOf(top) + (h - 1) / 2),
    );
  }
  for (const { label, start } of lane.marks) {
    const isWell = label === "started" || label === "finished";
    drawBadge(isWell ? "ink" : "error", MARK_SIGNS[label], xOf(start), yOf(lane.rows[0].top) + (STRIP_HEIGHT - 1) / 2);
  }
}

/** Hatches a whole lane while a fault lasts. Faults of the network slant the other way. */
function hatch(fault, y, h) {
  const [[left, right], name] = [edges(fault), FAULT_COLOURS[fault.label]];
  const [from, to] = name === "network" ? [y, y + h] : [y + h, y];
  pen.save();
  pen.beginPath();
  pen.rect(left, y, right - left, h);
  pen.clip();
  pen.beginPath();
  for (let x = left - h; x < right; x += 7) {
    pen.moveTo(x, from);
    pen.lineTo(x + h, to);
  }
  [pen.strokeStyle, pen.globalAlpha] = [colour(name), 0.4];
  pen.stroke();
  pen.restore();
}

/** The round times at which the axis has labels, and the step between them. */
function ticks() {
  const least = (view.span / plotWidth()) * (view.start > 120e9 && view.span < 60e9 ? 170 : 110);
  const decade = 10 ** Math.floor(Math.log10(least));
  const clockSteps = [15, 30, 60, 120, 300, 600, 900, 1800, 3600].map((seconds) => seconds * 1e9);
  const step =
    least <= 10e9
      ? [1, 2, 5, 10].map((factor) => factor * decade).find((it) => it >= least)
      : (clockSteps.find((it) => it >= least) ?? Math.ceil(least / 3600e9) * 3600e9);
  const first = Math.ceil(view.start / step);
  const count = Math.floor((view.start + view.span) / step) - first + 1;
  return [Array.from({ length: count }, (_, index) => (first + index) * step), step];
}

/** Draws the labels of the axis, and above them the place of the view in the whole run. */
function drawAxis(times, step) {
  fill("paper", 0, 0, width, AXIS_HEIGHT);
  fill("line", 0, AXIS_HEIGHT - 1, width, 1);
  const bar = (name, start, span) =>
    fill(
      name,
      NAMES_WIDTH + MARGIN + (start / duration) * plotWidth(),
      3,
      Math.max(3, (span / duration) * plotWidth()),
      OVERVIEW_HEIGHT - 4,
    );
  if (view.span < duration) {
    bar("line", 0, duration);
    bar("accent", view.start, view.span);
  }
  for (const time of times) {
    const text = formatTime(time, step);
    write("faint", text, Math.min(xOf(time), width - 2 - pen.measureText(text).width / 2), AXIS_HEIGHT - 11, "center");
  }
}

function drawSelection() {
  if (view.event) fill("accent", xOf(view.event.start) - 0.5, 0, 1.5, height);
  if (!view.item) return;
  const { rows } = view.item.lane;
  const row = rows.find(({ items }) => items.includes(view.item)) ?? rows[0];
  const [[left, right], room] = [edges(view.item), view.item.kind === "mark" ? 7 : 1];
  pen.lineWidth = 2;
  outline("accent", [], left - room, yOf(row.top) - 1, right - left + 2 * room - 1, row.height + 1);
}

function draw() {
  [width, height, colours] = [chart.clientWidth, chart.clientHeight, {}];
  [canvas.width, canvas.height, canvas.style.height] = [
    width * devicePixelRatio,
    height * devicePixelRatio,
    `${height}px`,
  ];
  pen.scale(devicePixelRatio, devicePixelRatio);
  [pen.font, pen.textBaseline] = [FONT, "middle"];
  const [[times, step], showing] = [ticks(), lanes.filter(shows)];
  for (const lane of showing) {
    const y = yOf(lane.top);
    times.forEach((time) => fill("line", Math.round(xOf(time)), y, 1, lane.height));
    lane.faults.forEach((fault) => hatch(fault, y, lane.height));
    drawRows(lane);
  }
  drawSelection();
  for (const lane of showing) {
    const [y, isChosen] = [yOf(lane.top), view.event?.lanes.some((index) => lanes[index] === lane)];
    fill("stripe", 0, y, NAMES_WIDTH, lane.height);
    fill("line", 0, y + lane.height - 1, width, 1);
    if (isChosen) fill("accent", 0, y, 3, lane.height - 1);
    write("ink", lane.name, 10, Math.min(Math.max(y, AXIS_HEIGHT) + 11, y + lane.height - 10));
  }
  drawAxis(times, step);
}

let isFrameDue = false;

function redraw() {
  if (isFrameDue) return;
  isFrameDue = true;
  requestAnimationFrame(() => {
    isFrameDue = false;
    draw();
  });
}

/** The item under a point of the canvas, or an item within a few pixels of it. */
function itemAt(x, y) {
  const isAt = ({ top, height: own }) => y >= yOf(top) && y < yOf(top + own);
  const lane = x >= NAMES_WIDTH && y >= AXIS_HEIGHT && lanes.find(isAt);
  if (!lane) return null;
  const near = (items, reach) => {
    const item = items[firstEndingFrom(items, timeAt(x - reach))];
    return item?.start <= timeAt(x + reach) ? item : null;
  };
  const row = lane.rows.find(isAt);
  const mark = row === lane.rows[0] && near(lane.marks, 7);
  const bar = row && (near(row.troubles, 3) ?? near(row.items, 0) ?? near(row.troubles, 7) ?? near(row.items, 5));
  return mark || bar || lane.faults.find(({ start, end }) => start <= timeAt(x) && timeAt(x) <= end);
}
