// A run, or one of its jobs.

import { get, poll } from "./api.js";
import { metricsCard, systemCard } from "./charts.js";
import {
  card,
  choice,
  empty,
  facts,
  h,
  heading,
  input,
  parameter,
  pill,
  region,
  setParameters,
  stateOf,
  table,
} from "./dom.js";
import { count, counted, hasEnded, linkTo, moment, number, shortId, tick, took } from "./format.js";
import { runGraph } from "./graph.js";
import { jobFacts, story } from "./job.js";
import { logsCard } from "./logs.js";
import { describedModel, modelTable } from "./models.js";
import { shownValue } from "./values.js";

const MOST_METRICS = 4;

function top(run) {
  const job = run.job;
  const trail = [["Runs", "/"], ...(job && !run.is_one_job ? [[run.name, linkTo(run.run)]] : [])];
  const started = job ? job.attempts[0]?.started : run.created;
  const states = run.jobs.map(stateOf);
  const tally = [...new Set(states)].map(
    (state) => `${count(states.filter((each) => each === state).length)} ${state}`,
  );
  const error = run.error ?? (job && !hasEnded(job) && job.failure?.message);
  const [cause, ...detail] = (error || "").split("\n");
  return [
    heading(
      trail,
      job?.task ?? run.name,
      pill(job?.cached ? "cached" : run.status),
      h("span.id", null, job && !run.is_one_job ? shortId(job.id) : run.run),
    ),
    error &&
      h(
        "section.cause",
        { "aria-label": "Cause" },
        h("strong", null, cause),
        detail.length > 0 && h("pre.scroll", null, detail.join("\n").replace(/^\n/, "")),
      ),
    facts([
      ["Started", started && moment(started)],
      ["Took", took(started, run.ended)],
      [
        "Experiment",
        run.experiment && h("a", { href: `/?${new URLSearchParams({ experiment: run.experiment })}` }, run.experiment),
      ],
      ["Resumed", run.resumed && counted(run.resumed, "time")],
      ["Waiting", run.waiting ?? job?.waiting],
      ...(job ? jobFacts(job) : [["Jobs", tally.join(", ")]]),
    ]),
  ];
}

function jobsCard() {
  let all = [];
  const show = () => {
    const [search, state] = [parameter("job").toLowerCase(), parameter("state")];
    const found = all.filter(
      (job) => `${job.task} ${job.id}`.toLowerCase().includes(search) && (!state || stateOf(job) === state),
    );
    found.sort((a, b) => (b.status === "failed") - (a.status === "failed"));
    const shown = found.slice(0, +parameter("jobs") || 15);
    list.show(shown, found.length, tick(shown));
    states.show([["", "Any status"], ...[...new Set(all.map(stateOf))].map((each) => [each, each])]);
  };
  const list = region("div", (jobs, found) => {
    if (!jobs.length)
      return empty(all.length ? "No job matches" : "No jobs", all.length ? "" : "Each call of a task becomes one.");
    const names = [...new Set(jobs.flatMap((job) => Object.keys(job.metrics)))].slice(0, MOST_METRICS);
    const rows = jobs.map((job) => [
      [h("a.name", { href: linkTo(job.id) }, job.task), " ", h("span.id", null, job.id.slice(13, 21))],
      pill(stateOf(job)),
      took(job.started, job.ended),
      job.attempts || "",
      ...names.map((name) => number(Object.hasOwn(job.metrics, name) ? job.metrics[name].value : null)),
      h("span.muted.wraps", null, job.remark),
    ]);
    const more = () => {
      setParameters({ jobs: jobs.length + 200 });
      show();
    };
    return [
      table(["Job", "Status", "Took#", "Attempts#", ...names.map((name) => `${name}#`), "Note"], rows),
      found > jobs.length &&
        h(
          "footer",
          null,
          h("span.muted", null, `${jobs.length} of ${counted(found, "job")}`),
          h("button", { type: "button", onclick: more }, "Show more"),
        ),
    ];
  });
  const states = choice("state", "Status", show);
  return Object.assign(card("Jobs", [input("job", "Search jobs", show), states], list), {
    show(jobs) {
      all = jobs;
      show();
    },
  });
}

/** Which cards there are depends on the first answer. */
function layOut(first) {
  const id = first.job?.id ?? first.run;
  const values = region("div.pair", (inputs, result, status) => [
    card("Inputs", null, shownValue(inputs, "None are recorded.")),
    card("Result", null, shownValue(result, hasEnded({ status }) ? "It gave no result." : "It has not ended yet.")),
  ]);
  const models = region("div.stack", (saved, returned) => [
    saved.length > 0 && card("Saved models", null, modelTable(saved)),
    returned.map((each) => describedModel(each, `Model in the result${each.path && `: ${each.path}`}`)),
  ]);
  const [timeline, graph, jobs] = [region("div.stack", story), region("div.stack", runGraph), jobsCard()];
  const logs = logsCard(id, first.job ? "Logs" : "The workflow's own output");
  const cards = first.job
    ? [timeline, metricsCard([id]), logs, systemCard(id), values, models]
    : [graph, values, metricsCard([id]), jobs, models, logs];
  const show = (run) => {
    values.show(run.inputs, run.result, run.status);
    models.show(
      run.models.filter((each) => !run.job || each.job === (run.job.cached_from ?? id)),
      run.result?.models ?? [],
    );
    logs.show(run.job);
    if (run.job) return timeline.show(run.job, run.saves, tick([run.job]));
    graph.show(
      run.graph,
      run.jobs.map((job) => ({ id: job.id, state: stateOf(job), took: job.ended && took(job.started, job.ended) })),
    );
    jobs.show(run.jobs);
  };
  return { cards, show, id };
}

export function run(id) {
  const [head, body] = [region("div", top), h("div.stack")];
  let layout;
  poll(
    () => get("run", { id }),
    (answer) => {
      if (layout?.id !== (answer.job?.id ?? answer.run)) body.replaceChildren(...(layout = layOut(answer)).cards);
      head.show(
        { ...answer, graph: null, jobs: answer.jobs.map(({ status, cached }) => ({ status, cached })) },
        tick([answer]),
      );
      layout.show(answer);
    },
  );
  return [head, body];
}
