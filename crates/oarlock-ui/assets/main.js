// Picks the view for an address, and keeps the theme.

import { endPolls } from "./api.js";
import { compare } from "./compare.js";
import { empty, h } from "./dom.js";
import { model, models } from "./models.js";
import { run } from "./run.js";
import { runs } from "./runs.js";

const main = document.querySelector("main");

function view() {
  const [section, first, second, third] = location.pathname.split("/").slice(1).map(decodeURIComponent);
  if (section === "compare") return compare();
  if (section === "models") return first ? model(`${first}:${second || "latest"}`) : models();
  if (!first) return runs();
  if (!second || (second === "jobs" && third))
    return run(third ? `${first}-${third.replace(/^[0-9a-f]{12}-/, "")}` : first);
  return empty("There is no such page", h("a", { href: "/" }, "See all runs"));
}

function route() {
  endPolls();
  main.replaceChildren(h("div.view", null, view()));
  for (const link of document.querySelectorAll(".bar nav a")) {
    link.ariaCurrent = (link.pathname === "/models") === location.pathname.startsWith("/models") ? "page" : null;
  }
}

addEventListener("popstate", route);
addEventListener("click", (event) => {
  const href = event.target.closest("a:not([download])")?.getAttribute("href");
  if (!href || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  history.pushState(null, "", href);
  route();
  scrollTo(0, 0);
  main.focus({ preventScroll: true });
});

addEventListener("keydown", (event) => {
  const search = main.querySelector("input[type=search]");
  if (event.key === "/" && search && !event.target.matches("input, select")) {
    event.preventDefault();
    search.focus();
  }
});

const toggle = document.getElementById("theme");
const system = matchMedia("(prefers-color-scheme: dark)");

function applyTheme() {
  const theme = localStorage.getItem("theme") ?? (system.matches ? "dark" : "light");
  document.documentElement.dataset.theme = theme;
  toggle.textContent = theme === "dark" ? "Light theme" : "Dark theme";
  document.querySelectorAll(".plot").forEach((each) => each.redraw());
}

toggle.addEventListener("click", () => {
  localStorage.setItem("theme", document.documentElement.dataset.theme === "dark" ? "light" : "dark");
  applyTheme();
});
system.addEventListener("change", applyTheme);
applyTheme();
route();
