// Cards of curves.

import { address, get, poll } from "./api.js";
import { card, choice, code, empty, h, input, parameter, region, setParameters } from "./dom.js";
import { bytes, count, number, seconds } from "./format.js";
import { plot } from "./plot.js";

const COLOURS = [
  "#3b82f6",
  "#f97316",
  "#10b981",
  "#ec4899",
  "#8b5cf6",
  "#ca8a04",
  "#06b6d4",
  "#ef4444",
  "#65a30d",
  "#78716c",
];
export const colour = (at) => COLOURS[at % COLOURS.length];

const percent = (share) => `${Math.round(share * 100)}%`;
const SYSTEM = new Map([
  ["system/step_seconds", ["Step time", seconds]],
  ["system/step_own_seconds", ["Step time without waiting for other ranks", seconds]],
  ["system/waiting_share", ["Time spent waiting", percent]],
  ["system/cpus", ["CPUs in use", number]],
  ["system/memory_bytes", ["Memory", bytes]],
  ["system/gpu_share", ["GPU use", percent]],
  ["system/gpu_memory_bytes", ["GPU memory", bytes]],
  ["system/gpu_joules", ["GPU energy", (joules) => `${number(joules / 3600)} Wh`]],
]);

function figure(name, zoom) {
  const [title, format] = SYSTEM.get(name) ?? [name, number];
  const text = (value) => (typeof value === "number" ? format(value) : value);
  const drawing = plot(format, SYSTEM.has(name), zoom);
  const caption = region("figcaption", (last, wrong) => [
    h("strong", { title: name }, title),
    wrong && h("span.tag.failed", null, wrong),
    h("span.last", null, last),
  ]);
  const legend = region("div.legend", (lines, more) => [
    lines.length > 1 &&
      lines.map(([label, background, last]) =>
        h("span.key", null, h("i.dot", { style: { background } }), label, h("b", null, last)),
      ),
    more > 0 && h("span.muted", null, `and ${count(more)} more`),
  ]);
  let drawn;
  return Object.assign(h("figure", { "aria-label": title }, caption, drawing, legend), {
    show({ lines, count: total }, settings) {
      if (drawn === (drawn = JSON.stringify([lines, total, settings]))) return;
      const wrong = lines.flatMap(({ values, steps }) =>
        values.flatMap((value, at) => (typeof value === "string" ? `${value} at step ${count(steps[at])}` : [])),
      )[0];
      caption.show(lines.length === 1 ? text(lines[0].last) : "", wrong);
      legend.show(
        lines.map((line) => [line.label, line.colour, text(line.last)]),
        total - lines.length,
      );
      drawing.show(lines, settings);
    },
  });
}

/** Its `show` takes an answer for each run. A line has the same colour in all charts. */
function gallery(ids, zoom, nothing) {
  const [element, figures, places] = [h("div.gallery"), new Map(), new Map()];
  element.show = (answers, settings) => {
    const charts = new Map();
    answers.forEach((answer, run) => {
      const all = answer.charts.flatMap((chart) => chart.lines);
      for (const { name, lines, count: total } of answer.charts) {
        const chart = charts.get(name) ?? charts.set(name, { lines: [], count: 0 }).get(name);
        chart.count += total;
        for (const line of lines) {
          const words = [
            ids.length > 1 && ids[run].slice(0, 6),
            (ids.length > 1 ? lines : all).some((other) => other.job !== line.job) &&
              `${line.task} ${line.job.slice(13, 17)}`,
            lines.some((other) => other.rank !== line.rank) && `rank ${line.rank}`,
          ];
          const label = words.filter(Boolean).join(" ");
          if (!places.has(label)) places.set(label, places.size);
          chart.lines.push({
            ...line,
            label,
            colour: colour(
              ids.length > 1 && line === lines[0] ? run : (ids.length > 1 ? ids.length : 0) + places.get(label),
            ),
          });
        }
      }
    });
    const names = [...SYSTEM.keys()]
      .filter((name) => charts.has(name))
      .concat([...charts.keys()].filter((name) => !SYSTEM.has(name)).sort());
    const more = Math.max(...answers.map((answer) => answer.more));
    const shape = JSON.stringify([names, more, !names.length && nothing().textContent]);
    if (element.dataset.shape !== shape) {
      element.dataset.shape = shape;
      [...figures.keys()].filter((name) => !charts.has(name)).forEach((name) => figures.delete(name));
      names.forEach((name) => figures.has(name) || figures.set(name, figure(name, zoom)));
      element.replaceChildren(...(names.length ? names.map((name) => figures.get(name)) : [nothing()]));
      if (more) element.append(h("p.note", null, `There are ${count(more)} more. Search for them by name.`));
    }
    names.forEach((name) => figures.get(name).show(charts.get(name), settings));
  };
  return element;
}

/** `ids` are one job, or runs. */
export function metricsCard(ids) {
  const change = (changes) => {
    setParameters(changes);
    [from.value, to.value] = [parameter("from"), parameter("to")];
    refresh();
  };
  const nothing = () =>
    parameter("metric") || parameter("rank")
      ? empty("No metric matches")
      : empty(
          "No metrics",
          "Call ",
          code("ol.log(loss=loss)"),
          " in a task or a launched script, and its curve shows here.",
        );
  const charts = gallery(ids, (from, to) => change({ from, to }), nothing);
  let answers;
  const show = () => {
    charts.show(answers, { smoothing: +parameter("smoothing") || 0, isLog: parameter("scale") === "log" });
    const all = [...new Set(answers.flatMap((answer) => answer.ranks))];
    ranks.show([["", "Lowest rank"], ["all", "All ranks"], ...all.map((rank) => [rank, `Rank ${rank}`])]);
    ranks.hidden = all.length < 2;
    reset.hidden = !parameter("from") && !parameter("to");
    tools.hidden = !all.length;
  };
  const query = () => ({
    search: parameter("metric"),
    rank: parameter("rank"),
    from: parameter("from"),
    to: parameter("to"),
  });
  const refresh = poll(
    () => Promise.all(ids.map((id) => get("curves", { id, ...query() }))),
    (given) => show((answers = given)),
  );
  const [ranks, scale] = [choice("rank", "Rank of the metrics", refresh), choice("scale", "Scale", show)];
  scale.show([
    ["", "Linear"],
    ["log", "Logarithmic"],
  ]);
  const [from, to] = ["from", "to"].map((end) =>
    input(end, `${end === "from" ? "From" : "To"} step`, refresh, { type: "number", min: 0 }),
  );
  const reset = h("button", { type: "button", onclick: () => change({ from: "", to: "" }) }, "All steps");
  const smoothing = input("smoothing", "Smoothing", show, { type: "range", min: 0, max: 0.99, step: 0.01, value: 0 });
  const download =
    ids.length === 1 &&
    h("a.button.plain", { href: address("metrics.csv", { id: ids[0] }), download: `${ids[0]}.csv` }, "CSV");
  const tools = h(
    "div.tools",
    { hidden: true },
    reset,
    from,
    to,
    h("label.key", null, "Smoothing", smoothing),
    scale,
    ranks,
    input("metric", "Search metrics", refresh),
    download,
  );
  return card("Metrics", tools, charts);
}

export function systemCard(id) {
  const charts = gallery([id], null, () => empty("No measurements", "They begin once a job has run for a second."));
  poll(
    () => get("curves", { id, system: true, rank: "all" }),
    (answer) => charts.show([answer], { smoothing: 0 }),
  );
  return card("System", null, charts);
}
