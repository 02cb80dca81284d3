// Fills in the page's texts, and answers the pointer and the keyboard.
// A text from the data only ever becomes `textContent`, so it cannot become markup.

const NARROWEST_SPAN = 100;
const EVENTS_AT_ONCE = 500;
const TOPIC_SIGNS = { fault: "▨", repair: "□", start: "▶\uFE0E", group: "●", error: "✕", finish: "■", failure: "✕" };

const byId = (id) => document.getElementById(id);
const element = (tag, textContent, className = "") =>
  Object.assign(document.createElement(tag), { textContent, className });
const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

function show(start, span) {
  view.span = Math.min(Math.max(span, NARROWEST_SPAN), duration);
  view.start = Math.min(Math.max(start, 0), duration - view.span);
  redraw();
}

/** Multiplies the span that shows by `factor`, and keeps the time `fixed` in its place. */
function zoom(factor, fixed = view.start + view.span / 2) {
  const span = Math.min(Math.max(view.span * factor, NARROWEST_SPAN), duration);
  show(fixed - ((fixed - view.start) * span) / view.span, span);
}

/** Shows the times from `start` to `end`, with as much again around them. */
function fit({ start, end }) {
  const span = Math.max(2 * (end - start), 1000);
  show((start + end - span) / 2, span);
}

function describe(list, item) {
  const { lane, kind, start, end, label, text, outcome, source, formedBy, waited, late } = item;
  const heading = { group: "Group", fault: "Fault", mark: "Process", omitted: "Calls" }[kind] ?? "Call";
  const facts = {
    [heading]: kind === "fault" ? text : label,
    Error: kind === "mark" && text,
    Outcome: outcome,
    Source: source,
    "Formed by": formedBy,
    Lane: lane.name,
    Time: formatTime(start, 1000),
    Duration: kind !== "mark" && formatTime(end - start),
    Waiting: waited !== undefined && formatTime(waited) + (late ? `, for ${late}` : ""),
    Moving: waited !== undefined && formatTime(end - start - waited),
  };
  const known = Object.entries(facts).filter(([, value]) => value);
  list.replaceChildren(...known.flatMap(([name, value]) => [element("dt", name), element("dd", value)]));
}

function select(item) {
  view.item = item;
  if (item) describe(byId("details"), item);
  else byId("details").replaceChildren();
  redraw();
}

/** Selects the next or the previous item of the selected lane, or else of the top lane. */
function step(direction) {
  const lane = view.item?.lane ?? lanes.find((it) => shows(it) && it.calls.length) ?? lanes[0];
  const items = [...lane.marks, ...lane.groups, ...lane.faults, ...lane.calls].sort((a, b) => a.start - b.start);
  const item = view.item ? items[items.indexOf(view.item) + direction] : items.find(({ end }) => end >= view.start);
  if (!item) return;
  select(item);
  if (item.start < view.start || item.start > view.start + view.span) show(item.start - view.span / 2, view.span);
}

/** Goes to an event of the story, and selects the item that the event tells of. */
function visit(event, button) {
  byId("events").querySelector("[aria-current]")?.removeAttribute("aria-current");
  button.setAttribute("aria-current", "true");
  view.event = event;
  const own = event.lanes.map((index) => lanes[index]);
  const candidates = (lane) =>
    ({
      fault: () => lane.faults.filter(({ start, text }) => start === event.start && text === event.text),
      repair: () => lane.faults.filter(({ end }) => end === event.start),
      group: () => lane.groups.filter(({ start }) => start === event.start),
      error: () => lane.calls.filter(({ kind, end }) => kind === "error" && end === event.start),
    })[event.topic]?.() ?? lane.marks.filter(({ start }) => start === event.start);
  const [item] = own.flatMap(candidates);
  select(item ?? null);
  const lane = item?.lane ?? own[0];
  // A group or a mark is only a moment, so the view takes in the calls that led to it or came of it.
  const calls = lane.calls.toSorted((a, b) => a.end - b.end);
  const call = calls[firstEndingFrom(calls, event.start)] ?? calls.at(-1);
  const around = item && item.kind !== "group" && item.end > item.start ? item : (call ?? event);
  fit({ start: Math.min(around.start, event.start), end: Math.max(around.end, event.end) });
  if (yOf(lane.top) < AXIS_HEIGHT || yOf(lane.top + lane.height) > height) chart.scrollTop = lane.top;
}

function listMoreEvents() {
  const list = byId("events");
  for (const event of data.story.slice(list.childElementCount, list.childElementCount + EVENTS_AT_ONCE)) {
    const button = element("button", "", event.topic);
    button.append(
      element("time", formatTime(event.start, 1000)),
      element("span", TOPIC_SIGNS[event.topic]),
      element("span", event.text),
    );
    button.onclick = () => visit(event, button);
    list.append(button);
  }
  byId("more").hidden = list.childElementCount === data.story.length;
}

function fillHeader() {
  document.title = byId("title").textContent = data.title;
  const calls = lanes.flatMap((lane) => lane.calls).filter(({ kind }) => kind !== "omitted");
  const countOf = (kind) => calls.filter((call) => call.kind === kind).length.toLocaleString("en");
  const dropped = Object.entries(data.dropped).filter(([, number]) => number);
  byId("summary").textContent = [
    `${formatTime(data.duration)}, ${count(data.faults.length, "fault")}, ${count(calls.length, "call")}`,
    ` (${countOf("error")} failed, ${countOf("unfinished")} unfinished).`,
    ...dropped.map(([what, number]) => ` Another ${number.toLocaleString("en")} ${what} were not kept.`),
  ].join("");
  Object.assign(byId("note"), { textContent: data.note, hidden: !data.note });
  byId("legend").querySelector(".waiting").hidden = !calls.some(({ waited }) => waited !== undefined);
}

function showTooltip({ offsetX, offsetY, clientX, clientY }) {
  const [tooltip, item] = [byId("tooltip"), itemAt(offsetX, offsetY)];
  tooltip.hidden = !item;
  canvas.style.cursor = item ? "pointer" : "";
  if (!item) return;
  describe(tooltip, item);
  const isLow = clientY + 16 + tooltip.offsetHeight > innerHeight;
  tooltip.style.left = `${Math.max(0, Math.min(clientX + 12, innerWidth - tooltip.offsetWidth - 8))}px`;
  tooltip.style.top = `${isLow ? clientY - 8 - tooltip.offsetHeight : clientY + 16}px`;
}

/** Where the pointer went down and what showed then, for as long as the pointer stays down. */
let drag = null;

canvas.onpointerdown = ({ button, pointerId, clientX, clientY }) => {
  if (button !== 0) return;
  drag = { clientX, clientY, start: view.start, scrollTop: chart.scrollTop, hasMoved: false };
  canvas.setPointerCapture(pointerId);
};
canvas.onpointermove = (event) => {
  if (!drag) return showTooltip(event);
  const [right, down] = [event.clientX - drag.clientX, event.clientY - drag.clientY];
  drag.hasMoved ||= Math.hypot(right, down) > 3;
  if (!drag.hasMoved) return;
  byId("tooltip").hidden = true;
  chart.scrollTop = drag.scrollTop - down;
  show(drag.start - (right / plotWidth()) * view.span, view.span);
};
canvas.onpointerup = ({ offsetX, offsetY }) => {
  if (drag && !drag.hasMoved) select(itemAt(offsetX, offsetY));
  drag = null;
};
canvas.onpointercancel = () => (drag = null);
canvas.onpointerleave = () => (byId("tooltip").hidden = true);
canvas.ondblclick = () => view.item && fit(view.item);

canvas.addEventListener(
  "wheel",
  (event) => {
    // Over the names of the lanes, the wheel scrolls as usual.
    if (event.offsetX < NAMES_WIDTH) return;
    event.preventDefault();
    byId("tooltip").hidden = true;
    const pixels = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : 30;
    const sideways = Math.abs(event.deltaX) > Math.abs(event.deltaY) ? event.deltaX : event.shiftKey && event.deltaY;
    if (sideways) show(view.start + ((sideways * pixels) / plotWidth()) * view.span, view.span);
    else zoom(2 ** ((event.deltaY * pixels) / 150), timeAt(event.offsetX));
  },
  { passive: false },
);

/** The time that zooming by key or button keeps in its place: the selected item's, if that shows. */
const anchor = () =>
  [view.item?.start, view.item?.end].find((time) => time >= view.start && time <= view.start + view.span);

const KEYS = {
  "+": () => zoom(1 / 2, anchor()),
  "=": () => zoom(1 / 2, anchor()),
  "-": () => zoom(2, anchor()),
  0: () => show(0, duration),
  ArrowLeft: () => show(view.start - view.span / 8, view.span),
  ArrowRight: () => show(view.start + view.span / 8, view.span),
  ",": () => step(-1),
  ".": () => step(1),
};
document.onkeydown = (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "Enter" && event.target === chart && view.item) fit(view.item);
  if (!Object.hasOwn(KEYS, event.key)) return;
  event.preventDefault();
  KEYS[event.key]();
};

[byId("zoom-in").onclick, byId("zoom-out").onclick, byId("fit").onclick] = [KEYS["+"], KEYS["-"], KEYS[0]];
byId("more").onclick = listMoreEvents;
chart.onscroll = redraw;
matchMedia("(prefers-color-scheme: dark)").onchange = redraw;
new ResizeObserver(redraw).observe(chart);

byId("lanes").style.height = `${AXIS_HEIGHT + lanesHeight}px`;
fillHeader();
listMoreEvents();
draw();
// The browser scrolls the focused chart with the up and down keys.
chart.focus({ focusVisible: false });
