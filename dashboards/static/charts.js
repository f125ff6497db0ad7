// What the plotly charts share.

import { color, element, fontFamily, hideTooltip, showTooltip } from "./dom.js";

const MOST_TICKS = 12;
const AXIS_WIDTH = 60;
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

/** Starting plotly takes longer than all else, so it waits until the page has been painted. */
async function startPlotly() {
  await new Promise((resume) => {
    requestAnimationFrame(() => setTimeout(resume));
    setTimeout(resume, 200); // A tab in the background gets no frames.
  });
  if (window.Plotly) return;
  document.head.append(element("script", { text: document.getElementById("plotly").text }));
}

/** Plotly reads a subset of HTML in any text that it is given. */
export function plainText(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

/** Names some of the positions 0, 1, 2... of an axis. */
export function namedTicks(names, most = MOST_TICKS) {
  const stride = Math.ceil(names.length / most);
  const tickvals = [...names.keys()].filter((position) => position % stride === 0);
  return { tickvals, ticktext: tickvals.map((at) => plainText(names[at])), showgrid: false };
}

/** How many labels of that width, in pixels, fit along a chart. */
export function ticksAcross(root, labelWidth) {
  return Math.max(Math.floor((root.clientWidth - AXIS_WIDTH) / labelWidth), 2);
}

/**
 * Draws `figure()`, which gives {traces, xaxis, yaxis, ...layout}, and again when the theme changes.
 * Hovers use the page's own tooltip, in which names stay text. Resolves to a function that redraws.
 *
 * `cells` sees the chart as a grid: `size()` gives [columns, rows], `cellOf(point)` the [column, row]
 * of a point of plotly's, and `place`, `describe` and `open` take those two.
 */
export async function drawChart(root, figure, cells) {
  const { cellOf = ({ pointIndex }) => [pointIndex, 0], describe, open } = cells;
  const draw = () => {
    hideTooltip();
    const { traces, xaxis, yaxis, ...layout } = figure();
    const axis = { gridcolor: color("line"), zeroline: false, automargin: true };
    return Plotly.react(
      root,
      traces.map((trace) => ({ hoverinfo: "none", ...trace })),
      {
        paper_bgcolor: "rgba(0,0,0,0)",
        plot_bgcolor: "rgba(0,0,0,0)",
        font: { family: fontFamily(), size: 11.5, color: color("quiet") },
        margin: { l: 8, r: 8, t: 8, b: 8 },
        showlegend: false,
        dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // A swipe scrolls the page.
        xaxis: { ...axis, ...xaxis },
        yaxis: { ...axis, ticklabelstandoff: 6, ...yaxis },
        ...layout,
      },
      { displayModeBar: false, showTips: false },
    );
  };
  if (!window.Plotly) await startPlotly();
  await draw();
  root.on("plotly_hover", ({ event, points }) => showTooltip(event, describe(...cellOf(points[0]))));
  root.on("plotly_unhover", hideTooltip);
  followClicks(root, { cellOf, describe, open });
  root.on("plotly_relayouting", hideTooltip);
  followKeys(root, cells);
  // A chart in a hidden view has no size, and catches up when its view is shown.
  let width = root.clientWidth;
  new ResizeObserver(() => {
    if (root.clientWidth === width) return;
    width = root.clientWidth;
    if (width) draw().then(() => Plotly.relayout(root, { autosize: true }));
  }).observe(root);
  document.addEventListener("theme", () => root.clientWidth && draw());
  return draw;
}

/** A finger cannot hover, so its first tap on a cell describes it, and the second opens it. */
function followClicks(root, { cellOf, describe, open }) {
  let pointer, described;
  root.addEventListener("pointerdown", (event) => (pointer = event), { capture: true });
  root.on("plotly_click", ({ points }) => {
    if (!pointer) return; // Plotly reports a tap twice.
    const cell = cellOf(points[0]);
    const isFirstTap = pointer.pointerType === "touch" && described !== `${cell}`;
    described = `${cell}`;
    if (isFirstTap) showTooltip(pointer, describe(...cell));
    else open?.(...cell);
    pointer = null;
  });
}

/** Arrow keys move a cursor from cell to cell, and Enter opens one. */
function followKeys(root, { size, place, describe, open }) {
  const cursor = root.appendChild(element("i", { className: "cursor", hidden: true }));
  let cell = [0, 0];
  const show = () => {
    const { xaxis, yaxis } = root._fullLayout;
    const [x, y] = place(...cell);
    cursor.style.left = `${xaxis._offset + xaxis.l2p(x)}px`;
    cursor.style.top = `${yaxis._offset + (y === null ? yaxis._length : yaxis.l2p(y))}px`;
    cursor.hidden = false;
    const { right, bottom } = cursor.getBoundingClientRect();
    showTooltip({ clientX: right, clientY: bottom }, describe(...cell));
  };
  root.addEventListener("focus", () => root.matches(":focus-visible") && requestAnimationFrame(show));
  root.addEventListener("blur", () => {
    cursor.hidden = true;
    hideTooltip();
  });
  root.addEventListener("keydown", (event) => {
    if (event.key === "Enter") return open?.(...cell);
    if (!Object.hasOwn(ARROWS, event.key) || event.altKey || event.metaKey) return;
    event.preventDefault();
    cell = cell.map((at, axis) => Math.min(Math.max(at + ARROWS[event.key][axis], 0), size()[axis] - 1));
    show();
  });
}
