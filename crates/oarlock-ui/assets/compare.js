// Several runs side by side.

import { get, poll } from "./api.js";
import { colour, metricsCard } from "./charts.js";
import { card, empty, h, heading, parameter, pill, region, table } from "./dom.js";
import { linkTo, moment, number, tick, took } from "./format.js";
import { MOST_COMPARED } from "./runs.js";
import { flattened } from "./values.js";

const MOST_ROWS = 100;

/** Those that differ come first. */
function rows(group, ofRuns) {
  const maps = ofRuns.map((pairs) => new Map(pairs));
  const all = [...new Set(ofRuns.flat().map(([name]) => name))].map((name) => ({
    name,
    texts: maps.map((each) => each.get(name)),
  }));
  const differs = ({ texts }) => new Set(texts).size > 1;
  return all
    .sort((a, b) => differs(b) - differs(a))
    .slice(0, MOST_ROWS)
    .map((row) => [
      [h("span.tag", null, group), " ", row.name],
      ...row.texts.map((text) =>
        h(
          differs(row) ? "span.differs.wraps" : "span.muted.wraps",
          null,
          text ?? (group === "input" ? "not given" : "–"),
        ),
      ),
    ]);
}

function latest({ jobs }) {
  const logging = jobs.filter((job) => Object.keys(job.metrics).length);
  const calls = new Map();
  return logging.flatMap(({ task, metrics }) => {
    const call = calls.set(task, (calls.get(task) ?? 0) + 1).get(task);
    const whose = logging.length > 1 ? `${task}${call > 1 ? ` #${call}` : ""}: ` : "";
    return Object.entries(metrics).map(([name, last]) => [whose + name, number(last.value)]);
  });
}

export function compare() {
  const ids = parameter("runs").split(",").filter(Boolean).slice(0, MOST_COMPARED);
  const top = heading([["Runs", "/"]], "Compare");
  if (!ids.length)
    return [top, empty("No runs are chosen", "Tick some in ", h("a", { href: "/" }, "the list of runs"), ".")];
  const values = (side) => (run) => (run[side]?.value == null ? [] : flattened(run[side].value));
  const sheet = region("div", (runs) => {
    const heads = runs.map((run, at) =>
      h(
        "a.name",
        { href: linkTo(run.run) },
        h("i.dot", { style: { background: colour(at) } }),
        run.name,
        " ",
        h("span.id", null, run.run.slice(0, 6)),
      ),
    );
    return table(
      [h("span.unseen", null, "Field"), ...heads],
      [
        ["Status", ...runs.map((run) => pill(run.status))],
        ["Started", ...runs.map((run) => `${moment(run.created)}, took ${took(run.created, run.ended)}`)],
        ...rows("input", runs.map(values("inputs"))),
        ...rows("result", runs.map(values("result"))),
        ...rows("metric", runs.map(latest)),
      ],
    );
  });
  poll(
    () => Promise.all(ids.map((id) => get("run", { id }))),
    (runs) => sheet.show(runs, tick(runs)),
  );
  return [
    top,
    h(
      "div.stack",
      null,
      metricsCard(ids),
      card("Inputs and results", h("span.muted", null, "Differences are highlighted"), sheet),
    ),
  ];
}
