// A line over time, with a mark at each event.

const MARGIN = { left: 56, right: 8, top: 10, bottom: 20 };

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach(([name, value]) => node.setAttribute(name, value));
  node.append(...children);
  return node;
}

export const newChart = (label) => shape("svg", { role: "img", "aria-label": label });

/** The smallest of 1, 2, 4, 6 or 10 times a power of ten that is at least `value`. */
export function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 4, 6, 10].find((factor) => factor * power >= value);
}

/** `points` are `[time, value]`, and `marks` are `{time, tone, text}`. */
export function draw(svg, { points, marks, from, to, low = 0, top, format, tone }) {
  const [right, bottom] = [svg.clientWidth - MARGIN.right, svg.clientHeight - MARGIN.bottom];
  const x = (time) => MARGIN.left + ((time - from) / (to - from)) * (right - MARGIN.left);
  const y = (value) => bottom - ((value - low) / (top - low)) * (bottom - MARGIN.top);
  const parts = [];
  for (const value of [low, (low + top) / 2, top]) {
    parts.push(shape("line", { class: "grid", x1: MARGIN.left, x2: right, y1: y(value), y2: y(value) }));
    parts.push(shape("text", { x: MARGIN.left - 8, y: y(value) + 4, "text-anchor": "end" }, value ? format(value) : "0"));
  }
  for (const [time, anchor] of [[from, "start"], [(from + to) / 2, "middle"], [to, "end"]]) {
    parts.push(shape("text", { x: x(time), y: bottom + 16, "text-anchor": anchor }, clock(time)));
  }
  if (points.length > 0) {
    const line = points.map(([time, value]) => `${x(time).toFixed(1)},${y(value).toFixed(1)}`).join(" ");
    const floor = `${x(points.at(-1)[0])},${bottom} ${x(points[0][0])},${bottom}`;
    parts.push(shape("polygon", { class: `area ${tone}`, points: `${line} ${floor}` }));
    parts.push(shape("polyline", { class: `curve ${tone}`, points: line }));
  }
  for (const mark of marks.filter(({ time }) => time >= from && time <= to)) {
    const at = x(mark.time);
    const stem = shape("line", { x1: at, x2: at, y1: MARGIN.top, y2: bottom });
    const head = shape("circle", { cx: at, cy: MARGIN.top - 4, r: 3.5, "stroke-width": 0 });
    parts.push(shape("g", { class: `mark ${mark.tone}` }, shape("title", {}, mark.text), stem, head));
  }
  svg.replaceChildren(...parts);
}

export function clock(time) {
  return new Date(time * 1000).toLocaleTimeString([], { hourCycle: "h23" });
}
