// Step time and scaling efficiency against world size, each with its range.

import { drawChart } from "./charts.js";
import { color } from "./dom.js";
import { timeUnit } from "./format.js";

/** `figure` is "step" or "efficiency", of which each of `scaling_points` has [value, low, high]. */
export function drawScaling(root, figure) {
  const points = JSON.parse(root.closest("[data-sizes]").dataset.sizes);
  const unit = figure === "step" ? timeUnit(Math.max(...points.map((each) => each.step[2]))) : { name: "%", scale: 1 };
  const x = points.map((each) => Math.log2(each.ranks));
  const [y, low, high] = [0, 1, 2].map((at) => points.map((each) => each[figure][at] / unit.scale));
  const draw = () => {
    const ink = color("accent");
    const band = { x: [...x, ...x.toReversed()], y: [...high, ...low.toReversed()], mode: "none", fill: "toself", fillcolor: ink, opacity: 0.16, hoverinfo: "skip" };
    const error_y = { array: high.map((each, at) => each - y[at]), arrayminus: low.map((each, at) => y[at] - each), color: ink, thickness: 1 };
    return {
      traces: [band, { x, y, error_y, mode: "lines+markers", line: { color: ink, width: 2 }, marker: { size: 8 } }],
      hovermode: "x",
      xaxis: { tickvals: x, ticktext: points.map((each) => `${each.ranks}`), title: { text: "ranks" }, fixedrange: true, showspikes: false },
      yaxis: { ticksuffix: ` ${unit.name}`, rangemode: "tozero", fixedrange: true },
    };
  };
  return drawChart(root, draw, {
    size: () => [points.length, 1],
    place: (at) => [x[at], y[at]],
    describe: (at) => ({ title: `${points[at].ranks} ranks`, facts: points[at].facts }),
  });
}
