// Shows /api/v1/status. Whatever comes from there goes into the page as text, and never as markup.

import { clock, draw, newChart, roundUp } from "./chart.js";

const MOST_ROWS = 200;
const ENDED = ["suspended", "complete", "failed"];
const TONES = {
  running: "good", working: "good", join: "good", start: "good",
  complete: "info", finish: "info", joining: "info", drain: "info", draining: "info",
  forming: "warn", paused: "warn", recovering: "warn", recovery: "warn", warning: "warn", refusal: "warn",
  failed: "bad", failure: "bad", missing: "bad", death: "bad", timeout: "bad",
};

const byId = (id) => document.getElementById(id);
const toneOf = (word) => TONES[word] ?? "idle";
const jobTone = (job) => (job.state === "running" && (!job.moving || job.shards?.short) ? "warn" : toneOf(job.state));
const sentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}.`;
const percent = (part) => `${+(part * 100).toFixed(1)} %`;
const count = (number) => Math.round(number).toLocaleString("en");

function seconds(time) {
  const [unit, size] = time < 1 ? ["ms", 0.001] : time < 120 ? ["s", 1] : time < 7200 ? ["min", 60] : ["h", 3600];
  return `${+(time / size).toPrecision(3)} ${unit}`;
}

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

/** Leaves the content alone if it is the same, so that selections and clicks survive. */
function fill(id, children) {
  const [target, fresh] = [byId(id), element("div", "", ...children)];
  if (fresh.innerHTML !== target.innerHTML) target.replaceChildren(...fresh.childNodes);
}

const row = (...cells) => element("tr", "", ...cells.map((cell) => (cell.tagName === "TD" ? cell : element("td", "", cell))));
const total = (time) => time.compute + time.communication + time.waiting;

function timeCell(time, longest) {
  if (!time) return "";
  const phases = Object.entries(time);
  const bar = element("span", "bar", ...phases.map(([phase, spent]) => {
    const part = element("i", phase);
    part.style.width = `${(100 * spent) / longest}%`;
    return part;
  }));
  bar.title = phases.map(([phase, spent]) => `${phase} ${seconds(spent)}`).join(", ");
  return element("td", "", bar, element("span", "quiet", seconds(total(time))));
}

function showWorkers(job) {
  const workers = [...job.members.map((worker, rank) => ({ ...worker, rank })), ...job.candidates];
  const concern = (worker) => (worker.holds_up ? 2 : worker.slowness ? 1 : 0);
  if (workers.length > MOST_ROWS) workers.sort((a, b) => concern(b) - concern(a));
  const shown = workers.slice(0, MOST_ROWS);
  const longest = Math.max(1e-9, ...shown.map(({ time }) => (time ? total(time) : 0)));
  const rows = shown.map((worker) => {
    const labels = Object.entries(worker.labels).filter(([, value]) => value).map((label) => label.join("="));
    const note = worker.doing ?? (worker.slowness ? `a straggler: ${worker.slowness.toFixed(1)} times the usual time` : "");
    return row(
      element("td", "quiet", worker.rank ?? "–"),
      element("td", "", element("b", "", worker.name), element("small", "", labels.join(", "))),
      element("span", `pill ${worker.holds_up ? "bad" : toneOf(worker.state)}`, worker.holds_up ? "holding up" : worker.state),
      timeCell(worker.time, longest),
      element("td", `note ${["idle", "warn", "bad"][concern(worker)]}`, note),
    );
  });
  if (workers.length > shown.length) rows.push(row("", `and ${workers.length - shown.length} more`));
  fill("workers", rows);
}

function showTable(id, rows) {
  byId(id).closest("section").hidden = rows.length === 0;
  fill(id, rows);
}

function showCharts(job, now) {
  const history = job.history ?? [];
  const span = (interval) => interval.productive + interval.lost;
  const to = ENDED.includes(job.state) ? (history.at(-1)?.time ?? now) : now;
  const from = Math.min(to - 10, history.length ? history[0].time - span(history[0]) : to);
  const marks = job.events.map(({ time, kind, text }) => ({ time, text, tone: toneOf(kind) }));
  // A stall belongs to the step that ends it.
  let carried = 0;
  const times = history.flatMap((interval) => {
    carried += span(interval);
    if (!interval.commits) return [];
    const point = [interval.time, carried / interval.commits];
    carried = 0;
    return [point];
  });
  const top = roundUp(Math.max(1e-5, ...times.map(([, time]) => time * 1.05)));
  draw(byId("step-time"), { points: times, marks, from, to, top, format: seconds, tone: "info" });
  const goodput = history.flatMap((one) => [one.time - span(one), one.time].map((time) => [time, one.productive / span(one)]));
  draw(byId("goodput"), { points: goodput, marks, from, to, top: 1, format: percent, tone: "good" });
  showRecorded(job.recorded ?? {}, history, { marks, from, to });
}

/** A chart for each value that the program records. */
function showRecorded(latest, history, frame) {
  const format = (value) => `${+value.toPrecision(4)}`;
  const sections = Object.entries(latest).map(([name, value]) => {
    const title = element("h2", "", name, element("span", "legend", value === null ? "not finite" : format(value)));
    return [name, element("section", "half", title, newChart(name))];
  });
  byId("recorded").replaceChildren(...sections.map(([, section]) => section));
  for (const [name, section] of sections) {
    const points = history.filter(({ recorded = {} }) => Object.hasOwn(recorded, name)).map((one) => [one.time, one.recorded[name]]);
    const values = points.map(([, value]) => value);
    const [least, most] = values.length ? [Math.min(...values), Math.max(...values)] : [0, 1];
    const unit = roundUp((most - least || Math.abs(most) || 1) / 8);
    const [low, top] = [Math.floor(least / unit) * unit, (Math.floor(most / unit) + 1) * unit];
    draw(section.lastChild, { ...frame, points, low, top, format, tone: "info" });
  }
}

function showJob(job, now) {
  byId("headline").className = jobTone(job);
  fill("name", [job.name, element("span", "pill", job.state === "running" && !job.moving ? "not moving" : job.state)]);
  const { short, pieces } = job.shards ?? {};
  const shortage = short ? [`${count(short)} of ${count(pieces)} pieces of its sharded state are short of copies`] : [];
  fill("summary", [[job.summary, ...shortage].map(sentence).join(" ")]);
  const figures = [
    ["step", job.step, count],
    ["members", job.members.length, count],
    ["replicas", job.replicas ?? null, (all) => `${all.filter((one) => one.is_member).length} of size ${all[0].size}`],
    ["view", job.view, count],
    ["step time", job.step_time, seconds],
    ["samples a second", job.samples_per_second || null, count],
    ["goodput, last minute", job.goodput, percent],
    ["fewest copies", job.shards ?? null, ({ fewest_copies, copies }) => `${fewest_copies} of ${copies}`],
    ["last checkpoint", job.checkpoint_age, (age) => `${seconds(Math.ceil(age))} ago`],
  ];
  fill("figures", figures.filter(([, value]) => value !== null).map(([name, value, format]) =>
    element("div", "", element("dt", "", name), element("dd", "", format(value)))));
  showCharts(job, now);
  showWorkers(job);
  showTable("replicas", (job.replicas ?? []).slice(0, MOST_ROWS).map(({ name, state, workers }) =>
    row(element("b", "", name), element("span", `pill ${toneOf(state)}`, state), workers.join(", "))));
  showTable("groups", job.groups.map(({ name, size, members }) =>
    row(element("b", "", name), members.join(", ") + (size > members.length ? `, … (${size} in all)` : ""))));
  showTable("shapes", job.shapes.map(({ name, group, dtype, shapes }) => row(
    element("td", "", element("b", "", name), element("small", "", `${dtype}, in ${group}`)),
    shapes.map(([worker, shape]) => `${worker} (${shape.join(", ")})`).join("  ·  "),
  )));
  fill("events", [...job.events].reverse().map(({ time, step, kind, text }) =>
    element("li", "", element("small", `dot ${toneOf(kind)}`, `${clock(time)} · step ${count(step)} · ${kind}`), text)));
}

function showTrouble(text) {
  byId("trouble").hidden = !text;
  fill("trouble", text ? [sentence(text)] : []);
}

let shown = "";

function show(status, wanted) {
  showTrouble(status.reason);
  fill("role", [status.leader ? "leader" : `standby${status.follows ? ` of ${status.follows}` : ""}`]);
  const live = status.jobs.find((job) => !ENDED.includes(job.state));
  const job = status.jobs.find((job) => job.name === wanted) ?? live ?? status.jobs[0];
  // What was known last stays on the page while the leader is out of reach.
  byId("job").className = !job && status.reason ? "stale" : "";
  if (!job && status.reason) return;
  [byId("empty").hidden, byId("job").hidden] = [Boolean(job), !job];
  fill("jobs", status.jobs.map((one) => {
    const link = element("a", `dot ${jobTone(one)}`, one.name);
    link.href = `#${new URLSearchParams({ job: one.name })}`;
    link.setAttribute("aria-current", one === job);
    return link;
  }));
  shown = job?.name ?? "";
  document.title = job ? `${job.name} – Reknit` : "Reknit";
  if (job) showJob(job, status.time);
}

async function refresh() {
  const [asked, wanted] = [location.hash, new URLSearchParams(location.hash.slice(1)).get("job") ?? shown];
  let status;
  try {
    const query = new URLSearchParams({ history: wanted });
    status = await (await fetch(`api/v1/status?${query}`, { signal: AbortSignal.timeout(5000) })).json();
  } catch {
    byId("job").className = "stale";
    return showTrouble("this coordinator does not answer; try another one");
  }
  if (asked === location.hash) show(status, wanted);
}

addEventListener("hashchange", refresh);
await refresh();
for (;;) {
  await refresh();
  await new Promise((resolve) => setTimeout(resolve, 1000));
}
