// Sorting, rows that act as their link, and names and commands that can be copied.

import { copyText } from "./dom.js";

export function setUpTables() {
  document.addEventListener("click", ({ target }) => {
    const header = target.closest(".sortable th:has(button)");
    if (header) sortBy(header);
    else if (target.matches("[data-copy]")) copyText(target.previousElementSibling.textContent, target);
    else if (target.matches(".short") && !target.closest("a")) showInFull(target);
    else if (!target.closest("button, a, summary, code") && getSelection().isCollapsed) {
      target.closest("[data-row]")?.querySelector("button.link")?.click();
    }
  });
}

function showInFull(name) {
  Object.assign(name, { textContent: name.title, className: "full" });
  getSelection().selectAllChildren(name);
}

/** Numbers start with the largest, and unknown ones always come last. */
function sortBy(header) {
  const body = header.closest("table").tBodies[0];
  const first = header.classList.contains("number") ? "descending" : "ascending";
  const other = first === "ascending" ? "descending" : "ascending";
  const order = header.ariaSort === first ? other : first;
  for (const each of header.parentElement.cells) each.ariaSort = each === header ? order : null;
  const sign = order === "ascending" ? 1 : -1;
  const compare = (...rows) => {
    const [a, b] = rows.map((row) => row.cells[header.cellIndex]);
    const [x, y] = [a.dataset.value, b.dataset.value];
    if (x === undefined) return sign * a.textContent.localeCompare(b.textContent, "en", { numeric: true });
    return x === "" || y === "" ? (x === "") - (y === "") : sign * (x - y);
  };
  body.append(...[...body.rows].sort(compare));
}
