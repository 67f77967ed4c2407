// A job's attempts, recoveries and checkpoints along its time.

import { h } from "./dom.js";
import { clock, count, hasEnded, seconds } from "./format.js";

const TICKS = 5;

export function timeline(job, saves) {
  const time = (moment) => (moment ? +new Date(moment) : Date.now());
  const start = time(job.attempts[0].started);
  const ends = [
    ...job.attempts.map((each) => each.ended ?? (hasEnded(job) ? each.started : null)),
    ...saves.map(([at]) => at),
  ];
  const span = Math.max(ends.reduce((latest, each) => Math.max(latest, time(each)), 0) - start, 1);
  const share = (from, to) => `${(100 * (to - from)) / span}%`;
  const bar = (kind, from, to, title, text) =>
    h(`div.${kind}`, { title, style: { left: share(start, from), width: share(from, to) } }, text);

  const attempts = job.attempts.map(({ attempt, started, ended, failure }) => {
    const title = `Attempt ${attempt}, from ${clock(started)}${failure ? `: ${failure.message}` : ""}`;
    return bar(
      failure && failure.kind !== "preempted" ? "lost" : "attempt",
      time(started),
      time(ended),
      title,
      `Attempt ${attempt}`,
    );
  });
  const recoveries = job.attempts
    .filter((each) => each.recovery_seconds != null)
    .map(({ training, recovery_seconds: recovery }) =>
      bar(
        "recovery",
        time(training.ended),
        time(training.ended) + recovery * 1000,
        `Recovered in ${seconds(recovery)}`,
      ),
    );
  const stored = saves.map(([at, step]) =>
    h("div.save", {
      title: `Checkpoint of step ${count(step)}, stored at ${clock(at)}`,
      style: { left: share(start, time(at)) },
    }),
  );
  const ticks = Array.from({ length: TICKS }, (_, at) =>
    h("span", null, at ? seconds((span * at) / (TICKS - 1) / 1000) : clock(start)),
  );
  return h(
    "div.timeline",
    { role: "img", "aria-label": "The attempts in the table below, over time" },
    h("div.track", null, attempts, recoveries, stored),
    h("div.ticks", null, ticks),
  );
}
