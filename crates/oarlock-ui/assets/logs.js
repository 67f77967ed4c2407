// The end of a job's logs, by rank and attempt, with a search through all of them.

import { get, poll } from "./api.js";
import { card, choice, empty, h, input, parameter, region } from "./dom.js";
import { bytes, clock, count, linkTo } from "./format.js";

const [FIRST_LINES, MOST_LINES] = [300, 20000];
const TERMINAL_CODES = /\x1b\[[0-?]*[ -/]*[@-~]/g;

function marked(text, search) {
  if (!search) return text;
  const pattern = new RegExp(`(${search.replace(/[.*+?^${}()|[\]\\]/g, "\\$&")})`, "iu");
  return text.split(pattern).map((part, at) => (at % 2 ? h("mark", null, part) : part));
}

export function logsCard(id, title) {
  let [job, seen, wanted] = [undefined, null, FIRST_LINES];
  const anew = (lines = FIRST_LINES) => {
    [seen, wanted] = [null, lines];
    refresh();
  };
  const draw = ({ lines, is_whole: isWhole, bytes: size }, search) => {
    if (!lines.length) {
      if (job?.cached_from)
        return empty(
          "The result came from the cache",
          h("a", { href: linkTo(job.cached_from) }, "See the job that made it"),
        );
      return size
        ? empty("No line matches")
        : empty(
            "No output",
            job
              ? "What its ranks print shows here."
              : "A detached workflow's prints show here. Each job has logs of its own.",
          );
    }
    const hasRanks = job?.attempts.some((each) => each.world_size > 1);
    const earlier =
      wanted < MOST_LINES
        ? h("button", { type: "button", onclick: () => anew(Math.min(wanted * 4, MOST_LINES)) }, "Show earlier lines")
        : `These are the last ${count(MOST_LINES)} lines. Search for earlier ones, or use oarlock logs.`;
    const rows = lines.map((line, at) => [
      at > 0 && line.attempt !== lines[at - 1].attempt && h("div.divider", null, `Attempt ${line.attempt}`),
      h(
        `div.row.${line.note ? "remark" : line.stream}`,
        null,
        h("time", null, clock(line.micros / 1000)),
        hasRanks && h("span.rank", null, `rank ${line.rank}`),
        h("span", null, marked(line.text.replace(TERMINAL_CODES, ""), search)),
      ),
    ]);
    return [!isWhole && h("div.divider", null, earlier), rows];
  };
  const [log, size] = [
    region("div.log", draw, { tabindex: 0, role: "group", "aria-label": "Lines" }),
    region("span.muted", (total) => total > 0 && bytes(total)),
  ];
  const refresh = poll(
    () =>
      get("logs", {
        id,
        seen,
        lines: wanted,
        search: parameter("find"),
        rank: parameter("of"),
        attempt: parameter("attempt"),
      }),
    (answer) => {
      const below = log.scrollHeight - log.scrollTop - log.clientHeight;
      // New lines do not move what the user has scrolled up to read.
      if (below > 30 && seen !== null) return;
      log.show(answer, parameter("find"));
      log.scrollTop = log.scrollHeight - log.clientHeight - (wanted > FIRST_LINES ? below : 0);
      size.show((seen = answer.bytes));
    },
  );
  const [ranks, attempts] = [
    choice("of", "Rank of the logs", () => anew()),
    choice("attempt", "Attempt", () => anew()),
  ];
  return Object.assign(card(title, [size, ranks, attempts, input("find", "Search logs", () => anew())], log), {
    show(given) {
      const all = (job = given)?.attempts ?? [];
      const most = all.reduce((most, each) => Math.max(most, each.world_size), 0);
      ranks.show([["", "All ranks"], ...Array.from({ length: most }, (_, rank) => [rank, `Rank ${rank}`])]);
      attempts.show([["", "All attempts"], ...all.map(({ attempt }) => [attempt, `Attempt ${attempt}`])]);
      [ranks.hidden, attempts.hidden] = [most < 2, all.length < 2];
    },
  });
}
