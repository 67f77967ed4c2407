// The list of models, and one version.

import { get, poll } from "./api.js";
import { card, code, empty, facts, h, heading, input, parameter, region, table } from "./dom.js";
import { bytes, count, linkTo, linkToModel, moment, shortId } from "./format.js";
import { layerGraph, tensor } from "./graph.js";
import { download, fields, fileList } from "./values.js";

const idOf = ({ name, version }) => `${name}:${version}`;
const modelLink = (id) => h("a.name", { href: linkToModel(id) }, id);
const tags = (model) => model.tags.map((tag) => [h("span.tag", null, tag), " "]);
const maker = ({ run, job, task }) =>
  run && [h("a", { href: linkTo(job ?? run) }, task ?? "run"), " ", h("span.id", null, shortId(job ?? run))];

export const modelTable = (models) =>
  table(
    ["Model", "Tags", "Type", "Parameters#", "Size#", "Saved", "Made by"],
    models.map((model) => [
      [modelLink(idOf(model)), model.versions > 1 && h("span.muted", null, ` of ${count(model.versions)} versions`)],
      tags(model),
      model.type,
      count(model.parameters),
      bytes(model.bytes),
      moment(model.created),
      maker(model),
    ]),
  );

export function models() {
  let all = [];
  const list = region("div", (newest) => {
    if (newest.length) return modelTable(newest);
    return all.length
      ? empty("No model matches")
      : empty("No models yet", "Save one with ", code('ol.save_model(model, "name")'), ". Each save is a new version.");
  });
  const show = () => {
    const isFound = (model) =>
      [model.name, model.type, ...model.tags].join(" ").toLowerCase().includes(parameter("search").toLowerCase());
    const newest = new Map();
    all
      .filter(isFound)
      .forEach((model) => newest.set(model.name, { ...model, versions: (newest.get(model.name)?.versions ?? 0) + 1 }));
    list.show([...newest.values()].sort((a, b) => new Date(b.created) - new Date(a.created)));
  };
  poll(
    () => get("models"),
    (answer) => show((all = answer)),
  );
  return [heading([], "Models"), card("Newest versions", input("search", "Search models", show), list)];
}

function signature({ signature: { inputs, outputs } }) {
  const rows = (side, specs) => specs.map((spec) => [h("span.tag", null, side), spec.name, code(tensor(spec))]);
  const advice =
    !outputs.length &&
    h(
      "p.note",
      null,
      "With ",
      code("example_input"),
      ", ",
      code("save_model"),
      " records shapes and the graph's edges.",
    );
  return [table(["Side", "Name", "Tensor"], [...rows("input", inputs), ...rows("output", outputs)]), advice];
}

export const describedModel = (model, title) =>
  card(
    title,
    h("span.muted", null, `${model.type}, ${count(model.parameters)} parameters`),
    h("div.pair", null, h("div", null, signature(model)), h("div", null, layerGraph(model.graph))),
  );

function lineage({ lineage: from, descendants }) {
  const links = (ids) => ids.length > 0 && ids.map((id) => [modelLink(id), " "]);
  const files = Object.entries(from.code).map(([name, blob]) => ({ name, ...blob }));
  return card(
    "Lineage",
    null,
    h(
      "div.padded",
      null,
      facts([
        ["Made by", maker(from) ?? "a program outside any run"],
        ["Had loaded", links(from.models)],
        ["Loaded for", links(descendants.map(idOf))],
      ]),
    ),
    h("h3", null, "Inputs"),
    fields(from.inputs, "None are recorded."),
    h("h3", null, "Code"),
    files.length ? fileList(files) : h("p.note", null, "It had no source file."),
  );
}

export function model(id) {
  const page = region("div", (model) => [
    heading([["Models", "/models"]], idOf(model), tags(model)),
    facts([
      ["Type", `${model.type} (${model.framework})`],
      ["Parameters", count(model.parameters)],
      ["Trainable", count(model.trainable_parameters)],
      ["Saved", moment(model.created)],
      [
        "Weights",
        download(
          { ...model.weights, name: `${model.name}-${model.version}.safetensors` },
          `${bytes(model.weights.size)} of safetensors`,
        ),
      ],
      ["Load it", code(`ol.load_model("${idOf(model)}")`)],
    ]),
    h(
      "div.stack",
      null,
      h(
        "div.pair",
        null,
        h(
          "div.stack",
          null,
          card("Signature", null, signature(model)),
          card("Metadata", null, fields(model.metadata, "It has none.")),
          lineage(model),
        ),
        card("Layers", null, layerGraph(model.graph)),
      ),
      card("Versions", null, modelTable(model.versions.toReversed().slice(0, 500))),
    ),
  ]);
  poll(() => get("model", { id }), page.show);
  return page;
}
