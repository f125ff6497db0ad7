// Folding, sorting, rows that act as their link, and names and commands that can be copied.

import { copyText } from "./dom.js";

// In characters: more than this gets a wider place in a folded row.
const LONG_CELL = 15;

export function setUpTables() {
  for (const table of document.querySelectorAll(".scroll > table")) foldWhenTooWide(table);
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

/** A table that does not fit becomes a list of its rows, in which each cell has its column's title. */
function foldWhenTooWide(table) {
  const frame = table.parentElement;
  const titles = [...table.tHead.rows[0].cells].map((cell) => cell.textContent.trim());
  for (const row of table.tBodies[0].rows) {
    for (const cell of row.cells) {
      const text = cell.textContent.trim();
      if (text && (text !== "-" || !cell.cellIndex)) cell.dataset.title = titles[cell.cellIndex];
      cell.classList.toggle("long", text.length > LONG_CELL);
    }
  }
  const fit = () => {
    frame.classList.remove("folded");
    frame.classList.toggle("folded", frame.scrollWidth > frame.clientWidth + 1);
  };
  // Only a new width matters, and the frame's height must not change while it is being reported.
  let width = 0;
  new ResizeObserver(() => {
    if (frame.offsetWidth !== width) requestAnimationFrame(fit);
    width = frame.offsetWidth;
  }).observe(frame);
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
