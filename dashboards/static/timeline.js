// Panes on a shared axis, and the controls that move along it.

import { loadTrack } from "./data.js";
import { hideTooltip, showTooltip } from "./dom.js";
import { duration } from "./format.js";
import { GUTTER, paintAxis } from "./painter.js";
import { Pane } from "./pane.js";

const NARROWEST_NS = 50;
const MOST_PANES = 6;
const KEYS = { "+": "in", "=": "in", "-": "out", 0: "step", n: "next", N: "next", ArrowLeft: "left", ArrowRight: "right" };

export class Timeline {
  constructor(root, runs) {
    Object.assign(this, { root, runs, panes: [], from: 0, to: 1, requests: 0 });
    this.area = root.querySelector(".panes");
    this.#listen();
    new ResizeObserver(() => this.paint()).observe(root.querySelector(".toolbar"));
    document.addEventListener("theme", () => this.paint());
  }

  /** A typical step of each of these sides. */
  showSides(sides) {
    const traced = sides.filter((side) => this.runs[side].tracks.length).slice(0, MOST_PANES);
    return this.#show(traced.map((side) => ({ side, link: { track: this.runs[side].opening } })));
  }

  /** One side's rank, step or moment. */
  async jump(side, link) {
    if (!(await this.#show([{ side, link }]))) return;
    const [pane] = this.panes;
    if (pane.mark) this.#frame(pane, pane.mark);
  }

  /** An operation whose exposed time changed: see moves.py. */
  async showMove({ labels, collectives, paired, beside, panes }) {
    const label = labels.length === 1 && labels[0];
    const specs = panes.map(({ link, note, ...pane }) => ({
      ...pane,
      link: paired ? link : { track: link.track, step: link.step },
      note: label ? `${label.slice(0, 48)}: ${note}` : note,
    }));
    const stressed = (what) =>
      what.kind === "comm"
        ? labels.includes(what.label) && collectives.includes(what.collective)
        : beside.includes(what.label ?? what.shortName);
    if (!(await this.#show(specs, stressed)) || !paired) return;
    for (const pane of this.panes) pane.zero = pane.mark.start;
    this.aligned = true;
    const length = this.#most((pane) => pane.mark.end - pane.mark.start);
    const [first, last] = this.#stepRange();
    this.#setRange(Math.max(-2 * length, first), Math.max(Math.min(3.5 * length, last), length));
  }

  /** False if a later request overtook this one. */
  async #show(specs, stressed = null) {
    const request = ++this.requests;
    this.root.ariaBusy = "true";
    const tracks = await Promise.all(specs.map(({ side, link }) => loadTrack(side, link.track)));
    if (request !== this.requests) return false;
    const named = this.root.closest("[data-run]") === null;
    this.panes = specs.map(
      (spec, at) => new Pane({ ...spec, run: this.runs[spec.side], track: tracks[at] }, named),
    );
    Object.assign(this, { stressed, aligned: false, visited: 0 });
    this.area.replaceChildren(...this.panes.map((pane) => pane.root));
    this.#setRange(...this.#stepRange());
    this.root.ariaBusy = "false";
    return true;
  }

  #most(value) {
    return Math.max(...this.panes.map(value));
  }

  #stepRange() {
    return [
      -this.#most((pane) => pane.zero - pane.step.start),
      this.#most((pane) => pane.step.end - pane.zero),
    ];
  }

  #frame(pane, { start, end }) {
    const margin = Math.min(1.5 * (end - start), (pane.step.end - pane.step.start) / 8);
    this.#setRange(start - pane.zero - margin, end - pane.zero + margin);
  }

  #setRange(from, to) {
    if (!this.panes.length) return;
    const first = -this.#most((pane) => pane.zero);
    const last = this.#most((pane) => pane.track.end - pane.zero);
    const width = Math.max(Math.min(to - from, last - first), NARROWEST_NS);
    this.from = Math.max(Math.min(from, last - width), first);
    this.to = this.from + width;
    this.paint();
  }

  #zoom(factor, share = 0.5) {
    const width = this.to - this.from;
    const from = this.from + share * (width - Math.max(width * factor, NARROWEST_NS));
    this.#setRange(from, from + width * factor);
  }

  #pan(share) {
    const shift = share * (this.to - this.from);
    this.#setRange(this.from + shift, this.to + shift);
  }

  #nextExposed() {
    const all = this.panes.flatMap((pane) => pane.exposedStretches.map((mark) => ({ pane, mark })));
    if (!all.length) return;
    all.sort((a, b) => b.mark.end - b.mark.start - (a.mark.end - a.mark.start));
    const { pane, mark } = all[this.visited++ % all.length];
    for (const each of this.panes) {
      each.mark = each === pane ? mark : null;
      each.callout?.remove();
    }
    this.stressed = null;
    this.#frame(pane, mark);
  }

  paint() {
    if (!this.area.clientWidth || !this.panes.length) return;
    const { from, to } = this;
    for (const pane of this.panes) pane.paint(from, to, this.stressed);
    const zero = this.aligned ? "call" : this.panes[0].step.step === null ? "trace" : "step";
    paintAxis(this.root.querySelector(".axis"), from, to, `from ${zero} start`);
    const range = this.root.querySelector(".range");
    range.value = `${duration(to - from)} shown, from ${duration(from)}`;
    Object.assign(range.dataset, { from, to });
  }

  #act(action) {
    if (action === "in" || action === "out") this.#zoom(action === "in" ? 0.5 : 2);
    if (action === "left" || action === "right") this.#pan(action === "left" ? -0.2 : 0.2);
    if (action === "step") this.#setRange(...this.#stepRange());
    if (action === "next") this.#nextExposed();
  }

  async #choose(select) {
    const position = this.panes.findIndex((pane) => pane.root.contains(select));
    const specs = this.panes.map((pane) => ({ side: pane.side, link: pane.choice }));
    this.root.dispatchEvent(new Event("chosen"));
    if (!(await this.#show(specs))) return;
    this.panes[position].root.querySelector(`[name=${select.name}]`).focus();
  }

  #listen() {
    this.root.querySelector(".buttons").addEventListener("click", ({ target }) => this.#act(target.dataset.action));
    this.area.addEventListener("change", ({ target }) => this.#choose(target));
    this.area.addEventListener("keydown", (event) => {
      const modified = event.ctrlKey || event.metaKey || event.altKey;
      if (event.target !== this.area || modified || !KEYS[event.key]) return;
      event.preventDefault();
      this.#act(KEYS[event.key]);
    });
    this.area.addEventListener("pointerout", hideTooltip);
    this.#onLanes("pointerdown", (event, pane) => {
      pane.canvas.setPointerCapture(event.pointerId);
      this.dragged = event.clientX;
    });
    this.#onLanes("pointermove", (event, pane, width) => {
      const dragging = pane.canvas.hasPointerCapture(event.pointerId);
      const found = dragging ? null : pane.pointedAt(event);
      if (found) showTooltip(event, found.tooltip);
      else hideTooltip();
      if (dragging) this.#pan((this.dragged - event.clientX) / width);
      this.dragged = event.clientX;
    });
    this.#onLanes("dblclick", (event, pane, width) => {
      const found = pane.pointedAt(event);
      if (found) this.#frame(pane, found);
      else this.#zoom(0.5, (event.offsetX - GUTTER) / width);
    });
    // A plain wheel is left to scroll the page. A pinch arrives as a wheel with Ctrl.
    this.#onLanes("wheel", (event, pane, width) => {
      const { ctrlKey, metaKey, deltaX, deltaY, offsetX } = event;
      if (ctrlKey || metaKey) this.#zoom(1.004 ** deltaY, (offsetX - GUTTER) / width);
      else if (Math.abs(deltaX) > Math.abs(deltaY)) this.#pan(deltaX / width);
      else return;
      event.preventDefault();
    });
  }

  #onLanes(type, handle) {
    const listener = (event) => {
      const pane = this.panes.find((each) => each.canvas === event.target);
      if (pane) handle(event, pane, pane.canvas.clientWidth - GUTTER);
    };
    this.area.addEventListener(type, listener, { passive: false });
  }
}
