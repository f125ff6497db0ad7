// Step time against the swept value, with each mean's interval.

import { drawChart, namedTicks, plainText } from "./charts.js";
import { color } from "./dom.js";
import { duration, timeUnit } from "./format.js";

const LINE_COLORS = ["accent", "exposed", "host", "waiting", "caution", "quiet"];
const LINE_SPACING = 0.04;
const STAR = { symbol: "star", size: 15, tone: "good" };
const DIAMOND = { symbol: "diamond", size: 11, tone: "caution" };
const DOT = { symbol: "circle", size: 8 };
const STATE_MARKERS = { fastest: STAR, tied: STAR, undecided: DIAMOND, "not judged": DIAMOND };

export function drawSweep(root, { variable, values, lines, points }) {
  const unit = timeUnit(Math.max(...points.map((point) => point.mean ?? 0)));
  const byLine = lines.map((_, line) => points.filter((point) => point.line === line).sort((a, b) => a.value - b.value));
  const inOrder = byLine.flat();
  // Lines stand a little apart, or their intervals would hide each other.
  const x = ({ value, line }) => value + LINE_SPACING * (line - (lines.length - 1) / 2);
  const y = ({ mean }) => (mean === null ? null : mean / unit.scale);
  const figure = () => ({
    traces: byLine.map((own, line) => {
      const markers = own.map(({ state }) => STATE_MARKERS[state] ?? DOT);
      const ink = color(LINE_COLORS[line % LINE_COLORS.length]);
      const margins = (edge) => own.map(({ mean, interval }) => (interval ? Math.abs(interval[edge] - mean) / unit.scale : null));
      return {
        type: "scatter",
        mode: "lines+markers",
        name: plainText(lines[line]),
        x: own.map(x),
        y: own.map(y),
        error_y: { type: "data", symmetric: false, array: margins(1), arrayminus: margins(0), color: ink, width: 6 },
        line: { color: ink, width: 2 },
        marker: {
          color: markers.map(({ tone }) => (tone ? color(tone) : ink)),
          size: markers.map(({ size }) => size),
          symbol: markers.map(({ symbol }) => symbol),
          opacity: 1,
        },
      };
    }),
    annotations: points
      .filter(({ mean }) => mean === null)
      .map((point) => ({ x: x(point), y: 0, yref: "paper", text: `${point.state}<br>✖`, showarrow: false, font: { color: color("bad") } })),
    showlegend: lines.length > 1,
    legend: { orientation: "h", y: 1.15 },
    hovermode: "closest",
    xaxis: { ...namedTicks(values), range: [-0.5, values.length - 0.5], title: { text: plainText(variable) } },
    yaxis: { ticksuffix: ` ${unit.name}`, fixedrange: true, title: { text: "step time" } },
  });
  return drawChart(root, figure, {
    size: () => [inOrder.length, 1],
    cellOf: ({ curveNumber, pointIndex }) => [inOrder.indexOf(byLine[curveNumber][pointIndex]), 0],
    place: (at) => [x(inOrder[at]), y(inOrder[at])],
    describe: (at) => {
      const { name, state, mean, interval, launches, reason, side } = inOrder[at];
      const facts = [
        ["Step time", mean && duration(mean)],
        ["95 % interval", interval?.map(duration).join(" to ")],
        ["Launches", launches && `${launches}`],
        ["State", state],
      ];
      return { title: name, facts, footer: reason || (side === null ? null : "Click for its own tab.") };
    },
    open: (at) => inOrder[at].side !== null && (location.hash = `#run-${inOrder[at].side}`),
  });
}
