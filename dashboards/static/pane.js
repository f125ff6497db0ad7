// One rank's lanes in a timeline, as measured or as predicted.

import { eachBetween } from "./data.js";
import { element } from "./dom.js";
import { duration } from "./format.js";
import { gutter, layOutLanes, paintTrack } from "./painter.js";
import { describeStretch, waitingText } from "./selection.js";

const withNote = (name, ...notes) =>
  notes.some(Boolean) ? `${name} (${notes.filter(Boolean).join(", ")})` : name;

const optionOf = ([text, value]) => Object.assign(new Option(text, value), { disabled: value === null });

/** A list of [text, value] that belongs to the pane at `position`. A null cannot be chosen. */
export function chooser(label, position, options, value) {
  const select = element("select", { ariaLabel: label }, ...options.map(optionOf));
  Object.assign(select.dataset, { position, control: `${label} ${position}` });
  select.value = value;
  return select;
}

/** The tracks of one launch, or of all. */
export function rankOptions({ tracks }, launch = null) {
  const several = launch === null && tracks.some((each) => each.launch !== tracks[0].launch);
  return tracks
    .map((each, index) => [withNote((several ? `launch ${each.launch}, ` : "") + each.name, ...each.notes), index])
    .filter(([, index]) => launch === null || tracks[index].launch === launch);
}

/** The first and last of each run of consecutive numbers. */
function numberRanges(numbers) {
  const runs = [];
  for (const number of numbers) {
    if (runs.at(-1)?.[1] === number - 1) runs.at(-1)[1] = number;
    else runs.push([number, number]);
  }
  return runs;
}

/** Steps that were left out are listed in their place, without a value. */
export function stepOptions(panes) {
  const steps = new Map(panes.flatMap((pane) => pane.track.steps.map((each) => [each.step, each])));
  const options = [...steps.values()].map((each) => [withNote(`step ${each.step}`, each.note, each.partial && "in part"), each.step]);
  const leftOut = numberRanges(panes[0].owner.leftOut.filter((step) => !steps.has(step)));
  const gaps = leftOut.map(([first, last]) => [`${first === last ? `step ${first}` : `steps ${first}-${last}`} (left out)`, null, first]);
  const inOrder = [...options, ...gaps].sort((a, b) => (a[1] ?? a[2]) - (b[1] ?? b[2]));
  return [...inOrder, ["whole trace", ""]];
}

export class Pane {
  constructor({ side, track: index, step, fix }, run, track) {
    Object.assign(this, { side, run, track, index, owner: run.tracks[index], isPredicted: fix !== undefined });
    const whole = { step: null, zero: 0, start: track.start, end: track.end, figures: "" };
    const usual = track.steps.find((each) => each.isUsual) ?? track.steps[0];
    this.step = step === null ? whole : (track.steps.find((each) => each.step === step) ?? usual ?? whole);
    /** The time on the job's clock that lies at 0 on the shared axis. */
    this.zero = this.step.zero;
  }

  /** Why this rank has no such step to show. */
  lacks(step) {
    const why = this.owner.leftOut.includes(step) ? "was left out to keep this file small" : "was not recorded";
    return `Step ${step} of ${this.owner.name} ${why}.`;
  }

  /** Changes to a step of its own or of a peer's. */
  takeStep(step) {
    this.step = this.track.steps.find((each) => each.step === step.step) ?? { ...step, figures: this.lacks(step.step) };
  }

  /** Writes the header's words. A predicted step says so if the panes above it show another. */
  caption(isElsewhere) {
    this.figures.textContent = this.step.figures;
    if (this.isPredicted) this.back.hidden = !isElsewhere;
  }

  /** `apart` says that nothing ties its clock to that of the first pane. */
  build({ position, joint, apart, removable }) {
    const { run, owner, isPredicted } = this;
    const header = element("header");
    if (!joint) header.append(element("b", {}, run.name));
    if (isPredicted) header.append(element("span", { className: "badge predicted" }, "Prediction"), element("b", {}, owner.name));
    else header.append(chooser("Rank", position, rankOptions(run, joint ? owner.launch : null), this.index));
    if (!joint) header.append(chooser("Step", position, stepOptions([this]), this.step.step ?? ""));
    if (apart) header.append(element("span", { className: "caution" }, "On its own clock: no matched collective ties it to the first rank"));
    if (isPredicted) {
      this.back = header.appendChild(element("button", { type: "button", className: "link" }, `Not the step above: go to step ${this.step.step}`));
      this.back.dataset.action = "predicted";
    }
    this.figures = header.appendChild(element("span", { className: "quiet" }));
    if (removable && !isPredicted) {
      header.append(element("button", { type: "button", ariaLabel: `Remove ${owner.name}`, className: "remove" }, "×"));
      header.lastChild.dataset.remove = position;
    }
    const what = `${isPredicted ? "Predicted streams" : "Streams"} of ${run.name}, ${owner.name}`;
    this.canvas = element("canvas", { role: "img", ariaLabel: what });
    this.callouts = element("div", { className: "callouts" });
    this.root = element("div", { className: isPredicted ? "pane predicted" : "pane" }, header, this.callouts, this.canvas);
  }

  layOut(withPath) {
    this.rows = layOutLanes(this.track, withPath);
  }

  /** A call is marked wherever this rank took part in it, and anything else by its time, with `note`. */
  markAs({ side, track, start, end, call: id }, note) {
    const { launch, clock } = this.run.tracks[track] ?? {};
    const call = side === this.side && launch === this.owner.launch ? this.track.calls.get(id) : undefined;
    const isPeer = side === this.side && !this.isPredicted && launch === this.owner.launch && clock === this.owner.clock;
    if (call) this.#setMark(call, waitingText(call, this.owner.rank), call.wait ? "waiting" : "");
    else this.#setMark(isPeer ? { start, end, isElsewhere: track !== this.index } : null, isPeer && track === this.index && note);
  }

  /** `move` is null once the panes no longer show what its headline is about. */
  markExample(move, isAligned) {
    if (!this.example || !(move || isAligned)) return this.#setMark(null);
    const { link, note, exposed } = this.example;
    const mark = { ...link.mark, exposed, isElsewhere: link.mark.track !== this.index, isUnframed: !isAligned };
    const label = move?.labels.length === 1 && move.labels[0];
    this.#setMark(mark, move && (label ? `${label.slice(0, 48)}: ${note}` : note), exposed ? "exposed" : "");
  }

  #setMark(mark, note, tone) {
    this.mark = mark;
    this.callout = note ? element("div", { className: `callout ${tone}` }, note) : null;
    this.callouts.replaceChildren(...(note ? [this.callout] : []));
  }

  /** On the shared axis. It has no bound on a side where the trace itself ends. */
  get keptAroundMark() {
    const { kept, start, end } = this.track;
    const around = this.mark && !this.mark.isElsewhere ? [this.mark.start, this.mark.start + 1] : [this.step.start + 1, this.step.end - 1];
    let [from, to] = [0, 0];
    eachBetween(kept, ...around, (at) => {
      if (kept.ends[at] - kept.starts[at] > to - from) [from, to] = [kept.starts[at], kept.ends[at]];
    });
    if (from === to) return [-Infinity, Infinity];
    return [from > start ? from - this.zero : -Infinity, to < end ? to - this.zero : Infinity];
  }

  get showsItsMark() {
    return Boolean(this.mark) && this.mark.end >= this.shown.from && this.mark.start <= this.shown.to;
  }

  paint(from, to, stressed, isCompared) {
    this.shown = { from: this.zero + from, to: this.zero + to };
    const { mark, step, isPredicted } = this;
    const alone = isCompared || isPredicted ? step : null;
    paintTrack(this.canvas, this.track, this.rows, { ...this.shown, mark, stressed, alone });
    if (this.callout) this.#placeCallout();
  }

  #placeCallout() {
    const { from, to } = this.shown;
    const width = this.canvas.clientWidth;
    const left = gutter() - 1 + (Math.max(this.mark.start - from, 0) / (to - from)) * (width - gutter());
    this.callout.style.visibility = this.showsItsMark ? "" : "hidden";
    this.callout.style.left = `${Math.max(Math.min(left, width - this.callout.offsetWidth), 0)}px`;
  }

  /** The kernel or stretch under the pointer, with its tooltip. */
  pointedAt({ offsetX, offsetY }) {
    const row = this.rows.findLast((each) => each.top <= offsetY);
    if (!row || offsetX < gutter()) return null;
    const { from, to } = this.shown;
    const perPixel = (to - from) / (this.canvas.clientWidth - gutter());
    const time = from + (offsetX - gutter()) * perPixel;
    const { stretches } = row;
    const distance = (at) => Math.max(stretches.starts[at] - time, time - stretches.ends[at], 0);
    let nearest = null;
    eachBetween(stretches, time - 3 * perPixel, time + 3 * perPixel, (index) => {
      if (nearest === null || distance(index) < distance(nearest)) nearest = index;
    });
    if (nearest === null) return null;
    const [start, end] = [stretches.starts[nearest], stretches.ends[nearest]];
    const tooltip = describeStretch(this.track, stretches, nearest, this.owner.rank);
    tooltip.facts.push([this.isPredicted ? "Predicted start" : "Starts at", duration(start - this.zero)]);
    const lane = row.lane ? this.track.lanes.indexOf(row.lane) : null;
    return { start, end, lane, call: row.lane?.calls[nearest] ?? null, tooltip };
  }

  get exposedStretches() {
    const { starts, ends } = this.track.exposed;
    const found = [];
    eachBetween(this.track.exposed, this.step.start + 1, this.step.end - 1, (index) =>
      found.push({ start: starts[index], end: ends[index] }),
    );
    return found;
  }
}
