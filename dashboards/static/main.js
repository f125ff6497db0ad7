// Shows the view that the address names, and brings each view to life when it is first shown.

import { queryOf, readAddress, stateOf } from "./address.js";
import { unpack } from "./data.js";
import { copyText, hideTooltip, setUpTheme } from "./dom.js";
import { drawHistory } from "./history.js";
import { drawScaling } from "./scaling.js";
import { drawHeatmap, drawSteps } from "./step_charts.js";
import { drawSweep } from "./sweep.js";
import { setUpTables } from "./tables.js";
import { Timeline } from "./timeline.js";

// Browsers limit how often the address may change, and a drag changes it with every frame.
const ADDRESS_PAUSE_MS = 150;

/** One tab: its timeline, if it has one, kept in step with the address. */
class View {
  constructor(root, data) {
    Object.assign(this, { root, data, name: root.dataset.view, query: null });
    this.side = root.dataset.run === undefined ? null : Number(root.dataset.run);
    const timeline = root.querySelector(".timeline");
    this.timeline = timeline && new Timeline(timeline, data, this.side, (how) => this.#record(how));
    this.#onLink("jump", (link) => this.timeline.jump(link));
    this.#onLink("fix", (index) => this.timeline.showFix(index));
    this.#onLink("move", (index) => this.timeline.showMove(index));
  }

  #onLink(attribute, follow) {
    this.root.addEventListener("click", ({ target }) => {
      const value = target.closest("button")?.dataset[attribute];
      if (value) follow(JSON.parse(value)).then(() => this.reveal());
    });
  }

  reveal() {
    hideTooltip();
    const card = this.timeline.root.closest(".card");
    card.scrollIntoView({ block: card.offsetHeight > innerHeight ? "start" : "nearest" });
    this.timeline.area.focus({ preventScroll: true });
  }

  /** `how` is "push" for a change that Back undoes, "replace" for a zoom, or "soon" in a drag. */
  #record(how) {
    if (how !== "soon" || !this.pending) clearTimeout(this.pending);
    if (how === "soon") {
      this.pending ||= setTimeout(() => this.#record("replace"), ADDRESS_PAUSE_MS);
      return;
    }
    this.pending = null;
    if (this.root.hidden) return;
    this.root.querySelector(".lost").hidden = true;
    const query = queryOf(this.timeline.state, this.data.runs, this.side !== null);
    if (query === this.query) return;
    this.query = query;
    const hash = `#${this.name}?${query}`;
    history[how === "push" ? "pushState" : "replaceState"](null, "", hash);
    document.querySelector(`nav [data-tab="${this.name}"]`)?.setAttribute("href", hash);
  }

  writeAddress() {
    if (this.timeline) this.#record("replace");
  }

  async show(query) {
    if (this.timeline && query !== this.query) {
      const isFirst = this.query === null;
      clearTimeout(this.pending);
      Object.assign(this, { query, pending: null });
      const state = stateOf(query, this.data.runs, this.side);
      await (state ? this.timeline.restore(state) : this.timeline.open());
      this.root.querySelector(".lost").hidden = Boolean(state) || !query;
      if (query && isFirst) this.reveal();
    }
    await (this.charts ??= this.#drawCharts());
    this.root.dataset.ready = "";
  }

  async #drawCharts() {
    const { runs, history: results, sweep } = this.data;
    const jump = (link) => link && this.timeline.jump(link).then(() => this.reveal());
    const draw = {
      steps: (root) => drawSteps(root, runs[this.side], jump),
      heatmap: (root) => drawHeatmap(root, this.root.querySelector("[data-heatmap]"), runs[this.side], jump),
      history: (root, at) => drawHistory(root, results.charts[at], results.points),
      "step-by-size": (root) => drawScaling(root, "step"),
      "efficiency-by-size": (root) => drawScaling(root, "efficiency"),
      sweep: (root) => drawSweep(root, sweep),
    };
    for (const [at, root] of this.root.querySelectorAll("[data-chart]").entries()) {
      await draw[root.dataset.chart](root, at);
    }
  }
}

const startedViews = new Map();
let shownView;

function followAddress(data) {
  hideTooltip();
  const { view: name, query } = readAddress();
  const roots = [...document.querySelectorAll(".view")];
  const root = roots.find((each) => each.dataset.view === name) ?? roots[0];
  if (root.hidden) scrollTo(0, 0);
  for (const each of roots) each.hidden = each !== root;
  for (const tab of document.querySelectorAll("nav a")) {
    tab.ariaCurrent = tab.dataset.tab === root.dataset.view ? "page" : null;
  }
  if (!startedViews.has(root)) startedViews.set(root, new View(root, data));
  shownView = startedViews.get(root);
  return shownView.show(query);
}

setUpTheme();
setUpTables();
document.addEventListener("click", ({ target }) => {
  if (!target.matches("[data-copy-link]")) return;
  shownView.writeAddress();
  copyText(location.href, target);
});
const pageData = await unpack("data");
addEventListener("hashchange", () => followAddress(pageData));
await followAddress(pageData);
