// One figure across results, with its regressions marked.

import { drawChart, namedTicks, ticksAcross } from "./charts.js";
import { color } from "./dom.js";
import { duration, percent, timeUnit } from "./format.js";

const MARKERS = {
  regression: { symbol: "x", size: 13, tone: "bad" },
  "lasting change": { symbol: "square", size: 12, tone: "bad" },
  drift: { symbol: "triangle-up", size: 13, tone: "bad" },
  "not judged": { symbol: "circle-open", size: 9, tone: "caution" },
  inconclusive: { symbol: "diamond", size: 10, tone: "caution" },
};

export function drawHistory(root, { title, unit: kind, values, outcomes, levels }, points) {
  const isTime = kind === "ns";
  const unit = isTime ? timeUnit(Math.max(...values)) : { name: "%", scale: 1 };
  const plain = { symbol: "circle", size: points.length > 80 ? 3 : 7, tone: "compute" };
  const markers = outcomes.map((outcome) => MARKERS[outcome] ?? plain);
  const figure = () => ({
    traces: [
      {
        type: "scatter",
        mode: "lines+markers",
        connectgaps: true,
        y: values.map((value) => (value === null ? null : value / unit.scale)),
        line: { color: color("compute"), width: 2 },
        marker: {
          symbol: markers.map((each) => each.symbol),
          size: markers.map((each) => each.size),
          color: markers.map((each) => color(each.tone)),
          opacity: 1,
          line: { width: outcomes.map((outcome) => (outcome === "not judged" ? 2 : 0)) },
        },
      },
    ],
    shapes: levels.map(([first, last, mean]) => ({
      type: "line",
      x0: first - 0.4,
      x1: last + 0.4,
      y0: mean / unit.scale,
      y1: mean / unit.scale,
      line: { color: color("quiet"), width: 1, dash: "dash" },
    })),
    hovermode: "x",
    xaxis: { ...namedTicks(points.map((point) => point.name), ticksAcross(root, 44)), tickangle: 40, ticklabeloverflow: "allow", showspikes: false, range: [-0.5, points.length - 0.5] },
    yaxis: { ticksuffix: ` ${unit.name}`, fixedrange: true },
  });
  return drawChart(root, figure, {
    size: () => [points.length, 1],
    place: (at) => [at, values[at] === null ? null : values[at] / unit.scale],
    describe: (at) => ({
      title: points[at].name,
      facts: [[title, (isTime ? duration : percent)(values[at])], ["Verdict", points[at].verdict]],
      footer: points[at].message,
    }),
  });
}
