// Inputs, results and metadata, with their files.

import { address } from "./api.js";
import { h } from "./dom.js";
import { bytes, count } from "./format.js";
import { tensor } from "./graph.js";

const [MOST_ROWS, LONGEST_TEXT, MOST_IMAGES, LARGEST_IMAGE] = [200, 600, 24, 32 << 20];
const isScalar = (value) => value === null || typeof value !== "object";

function described(value) {
  if (["array", "tensor"].includes(value.kind) && Array.isArray(value.shape)) return `${value.kind} ${tensor(value)}`;
  if (["file", "dir"].includes(value.kind) && (value.name ?? value.location))
    return `${value.name ?? value.location}${value.kind === "dir" ? "/" : ""}`;
  if (value.kind === "object" && value.type)
    return `${value.type}${value.parameters == null ? "" : `, ${count(value.parameters)} parameters`}`;
}

/** Pairs of a path, such as `hp.lr`, and a text. */
export function flattened(value, path = "") {
  const isLeaf =
    isScalar(value) || (Array.isArray(value) && value.every(isScalar)) || (path && !Object.keys(value).length);
  const text = isLeaf
    ? typeof value === "string"
      ? value
      : JSON.stringify(value, null, 1)
          .replace(/\n */g, " ")
          .replace(/^\[ | \]$/g, (end) => end.trim())
    : described(value);
  if (text != null) return [[path, text.length > LONGEST_TEXT ? `${text.slice(0, LONGEST_TEXT)} …` : text]];
  return Object.entries(value).flatMap(([key, item]) =>
    flattened(item, Array.isArray(value) ? `${path}[${key}]` : path ? `${path}.${key}` : key),
  );
}

export function fields(value, nothing) {
  const rows = value == null ? [] : flattened(value);
  if (!rows.length) return h("p.note", null, nothing);
  const list = rows
    .slice(0, MOST_ROWS)
    .map(([path, text]) => h("div", null, h("dt", null, path || "value"), h("dd", null, text)));
  return [
    h("dl.fields.scroll", null, list),
    rows.length > MOST_ROWS && h("p.note", null, `And ${count(rows.length - MOST_ROWS)} more.`),
  ];
}

export const download = ({ hash, name }, ...text) =>
  h("a", { href: address("file", { hash, name }), download: name.split("/").at(-1) }, text);

export const fileList = (files) =>
  h(
    "ul.files.scroll",
    null,
    files.map((file) => h("li", null, download(file, file.name), h("span.muted", null, bytes(file.size)))),
  );

export function shownValue(shown, nothing) {
  if (shown?.error) return h("p.note", null, `It cannot be read: ${shown.error}`);
  const files = shown?.files ?? [];
  const images = files
    .filter(({ name, size }) => /\.(png|jpe?g|gif|webp|svg)$/i.test(name) && size <= LARGEST_IMAGE)
    .slice(0, MOST_IMAGES);
  return [
    fields(shown?.value, nothing),
    images.length > 0 &&
      h(
        "div.images",
        null,
        images.map(({ hash, name }) =>
          h("img", { src: address("file", { hash, name }), alt: name, title: name, loading: "lazy" }),
        ),
      ),
    files.length > 0 && fileList(files),
    files.length >= 200 && h("p.note", null, "These are the first files. oarlock get fetches all of a result's."),
  ];
}
