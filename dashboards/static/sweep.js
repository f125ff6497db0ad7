// Step time against the swept value, with each mean's interval.

import { drawChart, namedTicks, plainText } from "./charts.js";
import { color } from "./dom.js";
import { duration, timeUnit } from "./format.js";

const LINE_COLORS = ["accent", "exposed", "host", "waiting", "caution", "quiet"];
const LINE_SPACING = 0.04;

export function drawSweep(root, { variable, values, lines, points }) {
  const unit = timeUnit(Math.max(...points.map((point) => point.mean)));
  const byLine = lines.map((_, line) => points.filter((point) => point.line === line).sort((a, b) => a.value - b.value));
  const inOrder = byLine.flat();
  // Lines stand a little apart, or their intervals would hide each other.
  const x = ({ value, line }) => value + LINE_SPACING * (line - (lines.length - 1) / 2);
  const figure = () => ({
    traces: byLine.map((own, line) => {
      const ink = color(LINE_COLORS[line % LINE_COLORS.length]);
      const margins = (edge) => own.map(({ mean, interval }) => (interval ? Math.abs(interval[edge] - mean) / unit.scale : null));
      return {
        type: "scatter",
        mode: "lines+markers",
        name: plainText(lines[line]),
        x: own.map(x),
        y: own.map((point) => point.mean / unit.scale),
        error_y: { type: "data", symmetric: false, array: margins(1), arrayminus: margins(0), color: ink, width: 6 },
        line: { color: ink, width: 2 },
        marker: { color: ink, size: own.map((each) => (each.fastest ? 15 : 8)), symbol: own.map((each) => (each.fastest ? "star" : "circle")), opacity: 1 },
      };
    }),
    showlegend: lines.length > 1,
    legend: { orientation: "h", y: 1.15 },
    hovermode: "closest",
    xaxis: { ...namedTicks(values), title: { text: plainText(variable) } },
    yaxis: { ticksuffix: ` ${unit.name}`, fixedrange: true, title: { text: "step time" } },
  });
  return drawChart(root, figure, {
    size: () => [inOrder.length, 1],
    cellOf: ({ curveNumber, pointIndex }) => [inOrder.indexOf(byLine[curveNumber][pointIndex]), 0],
    place: (at) => [x(inOrder[at]), inOrder[at].mean / unit.scale],
    describe: (at) => {
      const { name, mean, interval, launches } = inOrder[at];
      const facts = [["Step time", duration(mean)], ["95 % interval", interval?.map(duration).join(" to ")], ["Launches", `${launches}`]];
      return { title: name, facts, footer: "Click for its own tab." };
    },
    open: (at) => (location.hash = `#run-${inOrder[at].side}`),
  });
}
