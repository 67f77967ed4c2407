// The list of runs.

import { get, poll } from "./api.js";
import { choice, code, empty, h, heading, input, parameter, pill, region, setParameters, table } from "./dom.js";
import { count, counted, linkTo, moment, tick, took } from "./format.js";

const PAGE = 100;
const STATUSES = ["running", "pending", "succeeded", "failed", "cancelled"];
export const MOST_COMPARED = 10;

export function runs() {
  const picked = new Set(parameter("picked").split(",").filter(Boolean));
  const filter = () =>
    Object.fromEntries(["search", "status", "experiment", "limit"].map((name) => [name, parameter(name)]));
  const change = (changes) => () => {
    setParameters(changes);
    refresh();
  };

  const comparison = region("span", (ids) =>
    ids.length > 1 && ids.length <= MOST_COMPARED
      ? h("a.button", { href: `/compare?runs=${ids}` }, `Compare ${ids.length} runs`)
      : h("span.muted", null, `Tick 2 to ${MOST_COMPARED} runs to compare them`),
  );
  function pick(id, isPicked) {
    picked[isPicked ? "add" : "delete"](id);
    setParameters({ picked: [...picked].join() });
    comparison.show([...picked]);
  }
  comparison.show([...picked]);

  const tabs = region("div.tabs", (counts, chosen) =>
    ["", ...STATUSES].map((status) => {
      const number = status ? (counts[status] ?? 0) : Object.values(counts).reduce((a, b) => a + b, 0);
      const attributes = { type: "button", "aria-pressed": String(status === chosen), onclick: change({ status }) };
      return h("button", attributes, status || "all", h("span.muted", null, count(number)));
    }),
  );

  const row = (run) => [
    h("input", {
      type: "checkbox",
      "aria-label": `Compare ${run.run}`,
      checked: picked.has(run.run),
      onchange: (event) => pick(run.run, event.target.checked),
    }),
    [h("a.name", { href: linkTo(run.run) }, run.name || "(starting)"), " ", h("span.id", null, run.run)],
    pill(run.status),
    run.experiment && h("span.tag", null, run.experiment),
    moment(run.created),
    took(run.created, run.ended),
    count(run.job_count),
    run.cached_count ? count(run.cached_count) : "",
  ];

  const list = region("div", ({ total, found, unread, runs }) => {
    if (!total) {
      return empty(
        "No runs yet",
        "Start one with ",
        code("oarlock run flow.py main"),
        " or ",
        code("oarlock launch train.py"),
        ". It shows here at once.",
      );
    }
    const more =
      found > runs.length &&
      h("button", { type: "button", onclick: change({ limit: runs.length + 4 * PAGE }) }, "Show more");
    const note = `${count(runs.length)} of ${counted(found, "run")}${unread ? `; reading ${count(unread)} older ones` : ""}`;
    return [
      runs.length
        ? table(
            [h("span.unseen", null, "Compare"), "Run", "Status", "Experiment", "Started", "Took#", "Jobs#", "Cached#"],
            runs.map(row),
          )
        : empty("No run matches", h("a", { href: "/" }, "Clear the search and the filters")),
      h("footer", null, h("span.muted", null, note), more),
    ];
  });

  const [store, experiments] = [region("span.id", (text) => text), choice("experiment", "Experiment", () => refresh())];
  const refresh = poll(
    () => get("runs", filter()),
    (answer) => {
      store.show(answer.store);
      experiments.show([["", "All experiments"], ...answer.experiments.map((name) => [name, name])]);
      tabs.show(answer.counts, parameter("status"));
      list.show(answer, tick(answer.runs));
    },
    (answer) => answer.unread,
  );
  const tools = h("div.tools", null, comparison, input("search", "Search runs", refresh), experiments);
  return [
    heading([], "Runs", store),
    h("section.card", { "aria-label": "Runs" }, h("header", null, tabs, tools), list),
  ];
}
