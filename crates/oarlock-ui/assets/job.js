// What is particular to a job's page.

import { card, h, table } from "./dom.js";
import { count, counted, linkTo, seconds, shortId, took } from "./format.js";
import { timeline } from "./timeline.js";

const MOST_ATTEMPTS = 50;

export function jobFacts(job) {
  const [last, account] = [job.attempts.at(-1), job.account];
  const link = (id) => id && h("a", { href: linkTo(id) }, shortId(id));
  return [
    ["Gang", last && `${counted(last.world_size, "rank")} on ${counted(last.nodes, "node")}`],
    ["Attempts", job.attempts.length],
    ["Useful time", account && `${(account.useful_share * 100).toFixed(1)}%`],
    ["Steps lost", account && job.attempts.length > 1 && count(account.steps_lost)],
    ["Slurm job", job.slurm_job],
    ["Kubernetes job", job.kubernetes_job],
    ["Submitted by", link(job.parent)],
    ["Result of", link(job.cached_from)],
    ["Cache miss", job.miss.join("; ")],
  ];
}

function ending(attempt) {
  const { failure, ended } = attempt;
  if (!failure) return h("span.muted", null, ended ? "" : "running");
  const text = [
    h(`span.tag.${failure.kind === "preempted" ? "cancelled" : "failed"}`, null, failure.kind),
    " ",
    failure.message,
  ];
  return failure.detail
    ? h("details.wraps", null, h("summary", null, text), h("pre.scroll", null, failure.detail))
    : h("span.wraps", null, text);
}

export function story(job, saves) {
  if (!job.attempts.length) return null;
  const rows = job.attempts.slice(-MOST_ATTEMPTS).map((attempt) => {
    const { training, recovery_seconds: recovery } = attempt;
    const restored = training?.restored_from && h("span.muted", null, ` from ${training.restored_from}`);
    return [
      attempt.attempt,
      attempt.world_size,
      took(attempt.started, attempt.ended),
      training && [`${count(training.first_step)} to ${count(training.last_step)}`, restored],
      recovery != null && `${seconds(recovery)}, ${counted(attempt.steps_lost, "step")} lost`,
      ending(attempt),
    ];
  });
  const unwritten = job.checkpoints
    .filter((each) => each.error)
    .map((each) => h("p.note", null, `The checkpoint of step ${each.step} could not be written: ${each.error}`));
  const key = [
    ["attempt", "attempt"],
    ["lost", "failed"],
    ["recovery", "recovery"],
    ["save", "checkpoint stored"],
  ];
  return card(
    "Timeline",
    key.map(([kind, text]) => h("span.key", null, h(`i.${kind}`), text)),
    timeline(job, saves),
    unwritten,
    table(["Attempt", "Ranks", "Took", "Steps", "Recovery", "Ended by"], rows),
  );
}
