// Panes on a shared axis, and the controls that move along it.
//
// All that is shown follows from `state`, which address.js can write down and read back:
//   panes  [{side, track, step}]; a step of null is the whole trace
//   origin {track, time}: the axis counts from that rank's step start; if null, from the earliest
//   zoom   [from, to] on the shared axis
//   mark   {side, track, start, end, call, lane} on the job's clock, or null
//   fix    the position of the fix whose predicted step is shown, or null
//   move   the position of the comparison's example that is shown, or null
//   path   whether the critical path is drawn

import { loadTrack } from "./data.js";
import { hideTooltip, showTooltip } from "./dom.js";
import { duration } from "./format.js";
import { gutter, paintAxis, paintHops } from "./painter.js";
import { Pane, chooser, rankOptions, stepOptions } from "./pane.js";
import { Details, linkedAs } from "./selection.js";

const NARROWEST_NS = 50;
const MOST_PANES = 8;
const MOST_SIDES = 6;
const CLICK_SLOP_PX = 4;
const KEYS = { "+": "in", "=": "in", "-": "out", 0: "step", n: "next", N: "next", ArrowLeft: "left", ArrowRight: "right", Escape: "clear" };

export class Timeline {
  /** With a `side` the panes are its ranks, on one clock. Without, each is a side of a comparison. */
  constructor(root, data, side, changed) {
    Object.assign(this, { root, data, runs: data.runs, side, changed, panes: [], requests: 0 });
    this.joint = side !== null;
    this.area = root.querySelector(".panes");
    this.details = new Details(root.querySelector(".selection"), this.joint);
    this.state = { panes: [], origin: null, zoom: null, mark: null, fix: null, move: null, path: true };
    this.#listen();
    new ResizeObserver(() => this.paint()).observe(root.querySelector(".toolbar"));
    document.addEventListener("theme", () => this.paint());
  }

  /** What the view shows when the address says nothing more. */
  open() {
    const { openingFix = null, moves } = this.data;
    if (openingFix !== null) return this.showFix(openingFix, null);
    if (this.joint) return this.#show({ ...this.#linked(this.runs[this.side].opening), fix: null }, null);
    if (moves.length) return this.showMove(0, null);
    const traced = [...this.runs.keys()].filter((side) => this.runs[side].opening).slice(0, MOST_SIDES);
    const panes = traced.map((side) => {
      const { tracks, step } = this.runs[side].opening;
      return { side, track: tracks.at(-1), step };
    });
    return this.#show({ panes }, null);
  }

  restore(state) {
    return this.#show(state, null);
  }

  /** A link of views.py: some ranks, and perhaps a step and a moment to zoom in on. */
  jump(link) {
    const [first] = this.panes;
    const isPeer = this.runs[this.side].tracks[link.tracks[0]].launch === first.owner.launch;
    if (link.step === undefined && isPeer) return this.#show(this.#withRank(link.tracks[0]), "push");
    return this.#show(this.#linked(link), "push", () => this.#markRange());
  }

  showFix(fix, how = "push") {
    const { link } = this.runs[this.side].fixes[fix];
    return this.#show({ ...this.#linked(link ?? this.runs[this.side].opening), fix }, how);
  }

  /** An example of examples.py. */
  showMove(move, how = "push") {
    const panes = this.data.moves[move].panes.map(({ side, link }) => ({ side, track: link.tracks[0], step: link.step }));
    return this.#show({ panes, move }, how, () => {
      const [first, last] = this.#stepRange();
      if (!this.data.moves[move].paired) return null;
      const length = this.#most((pane) => pane.mark.end - pane.mark.start);
      return this.#whole([Math.max(-2 * length, first), Math.max(Math.min(3.5 * length, last), length)]);
    });
  }

  #linked({ tracks, step, mark, origin = null }) {
    const { side } = this;
    return { panes: tracks.map((track) => ({ side, track, step })), origin, mark: mark ? { side, lane: null, ...mark } : null };
  }

  #withRank(track) {
    const { panes } = this.state;
    if (panes.some((pane) => pane.track === track)) return this.state;
    return { ...this.state, panes: [...panes.slice(0, MOST_PANES - 1), { ...panes[0], track }] };
  }

  #withMarkedRank() {
    const { panes, mark } = this.state;
    if (this.joint) return { ...this.#withRank(mark.track), zoom: null };
    return { ...this.state, zoom: null, panes: panes.map((pane) => (pane.side === mark.side ? { ...pane, track: mark.track } : pane)) };
  }

  /** `frame` chooses the zoom of a state that has none; the default is the whole step. A prediction stays until it is closed. */
  async #show(given, how, frame = () => null) {
    const state = { origin: null, zoom: null, mark: null, fix: this.state.fix, move: null, path: this.state.path, ...given };
    const request = ++this.requests;
    this.root.ariaBusy = "true";
    const fix = this.joint ? this.runs[this.side].fixes[state.fix] : undefined;
    if (!fix) state.fix = null;
    const move = this.joint ? undefined : this.data.moves[state.move];
    if (!move) state.move = null;
    const replayed = (fix?.replayed ?? []).map((track) => ({ side: this.side, track, fix: state.fix }));
    const specs = [...state.panes, ...replayed];
    const tracks = await Promise.all(specs.map((each) => loadTrack(each.side, each.track, each.fix)));
    if (request !== this.requests) return;
    const focused = this.root.contains(document.activeElement) && document.activeElement;
    this.panes = specs.map((spec, at) => new Pane(spec, this.runs[spec.side], tracks[at]));
    const steps = state.panes.map((pane, at) => this.#align(this.panes[at], pane.step));
    this.#sayMissing(state.panes.map((pane) => pane.step), steps);
    state.panes = state.panes.map((pane, at) => ({ ...pane, step: steps[at] }));
    if (this.root.querySelector(".missing").textContent) Object.assign(state, { origin: null, zoom: null, mark: null });
    Object.assign(this, { state, visited: 0 });
    this.#build();
    this.#placePanes();
    this.#applyMove(move);
    this.#applyMark();
    this.#setRange(...(state.zoom ?? frame() ?? this.#whole(this.#stepRange())), how);
    if (focused && !focused.isConnected) {
      (this.root.querySelector(`[data-control="${focused.dataset.control}"]`) ?? this.area).focus({ preventScroll: true });
    }
    this.root.ariaBusy = "false";
  }

  get #measured() {
    return this.panes.filter((pane) => !pane.isPredicted);
  }

  /** A rank that lacks the step still lies on the clock of its peers. Gives the step that counts. */
  #align(pane, wanted) {
    const peers = this.#measured.filter((each) => this.joint && each.owner.clock === pane.owner.clock);
    const lead = peers.find((each) => each.step.step === (wanted ?? peers[0].step.step)) ?? peers[0] ?? pane;
    if (pane.step.step !== lead.step.step) pane.takeStep(lead.step);
    return lead.step.step;
  }

  #sayMissing(wanted, shown) {
    const at = wanted.findIndex((step, position) => Number.isInteger(step) && step !== shown[position]);
    const instead = shown[at] === null ? "The whole trace" : `Step ${shown[at]}`;
    const textContent = at < 0 ? "" : `${this.panes[at].lacks(wanted[at])} ${instead} is shown instead.`;
    Object.assign(this.root.querySelector(".missing"), { textContent, hidden: at < 0 });
  }

  /** Gives each pane its zero on the axis, and its caption. */
  #placePanes() {
    const { origin, panes: [{ step }] } = this.state;
    const [first] = this.panes;
    const from = origin && first.run.tracks[origin.track];
    for (const pane of this.panes) {
      const { launch, clock } = pane.owner;
      const isAlong = launch === first.owner.launch && (step === null || step === pane.step.step);
      const own = pane.isPredicted && isAlong && step === null ? 0 : pane.step.zero;
      pane.zero = isAlong && from?.launch === launch && from.clock === clock ? origin.time : own;
      pane.caption(!isAlong);
    }
  }

  /** Once the chosen step has left the view, the one in its middle takes its place. */
  #followStep() {
    const [first] = this.panes;
    const [from, to] = this.state.zoom.map((time) => time + first.zero);
    if (!this.joint || first.step.step === null || (first.step.start < to && first.step.end > from)) return;
    const step = first.track.steps.find((each) => each.start <= (from + to) / 2 && (from + to) / 2 < each.end);
    if (!step) return;
    for (const pane of this.#measured) pane.takeStep(step);
    const panes = this.state.panes.map((pane) => ({ ...pane, step: step.step }));
    this.state = { ...this.state, panes, origin: null, zoom: [from - step.zero, to - step.zero] };
    this.#placePanes();
    this.#sayMissing([], []);
    this.root.querySelector("[data-control='Step 0']").value = step.step;
    this.visited = 0;
  }

  #build() {
    const { joint, panes } = this;
    const [first] = panes;
    const measured = this.#measured;
    for (const [position, pane] of panes.entries()) {
      const apart = joint && pane.owner.clock !== first.owner.clock;
      pane.build({ position, joint, apart, removable: joint && measured.length > 1 });
    }
    this.area.querySelector(".stacked").replaceChildren(...panes.map((pane) => pane.root));
    const choices = [];
    if (joint) {
      const { tracks } = first.run;
      const launches = [...new Set(tracks.map((each) => each.launch))];
      const others = rankOptions(first.run, first.owner.launch).filter(([, index]) => !measured.some((pane) => pane.index === index));
      if (launches.length > 1) choices.push(chooser("Launch", 0, launches.map((each) => [`launch ${each}`, each]), first.owner.launch));
      choices.push(chooser("Step", 0, stepOptions(measured), this.state.panes[0].step ?? ""));
      if (others.length && measured.length < MOST_PANES) choices.push(chooser("Add a rank", 0, [["add a rank…", ""], ...others], ""));
    }
    this.root.querySelector(".choices").replaceChildren(...choices);
    const path = this.root.querySelector("[data-path]");
    path.checked = this.state.path;
    path.parentElement.hidden = !joint || !measured.some((pane) => pane.track.path);
    for (const pane of panes) pane.layOut(this.state.path && joint);
    this.root.querySelector("[data-action=next]").disabled = !measured.some((pane) => pane.exposedStretches.length);
    for (const story of this.root.querySelectorAll("[data-fix-story]")) {
      story.hidden = Number(story.dataset.fixStory) !== this.state.fix;
    }
  }

  /** Another rank keeps the example's alignment and frame, but not its words. */
  #applyMove(move) {
    const examples = this.panes.map((pane, at) => {
      const example = move?.panes[at];
      const owner = example && this.runs[example.side].tracks[example.link.tracks[0]];
      const fits = example?.side === pane.side && owner.launch === pane.owner.launch && example.link.step === pane.step.step;
      return fits && owner.clock === pane.owner.clock ? example : null;
    });
    this.aligned = Boolean(move?.paired) && examples.every(Boolean);
    this.panes.forEach((pane, at) => {
      pane.example = examples[at];
      if (this.aligned) pane.zero = pane.example.link.mark.start;
    });
    const isExact = examples.every((example, at) => example?.link.tracks[0] === this.panes[at].index);
    this.told = isExact && move.panes.length === examples.length ? move : null;
  }

  #applyMark() {
    const { mark } = this.state;
    const move = mark ? null : this.told;
    this.stressed = move && ((what) =>
      what.kind === "comm"
        ? move.labels.includes(what.label) && move.collectives.includes(what.collective)
        : move.beside !== null && move.beside === (what.label ?? what.shortName));
    const [note] = mark ? linkedAs(mark, this.root.closest(".view")) : [];
    for (const pane of this.panes) {
      if (mark) pane.markAs(mark, note);
      else pane.markExample(move, this.aligned);
    }
    for (const story of this.root.parentElement.querySelectorAll("[data-story]")) {
      story.hidden = story.dataset.story !== (move ? `${this.state.move}` : "none");
    }
  }

  /** The axis's zero in words, on two lines. */
  get #zeroText() {
    const { origin } = this.state;
    const [first] = this.panes;
    if (this.aligned) return ["from the", "call's start"];
    if (origin) return [`from ${first.run.tracks[origin.track].name}'s`, first.step.step === null ? "first step" : "step start"];
    if (first.step.step === null) return ["from the", "trace's start"];
    return [this.joint && first.run.tracks.length > 1 ? "from the earliest" : "from the", "step start"];
  }

  #select(pane, found) {
    if (!found && !this.state.mark) return;
    const { start, end, call = null, lane = null } = found ?? {};
    const mark = found ? { side: pane.side, track: pane.index, start, end, call, lane } : null;
    this.state = { ...this.state, mark };
    this.#applyMark();
  }

  #most(value, panes = this.panes) {
    return Math.max(...panes.map(value));
  }

  #stepRange() {
    const end = ({ step, zero }) => step.end + Math.max(step.gain ?? 0, 0) - zero;
    return [-this.#most((pane) => pane.zero - pane.step.start), this.#most(end)];
  }

  /** The range, less what lies beyond the detail that was kept around the mark. */
  #whole([from, to]) {
    const kept = this.#measured.map((pane) => pane.keptAroundMark);
    const [first, last] = [Math.max(from, ...kept.map((each) => each[0])), Math.min(to, ...kept.map((each) => each[1]))];
    return first < last ? [first, last] : [from, to];
  }

  #markRange(marked = this.#measured.filter((pane) => pane.mark)) {
    if (!marked.length) return null;
    const start = -this.#most((pane) => pane.zero - pane.mark.start, marked);
    const end = this.#most((pane) => pane.mark.end - pane.zero, marked);
    const margin = Math.min(1.5 * (end - start), (marked[0].step.end - marked[0].step.start) / 8);
    return [start - margin, end + margin];
  }

  #setRange(from, to, how) {
    if (!this.panes.length) return;
    const first = -this.#most((pane) => pane.zero - pane.track.start);
    const last = Math.max(this.#most((pane) => pane.track.end - pane.zero), this.#stepRange()[1]);
    // A zoom that was chosen on another rank may reach beyond this one's trace, and is kept.
    const isKept = from === this.state.zoom?.[0] && to === this.state.zoom[1] && from < last && to > first;
    const width = Math.max(isKept ? to - from : Math.min(to - from, last - first), NARROWEST_NS);
    const start = isKept ? from : Math.max(Math.min(from, last - width), first);
    this.state = { ...this.state, zoom: [start, start + width] };
    if (this.root.ariaBusy !== "true") this.#followStep();
    this.paint();
    if (how) this.changed(how);
  }

  #zoom(factor, share, how) {
    const [from, to] = this.state.zoom;
    const start = from + share * (to - from - Math.max((to - from) * factor, NARROWEST_NS));
    this.#setRange(start, start + (to - from) * factor, how);
  }

  #pan(share, how) {
    const [from, to] = this.state.zoom;
    this.#setRange(from + share * (to - from), to + share * (to - from), how);
  }

  #nextExposed() {
    const all = this.#measured.flatMap((pane) => pane.exposedStretches.map((stretch) => ({ pane, ...stretch })));
    if (!all.length) return;
    all.sort((a, b) => b.end - b.start - (a.end - a.start));
    const { pane, ...stretch } = all[this.visited++ % all.length];
    this.#select(pane, stretch);
    this.#setRange(...this.#markRange([pane]), "push");
  }

  paint() {
    hideTooltip();
    if (!this.area.clientWidth || !this.state.zoom) return;
    const [from, to] = this.state.zoom;
    for (const pane of this.panes) pane.paint(from, to, this.stressed, !this.joint);
    paintHops(this.area.querySelector(".hops"), this.panes, from, to);
    const [{ track, zero }] = this.panes;
    const steps = this.joint ? track.steps.map(({ step, start, end }) => ({ step, start: start - zero, end: end - zero })) : [];
    paintAxis(this.root.querySelector(".axis"), from, to, this.#zeroText, steps);
    this.details.follow(this.state.mark, this.#measured, this.runs);
    const range = this.root.querySelector(".range");
    range.value = `${duration(to - from)} shown`;
    Object.assign(range.dataset, { from, to });
    const isAway = this.panes.some((pane) => !pane.showsItsMark);
    for (const story of this.root.parentElement.querySelectorAll("[data-story]")) story.classList.toggle("left", isAway);
  }

  #act(action, isRepeat) {
    const how = isRepeat ? "soon" : "replace";
    if (action === "in" || action === "out") this.#zoom(action === "in" ? 0.5 : 2, 0.5, how);
    if (action === "left" || action === "right") this.#pan(action === "left" ? -0.2 : 0.2, how);
    if (action === "step") this.#setRange(...this.#stepRange(), how);
    if (action === "next") this.#nextExposed();
    if (action === "close") this.#show({ ...this.state, fix: null }, "push");
    if (action === "predicted") this.showFix(this.state.fix);
    if (action === "mark") this.#setRange(...this.#markRange(), "push");
    if (action === "owner") this.#show(this.#withMarkedRank(), "push", () => this.#markRange());
    if (action === "clear") this.#mark(null, null);
  }

  #mark(pane, found) {
    this.#select(pane, found);
    this.#setRange(...this.state.zoom, "push");
  }

  #choose({ ariaLabel: what, value, dataset }) {
    const { state, joint } = this;
    const position = Number(dataset.position);
    const number = value === "" ? null : Number(value);
    const each = (change, all) => state.panes.map((pane, at) => (all || at === position ? { ...pane, ...change(pane) } : pane));
    const { run, owner } = this.panes[position];
    let next;
    if (what === "Add a rank") next = this.#withRank(number);
    else if (what === "Step") next = { panes: each(() => ({ step: number }), joint) };
    else if (what === "Launch") {
      const own = [...run.tracks.keys()].filter((at) => run.tracks[at].launch === number);
      const same = state.panes.map(({ track }) => own.find((at) => run.tracks[at].name === run.tracks[track].name) ?? own[0]);
      next = { panes: [...new Set(same)].map((track) => ({ ...state.panes[0], track })) };
    } else if (run.tracks[number].launch !== owner.launch) next = { panes: each(() => ({ track: number })) };
    else {
      // A rank that is already shown changes places with this one.
      const swapped = (pane) => (joint && pane.track === number ? { ...pane, track: state.panes[position].track } : pane);
      next = { ...state, panes: state.panes.map((pane, at) => (at === position ? { ...pane, track: number } : swapped(pane))) };
    }
    return this.#show(next, "push");
  }

  #listen() {
    this.root.addEventListener("click", ({ target: { dataset } }) => {
      const without = (position) => this.state.panes.filter((_, at) => at !== Number(position));
      if (dataset.action) this.#act(dataset.action);
      if (dataset.add) this.#show(this.#withRank(Number(dataset.add)), "push");
      if (dataset.remove) this.#show({ ...this.state, panes: without(dataset.remove) }, "push");
    });
    this.root.addEventListener("change", ({ target }) =>
      target.matches("select") ? this.#choose(target) : this.#show({ ...this.state, path: target.checked }, "replace"),
    );
    // The keys work from any of the timeline's controls. A list keeps Up and Down for itself.
    document.addEventListener("keydown", (event) => {
      const isOurs = this.root.contains(event.target) || event.target === document.body;
      const modified = event.ctrlKey || event.metaKey || event.altKey;
      if (!isOurs || modified || !this.area.clientWidth || !this.state.zoom || !Object.hasOwn(KEYS, event.key)) return;
      event.preventDefault();
      this.#act(KEYS[event.key], event.repeat);
    });
    this.area.addEventListener("pointerout", hideTooltip);
    this.#onLanes("pointerdown", (event, pane) => {
      pane.canvas.setPointerCapture(event.pointerId);
      Object.assign(this, { dragged: event.clientX, pressed: event.clientX });
    });
    this.#onLanes("pointermove", (event, pane, width) => {
      const dragging = pane.canvas.hasPointerCapture(event.pointerId);
      if (dragging) this.#pan((this.dragged - event.clientX) / width, "soon");
      const found = dragging ? null : pane.pointedAt(event);
      if (found) showTooltip(event, found.tooltip);
      else hideTooltip();
      this.dragged = event.clientX;
    });
    this.#onLanes("click", (event, pane) => {
      if (Math.abs(event.clientX - this.pressed) > CLICK_SLOP_PX || pane.isPredicted) return;
      this.#mark(pane, pane.pointedAt(event));
    });
    this.#onLanes("dblclick", (event, pane, width) => {
      const range = pane.pointedAt(event) && !pane.isPredicted && this.#markRange();
      if (range) this.#setRange(...range, "replace");
      else this.#zoom(0.5, (event.offsetX - gutter()) / width, "replace");
    });
    // A plain wheel is left to scroll the page. A pinch arrives as a wheel with Ctrl.
    this.#onLanes("wheel", (event, pane, width) => {
      const { ctrlKey, metaKey, deltaX, deltaY, offsetX } = event;
      if (ctrlKey || metaKey) this.#zoom(1.004 ** deltaY, (offsetX - gutter()) / width, "soon");
      else if (Math.abs(deltaX) > Math.abs(deltaY)) this.#pan(deltaX / width, "soon");
      else return;
      event.preventDefault();
    });
  }

  #onLanes(type, handle) {
    const listener = (event) => {
      const pane = this.panes.find((each) => each.canvas === event.target);
      if (pane) handle(event, pane, pane.canvas.clientWidth - gutter());
    };
    this.area.addEventListener(type, listener, { passive: false });
  }
}
