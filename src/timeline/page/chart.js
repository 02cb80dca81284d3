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
const MARK_SIGNS = { started: "▶\uFE0E", finished: "■", failed: "✕", panicked: "✕", stuck: "?" };
const CALL_SIGNS = { error: "✕", unfinished: "…" };
const FAULT_COLOURS = { down: "down", frozen: "frozen", slow: "frozen", "cut off": "network", "bad link": "network" };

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

/** Writes a sign with a rim, so that it can be read on any background. */
function writeSign(name, sign, x, y) {
  pen.save();
  Object.assign(pen, { font: `bold ${FONT}`, strokeStyle: colour("paper"), lineWidth: 4, lineJoin: "round", textAlign: "center" });
  pen.strokeText(sign, x, y + 0.5);
  write(name, sign, x, y, "center");
  pen.restore();
}

function drawItem(item, y, h) {
  const [left, right] = edges(item);
  // A wide bar leaves a gap before the next bar.
  const [w, middle] = [right - left - (right - left > 4 ? 1 : 0), y + (h - 1) / 2];
  const label = (name, text, indent = 0) => h >= STRIP_HEIGHT && writeWithin(name, text, left + indent, right, middle);
  if (item.kind === "mark") {
    writeSign(item.label === "started" || item.label === "finished" ? "ink" : "error", MARK_SIGNS[item.label], left, middle);
  } else if (item.kind === "group") {
    fill(`group-${item.group % 4}`, left, y, w, h - 1);
    label("ink", item.label, 5);
  } else if (item.kind === "fault") {
    fill(FAULT_COLOURS[item.label], left, y, w, h - 1);
    label("on-bar", item.label);
  } else if (item.kind === "unfinished") {
    fill("paper", left, y, w, h - 1);
    outline("ink", [3, 2], left + 0.5, y + 0.5, w - 1, h - 2);
    label("ink", item.label);
  } else {
    fill(item.kind, left, y, w, h - 1);
    label("on-bar", item.label);
  }
  if (item.kind in CALL_SIGNS) writeSign(item.kind === "error" ? "error" : "ink", CALL_SIGNS[item.kind], right, middle);
}

function drawRow({ top, height: h, items }) {
  const [y, last] = [yOf(top), timeAt(width)];
  for (let index = firstEndingFrom(items, timeAt(NAMES_WIDTH)); items[index]?.start <= last; ) {
    drawItem(items[index], y, h);
    // The items that end within the same pixel would add nothing.
    const next = items[index].kind === "mark" ? 0 : firstEndingFrom(items, timeAt(xOf(items[index].end) + 1));
    index = Math.max(index + 1, next);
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
  const step = least <= 10e9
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
    fill(name, NAMES_WIDTH + MARGIN + (start / duration) * plotWidth(), 3, Math.max(3, (span / duration) * plotWidth()), OVERVIEW_HEIGHT - 4);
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
  const row = view.item?.lane.rows.find(({ items }) => items.includes(view.item));
  if (!row) return;
  const [[left, right], room] = [edges(view.item), view.item.kind === "mark" ? 7 : 1];
  pen.lineWidth = 2;
  outline("accent", [], left - room, yOf(row.top) - 1, right - left + 2 * room - 1, row.height + 1);
}

function draw() {
  [width, height, colours] = [chart.clientWidth, chart.clientHeight, {}];
  [canvas.width, canvas.height, canvas.style.height] = [width * devicePixelRatio, height * devicePixelRatio, `${height}px`];
  pen.scale(devicePixelRatio, devicePixelRatio);
  [pen.font, pen.textBaseline] = [FONT, "middle"];
  const [[times, step], showing] = [ticks(), lanes.filter(shows)];
  for (const lane of showing) {
    const y = yOf(lane.top);
    times.forEach((time) => fill("line", Math.round(xOf(time)), y, 1, lane.height));
    lane.faults.forEach((fault) => hatch(fault, y, lane.height));
    lane.rows.filter(shows).forEach(drawRow);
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
  for (const { items } of lane.rows.filter(isAt).reverse()) {
    const item = near(items, 0) ?? near(items, 5);
    if (item) return item;
  }
  return lane.faults.find(({ start, end }) => start <= timeAt(x) && timeAt(x) <= end) ?? null;
}

