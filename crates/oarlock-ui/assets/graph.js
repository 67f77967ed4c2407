// Graphs in stages: a run's from left to right, and a model's from the top down.

import { card, h, svg } from "./dom.js";
import { compact, count, counted, linkTo } from "./format.js";

const MOST_CELLS = 1200;
const MOST_NODES = 1500;
// A node has the colour of the first of these that one of its jobs has.
const STATES = ["failed", "running", "pending", "cancelled", "succeeded", "cached"];

/** Each node has a `stage`, a `width`, a `height` and an `element`. */
function drawn(nodes, edges, isDownward, gap) {
  const [long, wide] = isDownward ? ["height", "width"] : ["width", "height"];
  const stages = [];
  nodes.forEach((node) => (stages[node.stage] ??= []).push(node));
  const breadth = (stage) => stage.reduce((sum, node) => sum + node[wide] + 16, -16);
  const skips = ([from, to]) => nodes[to].stage - nodes[from].stage > 1;
  const margin = edges.some(skips) ? 48 : 4;
  const widest = stages.reduce((most, stage) => Math.max(most, breadth(stage)), 0);
  let along = 4;
  stages.forEach((stage) => {
    let across = margin + (widest - breadth(stage)) / 2;
    for (const node of stage) {
      Object.assign(node, { along, across });
      across += node[wide] + 16;
    }
    along += Math.max(...stage.map((node) => node[long])) + gap;
  });
  const point = (a, b) => (isDownward ? `${b} ${a}` : `${a} ${b}`);
  const paths = edges.map((edge) => {
    const [from, to] = [nodes[edge[0]], nodes[edge[1]]];
    const [a, b, c, d] = [
      from.along + from[long],
      from.across + from[wide] / 2,
      to.along - 5,
      to.across + to[wide] / 2,
    ];
    const bend = (a, b, c, d) => `C ${point((a + c) / 2, b)}, ${point((a + c) / 2, d)}, ${point(c, d)}`;
    // One that skips a stage goes round the side.
    const side = margin - 12 - 8 * ((to.stage - from.stage) % 4);
    const route = skips(edge)
      ? `${bend(a, b, a + gap, side)} L ${point(c + 5 - gap, side)} ${bend(c + 5 - gap, side, c, d)}`
      : bend(a, b, c, d);
    return svg("path", { class: `edge ${edge[2] ?? ""}`, d: `M ${point(a, b)} ${route}`, "marker-end": "url(#arrow)" });
  });
  const pixels = (a, b, [x, y]) => ({ [isDownward ? y : x]: `${a}px`, [isDownward ? x : y]: `${b}px` });
  for (const node of nodes) {
    Object.assign(
      node.element.style,
      pixels(node.along, node.across, ["left", "top"]),
      pixels(node[long], node[wide], ["width", "height"]),
    );
  }
  const arrow = svg(
    "marker",
    { id: "arrow", markerWidth: 5, markerHeight: 5, refX: 2, refY: 2.5, orient: "auto" },
    svg("path", { d: "M0 0L5 2.500L0 5z" }),
  );
  const style = pixels(along - gap + 4, widest + 2 * margin, ["width", "height"]);
  return h(
    "div.graph.scroll",
    { tabindex: 0, role: "group", "aria-label": "Graph" },
    h(
      "div",
      { style },
      svg("svg", { "aria-hidden": "true" }, arrow, paths),
      nodes.map((node) => node.element),
    ),
  );
}

function taskNode({ task, stage, jobs: places }, all) {
  const jobs = places.map((place) => all[place]);
  const state = STATES.find((each) => jobs.some((job) => job.state === each));
  if (jobs.length === 1) {
    const element = h(
      `a.node.${state}`,
      { href: linkTo(jobs[0].id), title: task },
      h("strong", null, task),
      h("small", null, state, jobs[0].took && ` · ${jobs[0].took}`),
    );
    return { stage, element, width: 170, height: 56 };
  }
  const shown =
    jobs.length > MOST_CELLS
      ? jobs.toSorted((a, b) => STATES.indexOf(a.state) - STATES.indexOf(b.state)).slice(0, MOST_CELLS)
      : jobs;
  const [cell, columns] = shown.length > 60 ? [9, 50] : [16, 10];
  // The table of jobs is the keyboard's way to these.
  const cells = shown.map((job, at) =>
    h(`a.${job.state}`, { href: linkTo(job.id), title: `${task} #${at + 1}: ${job.state}`, tabindex: -1 }),
  );
  const done = jobs.filter((job) => ["succeeded", "cached"].includes(job.state)).length;
  const element = h(
    `div.node.${state}`,
    { title: task },
    h("strong", null, task),
    h("small", null, `${count(done)} of ${counted(jobs.length, "job")} done`),
    h("div.cells", { style: { "--cell": `${cell}px` } }, cells),
  );
  return { stage, element, width: columns * cell + 30, height: 62 + Math.ceil(shown.length / columns) * cell };
}

function bounded(nodes, edges, draw) {
  const note =
    nodes.length > MOST_NODES &&
    h("p.note", null, `These are the first ${count(MOST_NODES)} of ${count(nodes.length)} nodes.`);
  return [
    draw(
      nodes.slice(0, MOST_NODES),
      edges.filter(([from, to]) => Math.max(from, to) < MOST_NODES),
    ),
    note,
  ];
}

export function runGraph({ nodes, edges }, jobs) {
  if (!nodes.length) return null;
  const key = [
    h("span.key", null, h("i.line"), "passed on as a Job, or submitted"),
    h("span.key", null, h("i.line.later"), "called after"),
  ];
  return card(
    "Graph",
    key,
    bounded(nodes, edges, (nodes, edges) =>
      drawn(
        nodes.map((node) => taskNode(node, jobs)),
        edges,
        false,
        56,
      ),
    ),
  );
}

export const tensor = ({ dtype, shape }) => (shape ? `${dtype}[${shape.map((size) => size ?? "?").join(", ")}]` : "");

/** Where no edges are known, the layers stand in the order of their definition. */
export function layerGraph(graph) {
  return bounded(graph.layers, graph.edges, (layers, edges) => {
    const stages = layers.map((_, at) => (edges.length ? 0 : at));
    for (const [from, to] of edges.toSorted((a, b) => a[1] - b[1])) stages[to] = Math.max(stages[to], stages[from] + 1);
    const nodes = layers.map(({ name, type, parameters, outputs }, at) => {
      const about = [outputs.map(tensor).join(", "), parameters ? `${compact(parameters)} parameters` : ""]
        .filter(Boolean)
        .join(" · ");
      const element = h(
        `div.node.layer.${parameters ? "running" : "pending"}`,
        { title: `${name}\n${about}` },
        h("strong", null, name, " ", h("span.muted", null, type)),
        h("small", null, about),
      );
      return { stage: stages[at], element, width: 290, height: 50 };
    });
    return drawn(nodes, edges, true, edges.length ? 26 : 8);
  });
}
