// Numbers, sizes and times for people, and the addresses of views.

export const count = (number) => number.toLocaleString("en-US");

export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

/** One that is not finite arrives as text. */
export function number(value, digits = 4) {
  if (typeof value !== "number") return value ?? "";
  if (Number.isInteger(value) && Math.abs(value) < 1e9) return count(value);
  const size = Math.abs(value);
  if (size >= 1e-3 && size < 1e9) return String(+value.toPrecision(Math.max(digits, Math.ceil(Math.log10(size)))));
  return value.toExponential(digits - 1).replace(/\.?0+e/, "e");
}

export const compact = (value) => value.toLocaleString("en-US", { notation: "compact", maximumSignificantDigits: 4 });

export function bytes(size) {
  const power = Math.min(Math.floor(Math.log2(Math.max(size, 1)) / 10), 4);
  return `${+(size / 1024 ** power).toPrecision(power ? 4 : 5)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function seconds(total) {
  if (total < 1) return `${+(total * 1000).toPrecision(3)} ms`;
  if (total < 60) return `${+total.toFixed(1)} s`;
  const [whole, part] = total < 3600 ? [60, 1] : total < 86400 ? [3600, 60] : [86400, 3600];
  const unit = { 1: "s", 60: "min", 3600: "h", 86400: "d" };
  return `${Math.floor(total / whole)} ${unit[whole]} ${Math.floor((total % whole) / part)} ${unit[part]}`;
}

export const took = (from, to) =>
  from ? seconds(Math.max((to ? new Date(to) : Date.now()) - new Date(from), 0) / 1000) : "";

const MOMENT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium", hourCycle: "h23" });
const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
export const moment = (time) => MOMENT.format(new Date(time));
export const clock = (time) => CLOCK.format(new Date(time));

export const hasEnded = (it) => !["pending", "running"].includes(it.status);

/** Changes with the time for as long as something runs, so that its durations are drawn again. */
export const tick = (things) => things.every(hasEnded) || Date.now();

export const shortId = (id) => id.slice(0, 21);

/** Of a run or a job. */
export const linkTo = (id) => `/runs/${id.split("-").map(encodeURIComponent).join("/jobs/")}`;

export const linkToModel = (id) => `/models/${id.split(":").map(encodeURIComponent).join("/")}`;
