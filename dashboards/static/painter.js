// Draws a timeline on a canvas, which stays quick with more kernels than an SVG chart can hold.

import { eachBetween } from "./data.js";
import { color, fontFamily } from "./dom.js";
import { duration, timeUnit } from "./format.js";

const LABEL_HEIGHT = 17;
const BLOCK_HEIGHT = 22;
const THIN_HEIGHT = 9;
const LANE_GAP = 4;
const LABEL_JOIN_PX = 8;
const MOST_STEP_EDGES = 100;
const FADED = 0.35;
const BLOCK_INK = "#14181f";
const KIND_COLORS = { compute: "compute", comm: "hidden", copy: "copy" };
const PATH_COLORS = { ...KIND_COLORS, transfer: "hidden", host: "host", latency: "idle" };
const MOST_HOPS = 400;

/** The room for the lanes' names. */
export const gutter = () => (innerWidth < 600 ? 64 : 112);

/** A cleared canvas, and the scale from a time between `from` and `to` to its pixels. */
function surface(canvas, height, from, to) {
  const width = canvas.clientWidth;
  canvas.style.height = `${height}px`;
  canvas.width = Math.round(width * devicePixelRatio);
  canvas.height = Math.round(height * devicePixelRatio);
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  context.textBaseline = "middle";
  const left = gutter();
  const perNs = (width - left) / (to - from);
  const x = (time) => Math.min(Math.max(left + (time - from) * perNs, left), width);
  return { context, width, height, from, to, x, font: fontFamily() };
}

/** Where each lane lies, and under them the exposed stretches and the critical path. */
export function layOutLanes(track, withPath) {
  let top = LANE_GAP;
  const rows = track.lanes.map((lane) => {
    lane.labelled ??= !lane.minor && lane.what.some((what) => what.label);
    const blockTop = top + (lane.labelled ? LABEL_HEIGHT : 0);
    const row = { lane, stretches: lane, name: lane.name, top, blockTop, height: lane.minor ? THIN_HEIGHT : BLOCK_HEIGHT };
    top = blockTop + row.height + (lane.minor ? 3 : LANE_GAP);
    return row;
  });
  rows.push({ stretches: track.exposed, name: "exposed", top, blockTop: top, height: 12 });
  top += 12 + LANE_GAP;
  if (withPath && track.path) rows.push({ stretches: track.path, name: "critical path", top, blockTop: top, height: 15 });
  return rows;
}

/** `stressed` picks out work, `mark` frames one stretch, and all but the step `alone` is veiled. */
export function paintTrack(canvas, track, rows, { from, to, mark, stressed, alone }) {
  const last = rows.at(-1);
  const view = surface(canvas, last.top + last.height + LANE_GAP, from, to);
  paintLeftOut(view, track);
  paintStepEdges(view, track);
  const exposed = color("exposed");
  const picked = stressed && exposedUnder(view, track, stressed);
  const strength = (index) => (!picked || picked.has(index) ? 1 : FADED);
  paintStretches(view, track.exposed, 0, view.height, (at) => [exposed, 0.12 * strength(at)], 0);
  for (const row of rows) {
    view.context.globalAlpha = 1;
    const font = row.lane?.minor ? "10px" : "12px";
    const ink = row.stretches === track.exposed ? exposed : color(row.lane ? "quiet" : "ink");
    write(view, row.name, -4, gutter() - 4, row.blockTop + row.height / 2, ink, font);
    if (row.lane) paintLane(view, row, track, stressed);
    else if (row.stretches === track.path) paintPath(view, row, rows);
    else paintStretches(view, track.exposed, row.top, row.height, (at) => [exposed, strength(at)], 0);
  }
  if (mark && !mark.isUnframed) paintMark(view, mark);
  if (alone) paintVeil(view, alone);
  if (alone?.gain !== undefined) paintGain(view, alone);
}

/** In a lane of its own, and as a line under the kernels that are on it. */
function paintPath(view, { stretches: path, top, height }, rows) {
  const fills = colorsOf(PATH_COLORS);
  const ink = color("ink");
  paintStretches(view, path, top, height, (at) => [fills[path.kinds[at]], 1], 0.5, (at, left, right) => {
    const text = [path.kinds[at], path.labels[at]].filter(Boolean).join(": ");
    write(view, text, left, right, top + height / 2, BLOCK_INK, "10.5px");
  });
  view.context.globalAlpha = 1;
  eachBetween(path, view.from, view.to, (at) => {
    const [left, right] = [view.x(path.ends[at]), view.x(path.starts[at + 1] ?? view.to)];
    if (path.to[at] !== null && right - left > 80) write(view, `→ rank ${path.to[at]}`, left, right, top + height / 2, ink, "10.5px");
  });
  paintStretches(view, path, top + height, 2, () => [ink, 1], 0.5);
  for (const { lane, blockTop, height: below } of rows.filter((row) => row.lane)) {
    const isOwn = (at) => path.streams[at] === lane.stream && path.kinds[at] !== "host";
    paintStretches(view, path, blockTop + below, 2, (at) => [ink, Number(isOwn(at))], 0.5);
  }
}

/** Arrows from one pane's critical path to another's, where it changes rank. */
export function paintHops(canvas, panes, from, to) {
  const view = surface(canvas, canvas.parentElement.clientHeight, from, to);
  const { context } = view;
  const origin = canvas.getBoundingClientRect().top;
  const onPath = panes.filter((pane) => pane.rows.at(-1).stretches === pane.track.path);
  const level = (pane) => pane.canvas.getBoundingClientRect().top - origin + pane.rows.at(-1).top + 16;
  const hops = [];
  for (const pane of onPath) {
    const { path } = pane.track;
    eachBetween(path, pane.shown.from, pane.shown.to, (at) => {
      const source = onPath.find((each) => each.owner.rank === path.from[at]);
      if (source && path.starts[at] >= pane.shown.from) hops.push([view.x(path.starts[at] - pane.zero), level(source), level(pane)]);
    });
  }
  context.strokeStyle = context.fillStyle = color("ink");
  context.lineWidth = 1.5;
  for (const [x, start, end] of hops.length > MOST_HOPS ? [] : hops) {
    const tip = end > start ? end - 16 : end;
    const back = tip - 7 * Math.sign(end - start);
    context.stroke(new Path2D(`M${x} ${start}V${back}`));
    context.fill(new Path2D(`M${x} ${tip}L${x - 4} ${back}h8Z`));
  }
  canvas.dataset.hops = hops.length;
}

function colorsOf(names) {
  return Object.fromEntries(Object.entries(names).map(([kind, name]) => [kind, color(name)]));
}

/** The indices of the exposed stretches that the stressed calls have a part in. */
function exposedUnder({ from, to }, track, stressed) {
  const found = new Set();
  for (const lane of track.lanes) {
    eachBetween(lane, from, to, (index) => {
      if (!lane.exposed[index] || !stressed(lane.what[index])) return;
      eachBetween(track.exposed, lane.starts[index] + 1, lane.ends[index] - 1, (at) => found.add(at));
    });
  }
  return found;
}

function paintLane(view, { lane, top, blockTop, height }, track, stressed) {
  const fills = colorsOf(KIND_COLORS);
  const strength = (index) => (!stressed || stressed(lane.what[index]) ? 1 : FADED);
  const captions = [];
  const style = (index) => [fills[lane.what[index].kind], strength(index)];
  paintStretches(view, lane, blockTop, height, style, 0.5, (...caption) => captions.push(caption));
  const [waiting, card, ink] = ["waiting", "card", "ink"].map(color);
  if (stressed) paintStretches(view, lane.waiting, blockTop, height, () => [card, 1], 0);
  paintStretches(view, lane.waiting, blockTop, height, (index) => [waiting, strength(index)], 0);
  for (const [index, left, right] of lane.minor ? [] : captions) {
    const what = lane.what[index];
    const faded = strength(index) < 1;
    const call = track.calls.get(lane.calls[index]);
    const waits = view.x(lane.waiting.ends[index]) - left > 170 ? `, waiting for rank ${call.last}` : "";
    view.context.globalAlpha = faded ? 0.6 : 1;
    const name = (what.collective ?? what.task ?? what.shortName) + waits;
    write(view, name, left, right, blockTop + height / 2, faded ? ink : BLOCK_INK, "11px");
  }
  if (lane.labelled) paintLabels(view, lane, top, stressed);
}

/**
 * Stretches narrower than a pixel shade it by the share that they cover, at least `faintest`:
 * widening each to a pixel would make a thousand tiny gaps look like one long one.
 */
function paintStretches(view, stretches, top, height, style, faintest, caption) {
  const { context, x } = view;
  const pixel = { left: -1, covered: 0, index: 0 };
  const fill = (index, left, width, share) => {
    const [paint, strength] = style(index);
    context.fillStyle = paint;
    context.globalAlpha = strength * share;
    context.fillRect(left, top, width, height);
  };
  const flush = () => {
    const share = Math.min(Math.max(pixel.covered, faintest), 1);
    if (pixel.left >= 0) fill(pixel.index, pixel.left, 1, share);
  };
  eachBetween(stretches, view.from, view.to, (index) => {
    const left = x(stretches.starts[index]);
    const width = x(stretches.ends[index]) - left;
    if (!width && !faintest) return;
    if (width >= 1) {
      fill(index, left, width > 6 ? width - 0.5 : width, 1);
      if (width > 36) caption?.(index, left, left + width);
      return;
    }
    if (Math.floor(left) !== pixel.left) {
      flush();
      Object.assign(pixel, { left: Math.floor(left), covered: 0, index });
    }
    pixel.covered += width;
  });
  flush();
}

/** Neighbouring work under one label shares a band. */
function paintLabels(view, lane, top, stressed) {
  const bands = [];
  eachBetween(lane, view.from, view.to, (index) => {
    const what = lane.what[index];
    if (!what.label) return;
    const [left, right] = [view.x(lane.starts[index]), view.x(lane.ends[index])];
    const band = bands.at(-1);
    const strong = Boolean(stressed?.(what));
    if (band?.label === what.label && left - band.right < LABEL_JOIN_PX) {
      Object.assign(band, { right, strong: band.strong || strong });
    } else {
      if (band && band.right - band.left < 2) bands.pop();
      bands.push({ label: what.label, left, right, strong });
    }
  });
  const [ink, quiet] = [color("ink"), color("quiet")];
  bands.forEach(({ label, left, right, strong }, index) => {
    if (right - left < 2) return;
    view.context.globalAlpha = 0.16;
    view.context.fillStyle = quiet;
    view.context.fillRect(left, top, right - left - 1, LABEL_HEIGHT - 1);
    view.context.globalAlpha = 1;
    // A label may run on over idle time, which is often all the room that a short call has.
    const room = bands[index + 1]?.left ?? view.width;
    const font = strong ? "700 12px" : "11.5px";
    write(view, label, left, room, top + LABEL_HEIGHT / 2, stressed && !strong ? quiet : ink, font);
  });
}

function paintLeftOut(view, { kept, start: first, end }) {
  const { context, height } = view;
  const edges = [first, ...Array.from(kept.starts).flatMap((start, at) => [start, kept.ends[at]]), end];
  for (let at = 0; at < edges.length; at += 2) {
    const [left, right] = [view.x(edges[at]), view.x(edges[at + 1])];
    if (right - left < 1) continue;
    context.save();
    context.beginPath();
    context.rect(left, 0, right - left, height);
    context.clip();
    context.strokeStyle = color("line");
    for (let x = left - height; x < right; x += 8) {
      context.moveTo(x, height);
      context.lineTo(x + height, 0);
    }
    context.stroke();
    context.restore();
    if (right - left > 120) write(view, "detail not kept", left, right, height - 10, color("quiet"), "12px");
  }
}

function paintStepEdges(view, { steps }) {
  view.context.fillStyle = color("quiet");
  const edges = new Set(steps.flatMap((step) => [step.start, step.end]));
  const visible = [...edges].filter((time) => time > view.from && time < view.to);
  if (visible.length > MOST_STEP_EDGES) return;
  for (const time of visible) {
    for (let y = 0; y < view.height; y += 6) view.context.fillRect(view.x(time), y, 1, 3);
  }
}

function paintVeil({ context, x, width, height }, step) {
  context.globalAlpha = 0.75;
  context.fillStyle = color("card");
  context.fillRect(gutter(), 0, x(step.start) - gutter(), height);
  context.fillRect(x(step.end) + 1, 0, width, height);
}

/** From the end of the predicted step to where it would end without the change. */
function paintGain(view, { end, gain }) {
  const { context, x, height } = view;
  const [left, right] = [x(Math.min(end, end + gain)), x(Math.max(end, end + gain))];
  const tone = color(gain < 0 ? "bad" : "good");
  Object.assign(context, { fillStyle: tone, globalAlpha: 0.18 });
  context.fillRect(left, 0, right - left, height);
  context.globalAlpha = 1;
  if (end > view.from && end < view.to) context.fillRect(x(end) - 1, 0, 2, height);
  if (right - left > 100) write(view, `${gain < 0 ? "loses" : "gains"} ${duration(Math.abs(gain))}`, left, right, height / 2, tone, "700 12px");
}

function paintMark({ context, x, from, to, height }, mark) {
  if (mark.end < from || mark.start > to) return;
  context.globalAlpha = 1;
  context.strokeStyle = color(mark.exposed ? "exposed" : "ink");
  context.lineWidth = 2;
  context.setLineDash(mark.isElsewhere ? [4, 4] : []);
  context.strokeRect(x(mark.start), 1, Math.max(x(mark.end) - x(mark.start), 1), height - 2);
}

/** Text between two edges, cut to fit, or nothing if too little of it would be left. */
function write({ context, font }, text, left, right, middle, ink, size) {
  const room = right - left - 8;
  if (room < 24) return;
  context.font = `${size} ${font}`;
  const width = context.measureText(text).width;
  const fitting = Math.floor((text.length * room) / width) - 1;
  if (width > room && fitting < 4) return;
  context.fillStyle = ink;
  context.fillText(width > room ? `${text.slice(0, fitting)}…` : text, left + 4, middle + 0.5, room);
}

/** `zero` is two lines that say where the axis begins. Each of `steps` is named under its ticks. */
export function paintAxis(canvas, from, to, zero, steps) {
  const view = surface(canvas, 38, from, to);
  const { context, width, x, font } = view;
  const named = steps.filter((step) => step.end > from && step.start < to);
  for (const { step, start, end } of named.length > MOST_STEP_EDGES ? [] : named) {
    Object.assign(context, { fillStyle: color("quiet"), globalAlpha: 0.16 });
    context.fillRect(x(start), 23, x(end) - x(start) - 1, 15);
    context.globalAlpha = 1;
    write(view, `${x(end) - x(start) > 70 ? "step " : ""}${step}`, x(start), x(end), 30, color("ink"), "11.5px");
  }
  Object.assign(canvas.dataset, { zero: zero.join(" "), steps: named.map((each) => each.step) });
  const rough = ((to - from) * 100) / (width - gutter());
  const power = 10 ** Math.floor(Math.log10(rough));
  const spacing = Math.max(power * [1, 2, 5, 10].find((factor) => power * factor >= rough), 1);
  const unit = timeUnit(Math.max(Math.abs(from), Math.abs(to)));
  const decimals = Math.max(Math.ceil(Math.log10(unit.scale / spacing) - 1e-9), 0);
  context.font = `11.5px ${font}`;
  context.fillStyle = color("quiet");
  zero.forEach((line, at) => context.fillText(line, 0, 14 + 15 * at, gutter() - 6));
  context.fillRect(gutter(), 0, width, 0.5);
  for (let tick = Math.ceil(from / spacing); tick * spacing <= to; tick++) {
    const at = x(tick * spacing);
    const text = `${((tick * spacing) / unit.scale).toFixed(decimals)} ${unit.name}`;
    context.textAlign = at > width - 40 ? "right" : at < gutter() + 30 ? "left" : "center";
    context.fillRect(at, 0, 1, 5);
    context.fillText(text, at, 14);
  }
}
