// One chart, drawn by uPlot.

import { h } from "./dom.js";
import { bytes, compact, count, seconds } from "./format.js";

const HEIGHT = 220;
const POWERS_OF_TWO = Array.from({ length: 50 }, (_, power) => 2 ** power);

function smoothed(values, weight) {
  let [sum, total] = [0, 0];
  return values.map((value) => (value === null ? null : (sum = sum * weight + value) / (total = total * weight + 1)));
}

/** To the height at which a value is drawn, and back. uPlot's own scales fail or hang on extreme values. */
function scaleOf(lines, isLog) {
  if (isLog) return { to: (value) => (value > 0 ? Math.log10(value) : null), from: (height) => 10 ** height };
  const sizes = lines.flatMap((line) => line.values.filter((value) => typeof value === "number").map(Math.abs));
  const largest = sizes.reduce((a, b) => Math.max(a, b), 0);
  const unit = largest > 1e13 || (largest < 1e-4 && largest > 1e-300) ? 10 ** Math.floor(Math.log10(largest)) : 1;
  return { to: (value) => value / unit, from: (height) => height * unit };
}

function padded(_, low, high) {
  const room = Math.max((high - low) * 0.08, Math.max(-low, high) * 2e-3, 1e-7);
  return !low && !high ? [-1, 1] : [low - room, high + room];
}

/** Each line is a faint series as it was logged, and a strong one that is smoothed. */
function columns(lines, smoothing, scale) {
  const finite = (value) => (typeof value === "number" ? scale.to(value) : null);
  const tables = lines.map(({ steps, values, means }) => {
    let repeats = 0;
    const distinct = steps.map((step, at) => step + (repeats = step === steps[at - 1] ? repeats + 1 : 0) * 1e-4);
    return [distinct, values.map(finite), smoothed((means.length ? means : values).map(finite), smoothing)];
  });
  return uPlot.join(tables);
}

export function plot(format, isTimed, zoom) {
  const [element, tip] = [h("div.plot"), h("div.tip", { hidden: true })];
  let chart, lines, scale, shape;
  const themed = (name) => () => getComputedStyle(document.body).getPropertyValue(name);
  const axis = {
    stroke: themed("--muted"),
    grid: { stroke: themed("--grid"), width: 1 },
    ticks: { show: false },
    font: "11px system-ui",
  };

  function hover({ cursor, width }) {
    if ((tip.hidden = cursor.idx == null)) return;
    const step = Math.round(chart.data[0][cursor.idx]);
    const rows = lines
      .slice(0, 12)
      .filter(({ steps }) => steps[0] <= step && step <= steps.at(-1))
      .map((line) => {
        const value = line.values[line.steps.findLastIndex((each) => each <= step)];
        return h(
          "div",
          null,
          h("i.dot", { style: { background: line.colour } }),
          line.label,
          h("b", null, typeof value === "number" ? format(value) : value),
        );
      });
    tip.replaceChildren(h("div.muted", null, isTimed ? `after ${seconds(step)}` : `step ${count(step)}`), ...rows);
    tip.classList.toggle("left", cursor.left > width / 2 - 50);
  }

  function select(chart) {
    const { left, width } = chart.select;
    if (width > 4) zoom(Math.floor(chart.posToVal(left, "x")), Math.ceil(chart.posToVal(left + width, "x")));
    chart.setSelect({ width: 0, height: 0 }, false);
  }

  function create(data) {
    const series = lines.flatMap((line) => [
      { stroke: line.colour, alpha: 0.22, width: 1, points: { show: false } },
      { stroke: line.colour, width: 1.75, points: { show: line.steps.length < 25, size: 5, fill: line.colour } },
    ]);
    const labels = (text) => (_, ticks) => ticks.map((tick) => (tick == null ? null : text(tick)));
    const x = {
      ...axis,
      size: 28,
      space: 70,
      values: labels(
        isTimed ? (tick) => (tick ? seconds(tick) : "0") : (tick) => (Number.isInteger(tick) ? compact(tick) : null),
      ),
    };
    const steps = ({ data: [all] }) => (all.at(-1) - all[0] < 1 ? [all[0] - 1, all[0] + 1] : [all[0], all.at(-1)]);
    const fromZero = (_, low, high) => [0, high * 1.1 || 1];
    const options = {
      width: element.clientWidth || 400,
      height: HEIGHT,
      legend: { show: false },
      cursor: { y: false, points: { show: false }, drag: { x: Boolean(zoom), setScale: false } },
      scales: { x: { time: false, range: steps }, y: { range: isTimed ? fromZero : padded } },
      axes: [
        x,
        {
          ...axis,
          size: isTimed ? 72 : 60,
          values: labels((tick) => format(scale.from(tick))),
          ...(format === bytes && { incrs: POWERS_OF_TWO }),
        },
      ],
      series: [{}, ...series],
      hooks: { setCursor: [hover], setSelect: [select] },
    };
    chart?.destroy();
    chart = new uPlot(options, data, element);
    element.append(tip);
  }

  const sizes = new ResizeObserver(() => {
    if (element.isConnected) return chart?.setSize({ width: element.clientWidth, height: HEIGHT });
    chart?.destroy();
    sizes.disconnect();
  });
  sizes.observe(element);
  element.redraw = () => chart?.redraw(false);
  element.show = (given, { smoothing, isLog }) => {
    [lines, scale] = [given, scaleOf(given, isLog)];
    const data = columns(lines, smoothing, scale);
    const isSame = shape === (shape = JSON.stringify(lines.map((line) => [line.colour, line.steps.length < 25])));
    if (isSame) chart.setData(data);
    else create(data);
  };
  return element;
}
