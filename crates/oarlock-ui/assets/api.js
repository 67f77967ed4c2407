// Requests to the server, and the polls that keep a view live.

const given = new URL(location);
if (given.searchParams.has("token")) {
  localStorage.setItem("token", given.searchParams.get("token"));
  given.searchParams.delete("token");
  history.replaceState(null, "", given);
}

const PAUSE = 600;
const filled = (query) =>
  new URLSearchParams(Object.entries(query).filter(([, value]) => value !== "" && value != null));

/** For an image or a download, which can send no header. */
export const address = (route, query) => `/api/${route}?${filled({ ...query, token: localStorage.getItem("token") })}`;

export async function get(route, query = {}) {
  const headers = { Authorization: `Bearer ${localStorage.getItem("token")}` };
  const response = await fetch(`/api/${route}?${filled(query)}`, { headers }).catch(() => {
    throw new Error("the server does not answer; `oarlock ui` starts it again");
  });
  if (response.ok) return response.json();
  throw new Error(response.status === 400 ? await response.text() : (await response.json()).error);
}

let polls = new Set();

function showTrouble() {
  const banner = document.getElementById("trouble");
  const message = [...polls].find((each) => each.error)?.error.message ?? "";
  if (banner.textContent !== message) banner.textContent = message;
  banner.hidden = !message;
}

/** Asks and shows until the view is left. Returns a function that asks again now, and drops any answer under way. */
export function poll(ask, show, isUrgent = () => false) {
  const own = { round: 0 };
  async function again() {
    clearTimeout(own.timer);
    const [round, began] = [++own.round, performance.now()];
    const isCurrent = () => polls.has(own) && round === own.round;
    let answer;
    try {
      if (!document.hidden || round === 1) answer = await ask();
      if (!isCurrent()) return;
      if (answer != null) show(answer);
      own.error = null;
    } catch (error) {
      if (!isCurrent()) return;
      own.error = error;
    }
    showTrouble();
    // A slow answer is asked for less often, which spares a shared machine.
    own.timer = setTimeout(again, answer && isUrgent(answer) ? 0 : Math.max(PAUSE, 2 * (performance.now() - began)));
  }
  polls.add(own);
  queueMicrotask(again);
  return again;
}

export function endPolls() {
  polls.forEach((each) => clearTimeout(each.timer));
  polls = new Set();
  showTrouble();
}
