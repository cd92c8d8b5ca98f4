"use strict";

// Cells with a data-value sort as numbers, and those where it is empty come last either way.
function sortBy(head) {
  const ascending = head.getAttribute("aria-sort") !== "ascending";
  for (const other of head.parentElement.children) other.removeAttribute("aria-sort");
  head.setAttribute("aria-sort", ascending ? "ascending" : "descending");
  const body = head.closest("table").tBodies[0];
  const sign = ascending ? 1 : -1;
  const order = (a, b) => {
    const [x, y] = [a.dataset.value, b.dataset.value];
    if (x === undefined) return sign * a.textContent.trim().localeCompare(b.textContent.trim(), "en", { numeric: true });
    return x === "" || y === "" ? (x === "") - (y === "") : sign * (x - y);
  };
  body.append(...[...body.rows].sort((a, b) => order(a.cells[head.cellIndex], b.cells[head.cellIndex])));
}

function toggleSeries(key) {
  const series = key.closest("figure").querySelector(`g[data-series="${key.dataset.series}"]`);
  key.setAttribute("aria-pressed", !series.classList.toggle("off"));
}

function toggleTheme() {
  const root = document.documentElement.dataset;
  const dark = root.theme ? root.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.theme = dark ? "light" : "dark";
}

function reveal(hash) {
  const target = document.getElementById(hash.slice(1));
  if (target instanceof HTMLDetailsElement) target.open = true;
}

function onClick(selector, action) {
  for (const element of document.querySelectorAll(selector)) element.addEventListener("click", () => action(element));
}

onClick(".sortable th", sortBy);
onClick(".key", toggleSeries);
onClick("#theme", toggleTheme);
onClick(".solution a", (link) => reveal(link.hash));
document.getElementById("theme").hidden = false;
reveal(location.hash);
