// The chart of steps and the heatmap of ranks and steps.

import { drawChart, namedTicks, ticksAcross } from "./charts.js";
import { color } from "./dom.js";
import { duration, overlapOf, percent, timeUnit } from "./format.js";

const PARTS = { exposed: "Exposed", hidden: "Hidden", compute: "Compute only", idle: "Idle or copying" };
// In pixels. A narrower cell of the heatmap could not be seen, or pointed at.
const NARROWEST_CELL = 4;
const NARROW_CHART = 480;
const largest = (values) => values.reduce((most, value) => Math.max(most, value ?? 0), 0);

/** `band` steps share a position on the axis. */
function stepAxis(root, { columns }, band = 1) {
  const several = columns[0][0] !== columns.at(-1)[0];
  const names = columns.filter((_, at) => at % band === 0).map(([launch, step]) => (several ? `${launch} · ${step}` : `${step}`));
  const text = (several ? "launch · step" : "step") + (band > 1 ? `, the worst of each ${band}` : "");
  const labelWidth = 16 + 7 * largest(names.map((name) => name.length));
  return { ...namedTicks(names, Math.min(ticksAcross(root, labelWidth), 16)), tickangle: 0, title: { text } };
}

function stepTitle({ columns }, column) {
  const [launch, step] = columns[column];
  return columns[0][0] === columns.at(-1)[0] ? `step ${step}` : `launch ${launch}, step ${step}`;
}

/** The link to a step of one rank, or else of those that the page opens on; null if none was kept. */
function linkTo({ grid, tracks, opening }, column, row) {
  const [launch, step] = grid.columns[column];
  const [rank, device] = grid.rows[row] ?? [null, null];
  const kept = [...tracks.keys()].filter((at) => tracks[at].launch === launch && tracks[at].steps.includes(step));
  const own = kept.filter((at) => tracks[at].rank === rank && tracks[at].device === (device ?? tracks[at].device));
  const usual = (opening?.tracks ?? []).flatMap((first) => kept.filter((at) => tracks[at].name === tracks[first].name));
  const chosen = rank !== null ? own : usual.length ? usual : kept.slice(0, 1);
  return chosen.length ? { tracks: chosen, step } : null;
}

function clickHint(run, link) {
  if (!run.tracks.length) return null;
  return link ? "Click or press Enter for the timeline." : "Its timeline was left out to keep this file small.";
}

export function drawSteps(root, run, jump) {
  const { grid } = run;
  const unit = timeUnit(largest(grid.duration));
  const figure = () => ({
    traces: Object.keys(PARTS).map((part) => ({
      type: "bar",
      name: PARTS[part],
      y: grid.split[part].map((ns) => ns / unit.scale),
      marker: { color: color(part), line: { width: 0 } },
    })),
    barmode: "stack",
    bargap: grid.columns.length > ticksAcross(root, NARROWEST_CELL) ? 0 : 0.25,
    hovermode: "x",
    xaxis: { ...stepAxis(root, grid), showspikes: false },
    yaxis: { ticksuffix: ` ${unit.name}`, fixedrange: true },
  });
  return drawChart(root, figure, {
    size: () => [grid.columns.length, 1],
    place: (at) => [at, grid.duration[at] / unit.scale / 2],
    describe: (at) => ({
      title: stepTitle(grid, at),
      facts: [
        ["Overlap", percent(overlapOf(grid.split.hidden[at], grid.split.exposed[at]))],
        ...Object.entries(PARTS).map(([part, title]) => [title, duration(grid.split[part][at])]),
        ["Step time", duration(grid.duration[at])],
      ],
      footer: clickHint(run, linkTo(run, at)),
    }),
    open: (at) => jump(linkTo(run, at)),
  });
}

/** For each block of `height` rows and `width` columns, the [row, column] with the worst value. */
function worstCells(values, height, width, sign) {
  const badness = ([row, column]) => (values[row][column] === null ? -Infinity : sign * values[row][column]);
  const bands = (length, size) =>
    Array.from({ length: Math.ceil(length / size) }, (_, band) =>
      Array.from({ length: Math.min(size, length - band * size) }, (_, at) => band * size + at),
    );
  const columnBands = bands(values[0].length, width);
  return bands(values.length, height).map((rows) =>
    columnBands.map((columns) =>
      rows.flatMap((row) => columns.map((column) => [row, column])).reduce((worst, cell) => (badness(cell) > badness(worst) ? cell : worst)),
    ),
  );
}

export async function drawHeatmap(root, select, run, jump) {
  const { grid } = run;
  const { exposed, hidden } = grid.cells;
  const overlap = exposed.map((cells, row) => cells.map((ns, at) => overlapOf(hidden[row][at], ns)));
  const ranks = grid.rows.map(([rank, device]) => (device === null ? `${rank}` : `${rank}, GPU ${device}`));
  let shownCells;
  const figure = () => {
    const isTime = select.value !== "overlap";
    const values = isTime ? grid.cells[select.value] : overlap;
    const unit = isTime ? timeUnit(largest(values.map(largest))) : { name: "%", scale: 1 };
    const scaled = ([row, at]) => (values[row][at] === null ? null : values[row][at] / unit.scale);
    const isNarrow = root.clientWidth < NARROW_CHART;
    const band = isNarrow ? Math.ceil(grid.columns.length / ticksAcross(root, NARROWEST_CELL)) : 1;
    shownCells = worstCells(values, grid.band, band, isTime ? 1 : -1);
    const scale = isNarrow ? { orientation: "h", y: 1, nticks: 4, tickangle: 0 } : {};
    const heatmap = {
      type: "heatmap",
      z: shownCells.map((cells) => cells.map(scaled)),
      colorscale: ["low", "middle", "high"].map((level, at) => [at / 2, color(`heat-${level}`)]),
      reversescale: !isTime,
      colorbar: { ticksuffix: ` ${unit.name}`, thickness: 10, outlinewidth: 0, ...scale },
      xgap: shownCells[0].length > ticksAcross(root, 2 * NARROWEST_CELL) ? 0 : 1,
      ygap: shownCells.length > 40 ? 0 : 1,
      hoverongaps: false,
    };
    const ticks = namedTicks(ranks.filter((_, row) => row % grid.band === 0), 10);
    const yaxis = { ...ticks, title: { text: "rank" }, autorange: "reversed" };
    return { traces: [heatmap], xaxis: stepAxis(root, grid, band), yaxis };
  };
  const describe = (row, column) => ({
    title: `rank ${ranks[row]}, ${stepTitle(grid, column)}`,
    facts: [
      ["Overlap", percent(overlap[row][column])],
      ["Exposed", duration(exposed[row][column])],
      ["Step time", duration(grid.cells.duration[row][column])],
    ],
    footer: clickHint(run, linkTo(run, column, row)),
  });
  const redraw = await drawChart(root, figure, {
    size: () => [shownCells[0].length, shownCells.length],
    cellOf: ({ x, y }) => [x, y],
    place: (x, y) => [x, y],
    describe: (x, y) => describe(...shownCells[y][x]),
    open: (x, y) => jump(linkTo(run, shownCells[y][x][1], shownCells[y][x][0])),
  });
  select.addEventListener("change", redraw);
}
