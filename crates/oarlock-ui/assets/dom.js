// Builds elements. Text only ever becomes text nodes, so nothing that users wrote can run.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.entries(value).forEach((pair) => element.style.setProperty(...pair));
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  for (const child of children.flat(Infinity)) if (child != null && child !== false) element.append(child);
  return element;
}

/** `h("a.big", {href}, "text")` */
export function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = fill(document.createElement(tag), attributes, children);
  element.classList.add(...classes);
  return element;
}

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const FOCUSABLE = "a, button, input, select, summary, [tabindex]";

// Drawing waits while the user presses a button or has text selected, or the click or the selection would be lost.
const held = new Map();
let pressed = null;
const release = () => setTimeout(() => [...held].forEach(([element, data]) => element.show(...data)));
addEventListener("pointerdown", (event) => (pressed = event.target));
for (const end of ["pointerup", "pointercancel"]) addEventListener(end, () => release((pressed = null)));
document.addEventListener("selectionchange", release);

function isInUse(element) {
  const selection = getSelection();
  return element.contains(pressed) || (!selection.isCollapsed && element.contains(selection.anchorNode));
}

/** An element that is drawn again only when its data changes, and then keeps its focus, scrolling and open parts. */
export function region(selector, draw, attributes) {
  const element = h(selector, attributes);
  let drawn;
  element.show = (...data) => {
    if (isInUse(element)) return void held.set(element, data);
    held.delete(element);
    if (drawn === (drawn = JSON.stringify(data))) return;
    const all = (query) => [...element.querySelectorAll(query)];
    const focused = all(FOCUSABLE).indexOf(document.activeElement);
    const scrolls = all(".scroll").map((each) => [each.scrollLeft, each.scrollTop]);
    const opened = all("details").map((each) => each.open);
    element.replaceChildren();
    fill(element, null, [draw(...data)]);
    all("details").forEach((each, at) => (each.open = opened[at] ?? each.open));
    all(".scroll").forEach((each, at) => scrolls[at] && each.scrollTo(...scrolls[at]));
    all(FOCUSABLE)[focused]?.focus({ preventScroll: true });
  };
  return element;
}

export const card = (title, tools, ...body) =>
  h(
    "section.card",
    { "aria-label": title },
    h("header", null, h("h2", null, title), h("div.tools", null, tools)),
    body,
  );

export const empty = (title, ...advice) => h("div.empty", null, h("strong", null, title), h("p", null, advice));

export const code = (text) => h("code", null, text);

/** A heading that ends with `#` is that of a column of numbers. */
export function table(headings, rows) {
  const kinds = headings.map((each) => (each.endsWith?.("#") ? ".number" : ""));
  const head = headings.map((each, at) => h("th" + kinds[at], { scope: "col" }, kinds[at] ? each.slice(0, -1) : each));
  const body = rows.map((cells) =>
    h(
      "tr",
      null,
      cells.map((cell, at) => h("td" + kinds[at], null, cell)),
    ),
  );
  return h("div.scroll", null, h("table", null, h("thead", null, h("tr", null, head)), h("tbody", null, body)));
}

export const facts = (pairs) =>
  h(
    "dl.facts",
    null,
    pairs.filter(([, fact]) => fact).map(([name, fact]) => h("div", null, h("dt", null, name), h("dd", null, fact))),
  );

export const stateOf = (it) => (it.cached ? "cached" : it.status);

export const pill = (state) => h(`span.pill.${state}`, null, state);

export function heading(trail, title, ...beside) {
  document.title = `${title} · Oarlock`;
  const crumbs = trail.map(([text, href]) => h("a", { href }, text));
  return [h("nav.trail", { "aria-label": "Breadcrumb" }, crumbs), h("div.title", null, h("h1", null, title), beside)];
}

export const parameter = (name) => new URLSearchParams(location.search).get(name) ?? "";

/** A view's settings are in its address, so that it can be shared and reloaded. */
export function setParameters(changes) {
  const url = new URL(location);
  for (const [name, value] of Object.entries(changes)) {
    if (value === "") url.searchParams.delete(name);
    else url.searchParams.set(name, value);
  }
  history.replaceState(null, "", url);
}

function bound(name, changed) {
  return (event) => {
    setParameters({ [name]: event.target.value });
    changed();
  };
}

export function input(name, label, changed, attributes) {
  const element = h("input", {
    type: "search",
    placeholder: label,
    "aria-label": label,
    oninput: bound(name, changed),
    ...attributes,
  });
  return Object.assign(element, { value: parameter(name) || (attributes?.value ?? "") });
}

/** Its `show` takes pairs of a value and its text. */
export function choice(name, label, changed) {
  const option = ([value, text]) => h("option", { value, selected: String(value) === parameter(name) }, text);
  return region("select", (options) => options.map(option), { "aria-label": label, onchange: bound(name, changed) });
}
